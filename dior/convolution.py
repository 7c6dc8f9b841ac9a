"""Any backbone's 3×3 convolutions on a CPU, forwards and backwards, by Winograd's method."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numba
import torch
from torch import Tensor, nn
from torch.autograd.function import Function, once_differentiable
from torch.overrides import TorchFunctionMode

from dior.kernels import shares
from dior.kernels.lanes import FLOATS
from dior.kernels.products import Floats
from dior.kernels.winograd import count_tiles

FEWEST_TILES = 12  # below this, transforming the filters costs more than it saves
LEAST_WORK = 250_000  # tiles × inputs × outputs; below this, the way through Python does


def convolutions_for(model: nn.Module) -> Callable[[], AbstractContextManager[Any]]:
    """The context to run `model` in: `WinogradConvolutions` if it would gain, and otherwise `nullcontext`."""
    layers = (layer for layer in model.modules() if isinstance(layer, nn.Conv2d))
    gains = any(_suits(layer.weight, layer.stride, layer.padding, layer.dilation, layer.groups) for layer in layers)
    return WinogradConvolutions if gains and _shares_torchs_threads() else nullcontext


class WinogradConvolutions(TorchFunctionMode):
    """Within this context, each `conv2d` that suits the method uses it. The model itself is not changed."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.conv2d and len(args) == 7:
            maps, weight, bias, *geometry = args
            if _suits(weight, *geometry) and _fits(maps, weight):
                convolved = _Convolution.apply(maps, weight)
                return convolved if bias is None else convolved + bias[:, None, None]
        return func(*args, **(kwargs or {}))


def _suits(weight: Tensor, stride: Any, padding: Any, dilation: Any, groups: int) -> bool:
    plain = (weight.shape[2:], stride, padding, dilation, groups) == ((3, 3), (1, 1), (1, 1), (1, 1), 1)
    return plain and weight.is_cpu and weight.shape[0] % FLOATS == weight.shape[1] % FLOATS == 0


def _fits(maps: Tensor, weight: Tensor) -> bool:
    in_float32 = maps.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    if not (in_float32 and maps.is_cpu and maps.ndim == 4 and maps.shape[1] == weight.shape[1]):
        return False
    return count_tiles(len(maps), *maps.shape[2:]) >= max(FEWEST_TILES, LEAST_WORK / weight.shape[:2].numel())


def _shares_torchs_threads() -> bool:
    """On Linux, numba can use torch's OpenMP threads. A pool of its own would compete with those as they spin."""
    if (threads := torch.get_num_threads()) == 1 or sys.platform != "linux":
        return threads == 1
    numba.get_num_threads()  # starts the pool, which resets torch's count
    torch.set_num_threads(threads)
    return numba.threading_layer() == "omp"


class _Convolution(Function):
    @staticmethod
    def forward(context: Any, maps: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(maps, weight)
        return _convolve(maps, weight.detach().numpy().transpose(2, 3, 1, 0))

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (maps, weight), of_maps, of_weight = context.saved_tensors, None, None
        if context.needs_input_grad[0]:
            of_maps = _convolve(gradient, weight.detach().numpy().transpose(2, 3, 0, 1)[::-1, ::-1])
        if context.needs_input_grad[1]:
            total = shares.filter_gradient(_channels_last(maps), _channels_last(gradient), torch.get_num_threads())
            of_weight = torch.from_numpy(total).permute(0, 3, 1, 2)
        return of_maps, of_weight


def _convolve(maps: Tensor, filters: Floats) -> Tensor:
    shape = len(maps), filters.shape[3], *maps.shape[2:]
    out = torch.empty(shape, dtype=maps.dtype, device=maps.device, memory_format=torch.channels_last)
    shares.convolve(_channels_last(maps), filters, _channels_last(out), torch.get_num_threads())
    return out


def _channels_last(maps: Tensor) -> Floats:
    return maps.detach().permute(0, 2, 3, 1).contiguous().numpy()
