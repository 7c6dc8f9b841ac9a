"""A 3×3 convolution in a quarter of the multiplications: Winograd's F(4×4, 3×3) (Lavin and Gray, 2016).

For a 6×6 patch d and a kernel g, the 4×4 outputs are A [(G g Gᵀ) ⊙ (B d Bᵀ)] Aᵀ. Summed over channels, the
elementwise product is 36 matrix products. The result differs from a direct convolution's only by rounding.
"""

import math
import threading

import numba
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Floats = NDArray[np.float32]

# Evaluation at 0, ±1, ±2 and infinity.
A = np.array([[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]], np.float32)
G = np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24
B = np.array(
    [
        [4, 0, -5, 0, 1, 0],
        [0, -4, -4, 1, 1, 0],
        [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0],
        [0, 2, -1, -2, 1, 0],
        [0, 4, 0, -5, 0, 1],
    ],
    np.float32,
)


class Scratch(threading.local):
    """A buffer for each thread to reuse: the page faults of fresh ones cost a tenth of a forward pass."""

    def __init__(self) -> None:
        self.buffer = torch.empty(0, dtype=torch.float32)

    def view(self, *shape: int) -> Tensor:
        if len(self.buffer) < math.prod(shape):
            self.buffer = self.buffer.new_empty(math.prod(shape))
        return self.buffer[: math.prod(shape)].view(shape)


def transform_kernel(kernel: Tensor) -> Tensor:
    """(out, in, 3, 3) weights as the (36, in, out) that `relu_convolve` takes."""
    both_sides = torch.from_numpy(np.kron(G, G))
    return (both_sides @ kernel.double().permute(2, 3, 1, 0).reshape(9, -1)).reshape(36, -1, len(kernel)).float()


def relu_convolve(
    maps: Tensor, bias: Tensor, kernel: Tensor, out: Tensor, channel: int, spare: tuple[Scratch, Scratch]
) -> None:
    """Convolve relu(maps + bias), zero-padded, into `out` from `channel` on. Both are contiguous (B, H, W, C).

    `maps` may live in the second of the `spare` buffers.
    """
    batch, height, width, channels = maps.shape
    patches = spare[0].view(36, batch * -(-height // 4) * -(-width // 4), channels)
    _transform_patches(maps.numpy(), bias.numpy(), patches.flatten(0, 1).numpy())
    products = torch.bmm(patches, kernel, out=spare[1].view(*patches.shape[:2], kernel.shape[-1]))
    _restore_pixels(products.flatten(0, 1).numpy(), out.numpy(), channel)


@numba.njit(inline="always")
def _mix(matrix: Floats, source: Floats, first: int, step: int, target: Floats, start: int, stride: int) -> None:
    """target[start::stride] = matrix @ source[first::step], for six rows of the source."""
    for i in range(len(matrix)):
        for c in range(source.shape[1]):
            total = np.float32(0)
            for k in range(6):
                total += matrix[i, k] * source[first + k * step, c]
            target[start + i * stride, c] = total


@numba.njit(cache=True, nogil=True, fastmath={"contract", "nsz"})
def _transform_patches(maps: Floats, bias: Floats, patches: Floats) -> None:
    batch, height, width, channels = maps.shape
    span = -(-width // 4) * 4 + 2
    strip, halfway = np.empty((6 * span, channels), np.float32), np.empty((6 * span, channels), np.float32)
    patch, count = 0, len(patches) // 36
    for image in range(batch):
        for top in range(-1, height - 1, 4):
            for i in range(6):
                for j in range(span):
                    y, x = top + i, j - 1
                    if 0 <= y < height and 0 <= x < width:
                        for c in range(channels):
                            value = maps[image, y, x, c] + bias[c]
                            strip[i * span + j, c] = np.float32(0) if value < 0 else value
                    else:
                        for c in range(channels):
                            strip[i * span + j, c] = 0
            for j in range(span):
                _mix(B, strip, j, span, halfway, j, span)
            for left in range(0, width, 4):
                for i in range(6):
                    _mix(B, halfway, i * span + left, 1, patches, 6 * i * count + patch, count)
                patch += 1


@numba.njit(cache=True, nogil=True, fastmath={"contract", "nsz"})
def _restore_pixels(products: Floats, out: Floats, channel: int) -> None:
    batch, height, width, _ = out.shape
    channels = products.shape[1]
    halfway, pixels = np.empty((24, channels), np.float32), np.empty((16, channels), np.float32)
    patch, count = 0, len(products) // 36
    for image in range(batch):
        for top in range(0, height, 4):
            for left in range(0, width, 4):
                for j in range(6):
                    _mix(A, products, j * count + patch, 6 * count, halfway, j, 6)
                for i in range(min(4, height - top)):
                    _mix(A, halfway, 6 * i, 1, pixels, 4 * i, 1)
                    for j in range(min(4, width - left)):
                        target = out[image, top + i, left + j, channel:]
                        for c in range(channels):
                            target[c] = pixels[4 * i + j, c]
                patch += 1
