"""Decodes a TIFF pyramid's JPEG tiles directly, without OpenSlide's compositing, which takes most of its time."""

import threading

import numpy as np
import simplejpeg
import tifffile

from dior.data.images import Pixels

CACHE_BYTES = 96 * 2**20  # a row of 256 px tiles across 130,000 px
# Aperio stores RGB without saying so inside the JPEG. Adobe's marker says it.
RGB_MARKER = b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00\x00"


def is_jpeg_tiled(page: tifffile.TiffPage) -> bool:
    """Whether the page is 8-bit colour in JPEG tiles."""
    colour = page.photometric in (tifffile.PHOTOMETRIC.RGB, tifffile.PHOTOMETRIC.YCBCR) and page.shape[2:] == (3,)
    return page.is_tiled and page.compression == tifffile.COMPRESSION.JPEG and colour and page.dtype == np.uint8


class JpegLevel:
    """One level of a pyramid. Threads may share it; the levels of one file share its `lock`."""

    def __init__(self, page: tifffile.TiffPage, lock: threading.Lock) -> None:
        self._page, self._lock = page, lock
        marker = RGB_MARKER if page.photometric == tifffile.PHOTOMETRIC.RGB else b""
        self._header = b"\xff\xd8" + marker + (page.jpegtables or b"")[2:-2]
        self._across = -(-page.imagewidth // page.tilewidth)
        # Decoded tiles, oldest first, each with the count of its values that no read has taken yet.
        self._unfinished: dict[int, tuple[Pixels, int]] = {}

    def read(self, left: int, top: int, width: int, height: int) -> Pixels | None:
        """A region in this level's pixels, or None if any of it is out of bounds, absent or damaged."""
        page, tile_width, tile_height = self._page, self._page.tilewidth, self._page.tilelength
        if min(left, top) < 0 or left + width > page.imagewidth or top + height > page.imagelength:
            return None
        region = np.empty((height, width, 3), np.uint8)
        for y in range(-(top % tile_height), height, tile_height):
            for x in range(-(left % tile_width), width, tile_width):
                index = (top + y) // tile_height * self._across + (left + x) // tile_width
                tile = kept[0] if (kept := self._unfinished.get(index)) else self._decode(index)
                if tile is None or tile.shape != (tile_height, tile_width, 3):
                    return None
                part = tile[max(-y, 0) : height - y, max(-x, 0) : width - x]
                region[max(y, 0) : y + tile_height, max(x, 0) : x + tile_width] = part
                self._keep_until_used(index, tile, part.size)
        return region

    def forget(self) -> None:
        """Free the decoded tiles."""
        with self._lock:
            self._unfinished.clear()

    def _keep_until_used(self, index: int, tile: Pixels, taken: int) -> None:
        """A grid reads each pixel once, so only the tiles on its frontier are worth their memory."""
        with self._lock:
            if (unread := self._unfinished.pop(index, (tile, tile.size))[1] - taken) > 0:
                self._unfinished[index] = tile, unread
            if len(self._unfinished) * tile.size > CACHE_BYTES:
                del self._unfinished[next(iter(self._unfinished))]

    def _decode(self, index: int) -> Pixels | None:
        file = self._page.parent.filehandle
        with self._lock:
            file.seek(self._page.dataoffsets[index])
            data = file.read(self._page.databytecounts[index])
        try:
            # Strict, because libjpeg otherwise fills a damaged tile with grey.
            return simplejpeg.decode_jpeg(self._header + data[2:], strict=True)
        except ValueError:
            return None
