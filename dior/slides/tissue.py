"""Tells stained tissue from glass and ink on a thumbnail, by colour.

The thresholds are fixed. One fitted to each slide, as Otsu's is, loses pale tissue beside dark tissue,
and splits the glass of an empty slide in two.
"""

import cv2
import numpy as np
from numpy.typing import NDArray

from dior.data.images import Pixels
from dior.data.stains import STAINS

Mask = NDArray[np.bool_]

# Chroma is the largest channel less the smallest, of 255, once the glass is white.
MIN_CHROMA = 6
# Any finer, and single nuclei would pass for ink.
FINEST_MPP = 3
GAP_MICRONS = 24
DUST_MICRONS = 40
# Colours are judged a strip at a time, to spare memory.
STRIP_ROWS = 128


def find_tissue(thumbnail: Pixels, mpp: float) -> Mask:
    """Where the tissue is, on an RGB thumbnail of `mpp` microns a pixel."""
    if mpp < FINEST_MPP:
        height, width, _ = thumbnail.shape
        size = max(1, round(width * mpp / FINEST_MPP)), max(1, round(height * mpp / FINEST_MPP))
        coarse = find_tissue(np.asarray(cv2.resize(thumbnail, size, interpolation=cv2.INTER_AREA)), FINEST_MPP)
        return cv2.resize(coarse.view(np.uint8) * np.uint8(255), (width, height)) > 127
    roughness = np.asarray(cv2.morphologyEx(thumbnail[..., 1], cv2.MORPH_GRADIENT, _disc(3)), np.uint8)
    balanced = cv2.transform(cv2.blur(thumbnail, (3, 3)), np.diag(255 / _glass_colour(thumbnail, roughness)))
    stained, ink = np.empty((2, *roughness.shape), bool)
    for top in range(0, len(thumbnail), STRIP_ROWS):
        strip = slice(top, top + STRIP_ROWS)
        colours = balanced[strip].transpose(2, 0, 1).astype(np.int16, order="C")
        stained[strip], ink[strip] = _is_coloured(colours), _is_ink(colours, roughness[strip])

    gap = _disc(GAP_MICRONS / mpp)
    # Opening keeps strokes and drops dark nuclei; dilating takes in a stroke's faint rim.
    strokes = cv2.dilate(cv2.morphologyEx(ink.view(np.uint8), cv2.MORPH_OPEN, gap), _disc(7))
    margin = len(gap)  # Without one, closing would join tissue to a nearby edge of the slide.
    padded = np.pad(stained & (strokes == 0), margin).view(np.uint8)
    tissue = cv2.morphologyEx(padded, cv2.MORPH_CLOSE, gap)[margin:-margin, margin:-margin]
    _, pieces, statistics, _ = cv2.connectedComponentsWithStats(tissue)
    large = statistics[:, cv2.CC_STAT_AREA] * mpp**2 >= DUST_MICRONS**2
    large[0] = False
    return large[np.asarray(pieces, np.int32)]


def haematoxylin(thumbnail: Pixels) -> NDArray[np.float32]:
    """The density of the nuclear stain at each pixel, by colour deconvolution."""
    density = -np.log10(np.maximum(np.arange(256), 1) / 255)
    weights = np.linalg.inv(STAINS)[:, 0]
    tables = np.outer(weights, density).astype(np.float32)
    return np.maximum(tables[0][thumbnail[..., 0]] + tables[1][thumbnail[..., 1]] + tables[2][thumbnail[..., 2]], 0)


def _glass_colour(thumbnail: Pixels, roughness: Pixels) -> NDArray[np.float64]:
    """The usual colour of what is bright, flat and not pink. Pure white is a scanner's padding, and says nothing."""
    step = max(1, max(thumbnail.shape) // 512)
    flat = roughness[::step, ::step] <= 4
    pixels = thumbnail[::step, ::step][flat].astype(int)
    darkest, chroma = pixels.min(axis=1), np.ptp(pixels, axis=1)
    pink = pixels[:, 1] < np.minimum(pixels[:, 0], pixels[:, 2])
    glass = pixels[(darkest > 170) & (darkest < 253) & (chroma <= np.where(pink, 9, 30))]
    return np.median(glass, axis=0) if len(glass) > flat.size / 50 else np.full(3, 255.0)


def _is_coloured(colours: NDArray[np.int16]) -> Mask:
    """Shadows, bubbles and coverslip edges are grey, with more stray colour the darker they are."""
    return np.ptp(colours, axis=0) >= MIN_CHROMA + (255 - colours.max(axis=0)) // 16


def _is_ink(colours: NDArray[np.int16], roughness: Pixels) -> Mask:
    """Colours that H&E and DAB do not reach: both absorb at least as much green as red."""
    red, green, blue = colours
    green_or_cyan = green > red + 8 + (255 - red) // 8
    pale_green = green > np.maximum(red, blue) + 4
    # Dense haematoxylin can be as blue as a pen, but is never as smooth.
    deep_blue = (red <= green + 8) & (2 * blue > 3 * green) & (blue > green + 40) & (roughness < 24)
    pure_red = (2 * red > 3 * green) & (blue <= green + red // 16) & (blue >= green - 10) & (red > green + 70)
    black = colours.max(axis=0) < 60
    return green_or_cyan | pale_green | deep_blue | pure_red | black


def _disc(diameter: float) -> NDArray[np.uint8]:
    side = max(3, round(diameter) | 1)
    return np.asarray(cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (side, side)), np.uint8)
