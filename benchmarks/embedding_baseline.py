"""Embedding as a user of timm and OpenSlide writes it: `python embedding_baseline.py SLIDE COORDS.npy OUT.npy`."""

import sys
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import openslide
import timm
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset

ENCODER = "densenet121.tv_in1k"


class Tiles(Dataset):
    def __init__(self, path: Path, coords: np.ndarray) -> None:
        self.path, self.coords, self.slide = path, coords, None

    def __len__(self) -> int:
        return len(self.coords)

    def __getitem__(self, index: int) -> np.ndarray:
        self.slide = self.slide or openslide.OpenSlide(self.path)
        region = self.slide.read_region(tuple(self.coords[index]), 0, (448, 448))
        return np.array(region.convert("RGB").resize((224, 224), Image.Resampling.BOX))


@torch.inference_mode()
def forward_plainly(model: torch.nn.Module, batches: Iterable[torch.Tensor], device: str = "cpu") -> np.ndarray:
    """The features of (B, H, W, 3) bytes, in the NCHW layout that ToTensor gives; in mixed precision on a GPU."""
    mean, std = (torch.tensor(model.pretrained_cfg[key], device=device)[:, None, None] for key in ("mean", "std"))
    with torch.autocast("cuda", enabled=device == "cuda"):
        inputs = ((batch.to(device).permute(0, 3, 1, 2).contiguous() / 255 - mean) / std for batch in batches)
        return torch.cat([model(batch).float().cpu() for batch in inputs]).numpy()


def embed_plainly(path: Path, coords: np.ndarray, batch_size: int, device: str = "cpu", workers: int = 0) -> np.ndarray:
    """The features of the given tiles. It is spared the search for tissue."""
    model = timm.create_model(ENCODER, pretrained=True, num_classes=0).eval().to(device)
    loader = DataLoader(Tiles(path, coords), batch_size, num_workers=workers, pin_memory=device == "cuda")
    return forward_plainly(model, loader, device)


if __name__ == "__main__":
    np.save(sys.argv[3], embed_plainly(Path(sys.argv[1]), np.load(sys.argv[2]), 32))
