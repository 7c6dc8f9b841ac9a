"""One convolution, divided among threads."""

from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

from dior.kernels import winograd
from dior.kernels.compiled import parallel_kernel
from dior.kernels.lanes import FLOATS
from dior.kernels.products import Floats

Shares = NDArray[np.int64]  # a grid of `winograd.Share`: tiles down, strips across
TILES_FOR_A_THREAD = 48


def convolve(maps: Floats, filters: Floats, out: Floats, threads: int) -> None:
    """`winograd.convolve`, for the whole of `out`."""
    _launch(_convolve, threads, maps, filters, out, _divide(out, threads))


def filter_gradient(maps: Floats, gradient: Floats, threads: int) -> Floats:
    """The (out, 3, 3, in) gradient of the filters, given that of the outputs."""
    shares = _divide(maps, threads)
    totals = np.empty((len(shares), gradient.shape[3], 3, 3, maps.shape[3]), np.float32)
    _launch(_filter_gradient, threads, maps, gradient, totals, shares)
    return totals.sum(axis=0) if len(totals) > 1 else totals[0]


def _divide(maps: Floats, threads: int) -> Shares:
    """By tiles while they are many, since each share transforms its own filters; then by channels."""
    tiles, strips = winograd.count_tiles(*maps.shape[:3]), maps.shape[3] // FLOATS
    down = max((n for n in range(2, threads + 1) if threads % n == 0 and n * TILES_FOR_A_THREAD <= tiles), default=1)
    across = min(threads // down, strips)
    return np.array([[(*rows, *columns) for columns in _cut(strips, across)] for rows in _cut(tiles, down)])


def _cut(count: int, parts: int) -> list[tuple[int, int]]:
    return [(count * part // parts, count * (part + 1) // parts) for part in range(parts)]


def _launch(loop: Any, threads: int, *arrays: NDArray[Any]) -> None:
    if threads == 1:
        loop.py_func(*arrays)  # with no pool, which a forked process could not use
    else:
        numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))  # type: ignore[attr-defined]
        loop(*arrays)


@parallel_kernel
def _convolve(maps: Floats, filters: Floats, out: Floats, shares: Shares) -> None:
    for number in numba.prange(shares.shape[0] * shares.shape[1]):
        first, end, low, high = shares[divmod(np.int64(number), shares.shape[1])]
        winograd.convolve(maps, filters, out, np.int64(0), (first, end, low, high))


@parallel_kernel
def _filter_gradient(maps: Floats, gradient: Floats, totals: Floats, shares: Shares) -> None:
    for number in numba.prange(shares.shape[0] * shares.shape[1]):
        row, column = divmod(np.int64(number), shares.shape[1])
        first, end, low, high = shares[row, column]
        winograd.filter_gradient(maps, gradient, totals[row], (first, end, low, high))
