"""LazySlide's side of the slide benchmarks: `python lazyslide_peer.py SLIDE OUT.npz [ENCODER]`.

LazySlide needs an older pandas, so this runs in an environment of its own and imports nothing of the project.
"""

import sys
import time

import lazyslide
import numpy as np
import timm
import torch
from torchvision.transforms import v2
from wsidata import open_wsi

if __name__ == "__main__":
    path, out, *encoder = sys.argv[1:]
    start = time.perf_counter()
    slide = open_wsi(path, reader="openslide", store=None)
    lazyslide.pp.find_tissues(slide)
    lazyslide.pp.tile_tissues(slide, 224, mpp=0.5)
    if encoder:
        model = timm.create_model(encoder[0], pretrained=True, num_classes=0).eval()
        # Its default transform crops each tile, so the features could not be compared.
        normalise = v2.Normalize(model.pretrained_cfg["mean"], model.pretrained_cfg["std"])
        transform = v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, scale=True), normalise])
        values = lazyslide.tl.feature_extraction(
            slide, model, transform=transform, device="cpu", pbar=False, return_features=True
        )
    else:
        tiles = slide.ds.tile_images()
        start = time.perf_counter()
        values = [tiles[index]["image"] for index in range(len(tiles))]
    seconds = time.perf_counter() - start
    np.savez(out, seconds=seconds, values=values, coords=slide["tiles"].bounds[["minx", "miny"]].to_numpy(int))
