"""The median filter of bytes, by bisection: eight rounds of counting, which vectorise where histograms do not."""

import numpy as np
from numpy.typing import NDArray

from dior.kernels.compiled import kernel


def median_filter(padded: NDArray[np.uint8], side: int) -> NDArray[np.uint8]:
    """Each channel's median in each whole window of an (H, W, C) image. `side` is odd, and under 16."""
    height, width, channels = padded.shape[0] - side + 1, padded.shape[1] - side + 1, padded.shape[2]
    medians = np.zeros((height, width, channels), np.uint8)
    # A tuple's length is part of its type, so the loop over a window's row is unrolled.
    _bisect(padded.reshape(len(padded), -1), (0,) * side, channels, medians.reshape(height, -1))
    return medians


@kernel
def _bisect(rows: NDArray[np.uint8], window: tuple[int, ...], channels: int, medians: NDArray[np.uint8]) -> None:
    side, trials, counts = len(window), np.empty_like(medians[0]), np.empty_like(medians[0])
    for y in range(len(medians)):
        for bit in range(7, -1, -1):
            for x in range(len(trials)):
                trials[x], counts[x] = medians[y, x] | np.uint8(1 << bit), 0
            for row in range(y, y + side):
                for x in range(len(trials)):
                    count = counts[x]
                    for step in range(len(window)):
                        count = np.uint8(count + (rows[row, np.uint64(x + step * channels)] >= trials[x]))
                    counts[x] = count
            for x in range(len(trials)):
                medians[y, x] |= np.uint8(1 << bit) * (counts[x] > np.uint8(side * side // 2))
