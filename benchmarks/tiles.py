"""Reading 224 px tiles at 0.5 µm a pixel from a 0.25 µm JPEG pyramid, on one thread.

For the LazySlide lines, set LAZYSLIDE_PYTHON to the interpreter of an environment that has it.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import openslide

from benchmarks.harness import ROUNDS, Line, Options, in_turns, timed
from dior.slides import Slide, list_slides
from dior.slides.synthetic import write_pyramid, write_slide
from dior.slides.tiling import Tiling, tile_slide

TILING = Tiling(mpp=0.5, tile_size=224, input_size=224)


def make_slide(folder: Path, side: int, options: Options) -> tuple[Path, str]:
    """A square 0.25 µm slide, and what it is made of. Real pixels take longer to decode than drawn ones."""
    path = folder / f"{side}.tiff"
    if options.data is None:
        return write_slide(path, side, side, 0.25), "synthetic"
    with Slide(options.data / "slides" / "CMU-1-Small-Region.svs") as slide:
        tissue = slide.read(900, 1900, (600, 1000), (600, 1000))
    inside = side * 3 // 4
    image = np.pad(tissue, ((0, inside - 1000), (0, inside - 600), (0, 0)), mode="symmetric")
    image = np.pad(image, ((side // 8,) * 2, (side // 8,) * 2, (0, 0)), constant_values=243)
    return write_pyramid(path, image, 0.25, (1, 4, 16)), "real tissue, repeated"


def read_plainly(slide: openslide.OpenSlide, corner: Any, extent: tuple[int, int]) -> np.ndarray:
    """One tile, as a user of OpenSlide reads it."""
    region = np.asarray(slide.read_region(tuple(corner), 0, extent).convert("RGB"))
    return cv2.resize(region, (224, 224), interpolation=cv2.INTER_AREA)


def run_lazyslide(path: Path, *encoder: str) -> tuple[float, dict[str, Any]] | None:
    """The seconds of the whole process, and what `lazyslide_peer.py` saved."""
    if not (python := os.environ.get("LAZYSLIDE_PYTHON")):
        print("Skipping LazySlide: LAZYSLIDE_PYTHON is not set.", file=sys.stderr)
        return None
    command = [
        python,
        "-P",
        "-W",
        "ignore",
        Path(__file__).with_name("lazyslide_peer.py"),
        path,
        f"{path}.npz",
        *encoder,
    ]
    seconds, _ = timed(lambda: subprocess.run(command, check=True))
    return seconds, dict(np.load(f"{path}.npz"))


def run(options: Options) -> Iterator[Line]:
    with tempfile.TemporaryDirectory() as folder:
        path, made_of = make_slide(Path(folder), 16_384, options)
        # Few scanners are exactly 0.25, and shrinking by a fraction costs both sides more.
        for slide_mpp in (0.25, 0.2527):
            yield _against_openslide(path, slide_mpp, made_of)
        yield from _against_lazyslide(path, made_of)
        yield _against_openslide(make_wide_slide(Path(folder)), 0.25, "synthetic, 80,000 px wide")


def make_wide_slide(folder: Path) -> Path:
    """As wide as a real slide, whose rows of tiles outgrow a small cache."""
    return write_slide(folder / "wide.tiff", 80_000, 4096, 0.25)


def _against_openslide(path: Path, slide_mpp: float, made_of: str) -> Line:
    tiled = tile_slide(list_slides(path, slide_mpp)[0], TILING)
    count = len(tiled.coords)

    def read_ours() -> list[np.ndarray]:
        with Slide(path, slide_mpp) as slide:  # opened anew, so that no round starts with decoded tiles
            return [replace(tiled, slide=slide).read(start, start + 64) for start in range(0, count, 64)]

    def read_theirs() -> list[np.ndarray]:
        with openslide.OpenSlide(path) as slide:
            return [read_plainly(slide, corner, tiled.extent) for corner in tiled.coords]

    with tiled.slide:
        (ours, batches), (theirs, tiles) = in_turns(read_ours, read_theirs)
    work = f"Reading {count} tiles from {slide_mpp} µm ({made_of})"
    return Line(work, "OpenSlide loop", theirs, ours, _agree(batches, tiles))


def _against_lazyslide(path: Path, made_of: str) -> Iterator[Line]:
    seconds = []
    for _ in range(ROUNDS):
        if not (result := run_lazyslide(path)):
            return
        peer = result[1]
        corners = peer["coords"].tolist()
        with Slide(path) as slide:
            ours, tiles = timed(lambda at=corners: [slide.read(x, y, (448, 448), (224, 224)) for x, y in at])
        seconds.append((peer["seconds"], ours))
    work = f"Reading LazySlide's {len(tiles)} tiles from 0.25 µm ({made_of})"
    yield Line(work, "LazySlide", *np.median(seconds, axis=0), _agree([np.stack(tiles)], peer["values"]))


def _agree(batches: list[np.ndarray], tiles: Any) -> str:
    error = np.mean([cv2.absdiff(a, b).mean() for a, b in zip(np.concatenate(batches), tiles, strict=True)])
    if error > 1:
        raise AssertionError(f"The pixels differ by {error:.2f} of 255.")
    return f"mean pixel difference {error:.2f} of 255"
