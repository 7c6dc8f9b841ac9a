"""A 3×3 convolution in a quarter of the multiplications: Winograd's F(4×4, 3×3) (Lavin and Gray, 2016).

For a 6×6 patch d and a filter g, a tile of 4×4 outputs is A [(G g Gᵀ) ⊙ (B d Bᵀ)] Aᵀ. Summed over channels, the
elementwise product is 36 matrix products. The result differs from a direct convolution's only by rounding.

Maps are contiguous (B, H, W, C) and zero-padded by one pixel. Channels come in strips of 16. A `Share` names the
tiles and the strips that one call computes, so that threads can divide a layer.
"""

import numpy as np

from dior.kernels.compiled import kernel
from dior.kernels.lanes import FLOATS, add_times, load, sandwich, splat, store
from dior.kernels.products import Floats, multiply_strip

Share = tuple[int, int, int, int]  # the first tile and the end; the first strip and the end

# Evaluation at 0, ±1, ±2 and infinity.
A = np.array([[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]])
G = np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24
B = np.array(
    [
        [4, 0, -5, 0, 1, 0],
        [0, -4, -4, 1, 1, 0],
        [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0],
        [0, 2, -1, -2, 1, 0],
        [0, 4, 0, -5, 0, 1],
    ]
)
_by_a, _by_b, _by_g, _by_a_transposed, _by_g_transposed = map(sandwich, (A, B, G, A.T, G.T))
_WHOLE = (0, 1, 0)  # the place of a square that has an array to itself
TILES = 144  # at a time: enough to repay transforming the filters, and few enough to stay in the cache


def count_tiles(batch: int, height: int, width: int) -> int:
    return batch * -(-height // 4) * -(-width // 4)


@kernel
def _corner(maps: Floats, tile: int) -> tuple[int, int, int]:
    """The image, the row and the column at which a tile starts."""
    down, across = (maps.shape[1] + 3) // 4, (maps.shape[2] + 3) // 4
    return tile // (down * across), tile // across % down * 4, tile % across * 4


@kernel
def _transform_tiles(maps: Floats, first: int, end: int, channel: int, margin: int, out: Floats) -> None:
    """Fill (36, tiles, channels) `out` with B d Bᵀ of patches (margin 1), or with Aᵀ d A of bare tiles (margin 0)."""
    _, height, width, _ = maps.shape
    pixels, rows = maps.reshape(-1, maps.shape[3]), out.reshape(-1, out.shape[2])
    square, side = np.empty((36, FLOATS), np.float32), 4 + 2 * margin
    for tile in range(first, end):
        image, top, left = _corner(maps, tile)
        for c in range(0, out.shape[2], FLOATS):
            for i in range(side):
                for j in range(side):
                    y, x = top - margin + i, left - margin + j
                    if 0 <= y < height and 0 <= x < width:
                        store(square, i * side + j, 0, load(pixels, (image * height + y) * width + x, channel + c))
                    else:
                        store(square, i * side + j, 0, splat(np.float32(0)))
            if margin:
                _by_b(square, _WHOLE, rows, (tile - first, out.shape[1], c))
            else:
                _by_a_transposed(square, _WHOLE, rows, (tile - first, out.shape[1], c))


@kernel
def _transform_filters(filters: Floats, strip: int, taps: Floats, out: Floats) -> None:
    """Fill (36, in, 16) `out` with G g Gᵀ for one strip of (3, 3, in, out) `filters`, which may have any strides."""
    inputs, chosen = filters.shape[2], filters[..., strip * FLOATS :]
    for tap in range(9):
        source = chosen[tap // 3, tap % 3]
        for c in range(inputs):
            if source.strides[1] == source.itemsize:
                store(taps, c * 9 + tap, 0, load(source, c, 0))
            else:
                for lane in range(FLOATS):
                    taps[np.uint64(c * 9 + tap), lane] = source[c, lane]
    rows = out.reshape(-1, FLOATS)
    for c in range(inputs):
        _by_g(taps, (c * 9, 1, 0), rows, (c, out.shape[1], 0))


@kernel
def _restore_pixels(products: Floats, first: int, end: int, out: Floats, channel: int) -> None:
    _, height, width, _ = out.shape
    pixels, rows = out.reshape(-1, out.shape[3]), products.reshape(-1, FLOATS)
    square = np.empty((16, FLOATS), np.float32)
    for tile in range(first, end):
        image, top, left = _corner(out, tile)
        _by_a(rows, (tile - first, products.shape[1], 0), square, _WHOLE)
        for i in range(min(4, height - top)):
            for j in range(min(4, width - left)):
                store(pixels, (image * height + top + i) * width + left + j, channel, load(square, 4 * i + j, 0))


@kernel
def _squares(count: int, channels: int) -> Floats:
    """Room for `count` transformed squares. An odd count keeps their 36 parts from competing for one cache set."""
    return np.empty((36, count | 1, channels), np.float32)


@kernel
def _even_step(count: int) -> int:
    """How many of `count` tiles to take at a time, so that no turn is left with a few."""
    return -(-count // (6 * -(-count // TILES))) * 6


@kernel
def convolve(maps: Floats, filters: Floats, out: Floats, channel: int, share: Share) -> None:
    """Convolve with (3, 3, in, out) `filters`, into `out` from `channel` on."""
    inputs, step = maps.shape[3], _even_step(share[1] - share[0])
    patches, weights, products = _squares(step, inputs), _squares(inputs, FLOATS), _squares(step, FLOATS)
    taps = np.empty((9 * inputs, FLOATS), np.float32)
    for first in range(share[0], share[1], step):
        end = min(first + step, share[1])
        _transform_tiles(maps, first, end, np.int64(0), np.int64(1), patches)
        for strip in range(share[2], share[3]):
            _transform_filters(filters, strip, taps, weights)
            for part in range(36):
                multiply_strip(patches[part, : end - first], weights[part], products[part], np.int64(0))
            _restore_pixels(products, first, end, out, channel + strip * FLOATS)


@kernel
def filter_gradient(maps: Floats, gradient: Floats, total: Floats, share: Share) -> None:
    """Fill contiguous (out, 3, 3, in) `total`, given the outputs' gradient y: Gᵀ [(Aᵀ y A) ⊙ (B d Bᵀ)] G.

    The share's strips are of input channels.
    """
    outputs, step = gradient.shape[3], _even_step(share[1] - share[0])
    tiles, patches, products = _squares(step, outputs), _squares(step, FLOATS), _squares(outputs, FLOATS)
    rows, sums = products.reshape(-1, FLOATS), total.reshape(-1, total.shape[3])
    taps = np.empty((9, FLOATS), np.float32)
    for first in range(share[0], share[1], step):
        end = min(first + step, share[1])
        _transform_tiles(gradient, first, end, np.int64(0), np.int64(0), tiles)
        for channel in range(share[2] * FLOATS, share[3] * FLOATS, FLOATS):
            _transform_tiles(maps, first, end, channel, np.int64(1), patches)
            for part in range(36):
                multiply_strip(tiles[part, : end - first].T, patches[part], products[part], np.int64(0))
            for c in range(outputs):
                _by_g_transposed(rows, (c, products.shape[1], 0), taps, _WHOLE)
                for tap in range(9):
                    so_far = load(sums, 9 * c + tap, channel) if first > share[0] else splat(np.float32(0))
                    store(sums, 9 * c + tap, channel, add_times(so_far, 1, load(taps, tap, 0)))
