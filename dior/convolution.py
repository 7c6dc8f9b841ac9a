"""3×3 convolutions as matrix products, for training a CNN on a CPU whose own convolutions are slower."""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dior import winograd

OUTPUT, INPUT, KERNEL = (torch.tensor(np.kron(m, m)).float() for m in (winograd.A, winograd.B, winograd.G))
LARGEST_INPUT = 2**23  # values; the temporaries are several times the input's size
NARROWEST = 64


def use_matrix_products(model: nn.Module) -> None:
    """Switch a model's plain 3×3 convolutions over. Its parameters and their names stay as they are."""
    if torch.backends.cpu.get_cpu_capability() != "AVX2":  # the gain is known only there
        return
    for layer in model.modules():
        if type(layer) is nn.Conv2d and min(layer.in_channels, layer.out_channels) >= NARROWEST:
            shape = layer.kernel_size, layer.stride, layer.padding, layer.dilation, layer.groups, layer.padding_mode
            if shape == ((3, 3), (1, 1), (1, 1), (1, 1), 1, "zeros") and layer.bias is None:
                layer.__class__ = ProductConv2d


class ProductConv2d(nn.Conv2d):
    """In training, Winograd's F(4×4, 3×3) where there are tiles enough to repay transforming the kernel."""

    def forward(self, maps: Tensor) -> Tensor:
        plain_cpu = maps.is_cpu and maps.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
        if not (self.training and plain_cpu) or maps.numel() > LARGEST_INPUT:
            return super().forward(maps)
        batch, channels, height, width = maps.shape
        down, across = -(-height // 4), -(-width // 4)
        if 4 * batch * down * across < channels:
            windows = _windows(maps, 3, 1).transpose(0, 1).reshape(-1, 9 * channels)
            outputs = F.linear(windows, self.weight.permute(0, 2, 3, 1).flatten(1))
            return outputs.view(batch, height, width, -1).permute(0, 3, 1, 2)
        tiles = (INPUT @ _windows(maps, 6, 4).view(36, -1)).view(36, -1, channels)
        kernels = (KERNEL @ self.weight.permute(2, 3, 0, 1).reshape(9, -1)).view(36, -1, channels)
        outputs = (OUTPUT @ torch.bmm(tiles, kernels.mT).view(36, -1)).view(4, 4, batch, down, across, -1)
        outputs = outputs.permute(2, 3, 0, 4, 1, 5).reshape(batch, 4 * down, 4 * across, -1)
        return outputs[:, :height, :width].contiguous().permute(0, 3, 1, 2)


def _windows(maps: Tensor, side: int, step: int) -> Tensor:
    """(side², windows, channels): the zero-padded maps' square windows, `step` apart."""
    batch, channels, height, width = maps.shape
    padded = F.pad(maps.permute(0, 2, 3, 1), (0, 0, 1, 1 + -width % step, 1, 1 + -height % step))
    return (
        padded.reshape(-1, channels)
        .index_select(0, _positions(padded.shape[:3], side, step))
        .view(side**2, -1, channels)
    )


@lru_cache(maxsize=32)
def _positions(shape: torch.Size, side: int, step: int) -> Tensor:
    windows = torch.arange(shape.numel()).view(shape).unfold(1, side, step).unfold(2, side, step)
    return windows.permute(3, 4, 0, 1, 2).flatten()
