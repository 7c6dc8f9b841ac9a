"""Synthetic H&E-like patches, for demos and tests: with the grade, glands break up and nuclei swell."""

import sys
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
from PIL import Image

from dior.data.images import Pixels
from dior.io.tables import write_table

GRADES = ("benign", "low_grade", "high_grade", "carcinoma")
STROMA, CYTOPLASM, LUMEN, NUCLEUS = (232, 170, 205), (196, 132, 190), (246, 240, 245), (78, 44, 128)
CANVAS = 256


def draw_patch(severity: float, rng: np.random.Generator, size: int = 64) -> Pixels:
    """One patch, from orderly glands at `severity` 0 to a sheet of large nuclei at 1."""
    canvas = np.full((CANVAS, CANVAS, 3), STROMA, np.uint8)
    nuclei = [rng.uniform(0, CANVAS, (int(25 + 170 * severity**2), 2))]
    for centre in np.mgrid[0:3, 0:3].reshape(2, -1).T * 100 + rng.uniform(0, 55, 2) + rng.normal(0, 7, (9, 2)):
        radius = rng.uniform(32, 42)
        cv2.circle(canvas, centre.astype(int), int(radius + 6), CYTOPLASM, -1, cv2.LINE_AA)
        cv2.circle(canvas, centre.astype(int), int(0.7 * radius * (1 - severity)), LUMEN, -1, cv2.LINE_AA)
        angles = np.linspace(0, 2 * np.pi, 22, endpoint=False)
        ring = radius * np.c_[np.cos(angles), np.sin(angles)]
        nuclei.append(centre + ring + rng.normal(0, 1 + 11 * severity, ring.shape))
    for centre in np.concatenate(nuclei).astype(int):
        axes = (rng.uniform(2, 4, 2) * (1 + 0.7 * severity)).astype(int).tolist()
        cv2.ellipse(canvas, centre, axes, rng.uniform(0, 180), 0, 360, NUCLEUS, -1, cv2.LINE_AA)
    patch = cv2.resize(canvas, (size, size), interpolation=cv2.INTER_AREA) + rng.normal(0, 4, (size, size, 1))
    return patch.clip(0, 255).astype(np.uint8)


def write_patches(folder: str | Path, patients: int = 60, per_patient: int = 4, size: int = 64, seed: int = 0) -> Path:
    """Write a folder of JPEGs for each grade, and `patches.csv` (path, grade, patient, site). Returns the table."""
    folder, rng, rows = Path(folder), np.random.default_rng(seed), []
    for number in range(patients):
        rank, site, patient = number % len(GRADES), number % 3, f"c{seed}p{number:03}"
        (folder / GRADES[rank]).mkdir(parents=True, exist_ok=True)
        stain = np.array([6, -5, 3]) * (site - 1) + rng.normal(0, 3, 3)
        for patch in range(per_patient):
            severity = np.clip((rank + rng.normal(0, 0.15)) / (len(GRADES) - 1), 0, 1)
            path = f"{GRADES[rank]}/{patient}_{patch}.jpg"
            pixels = (draw_patch(severity, rng, size) + stain).clip(0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(folder / path, quality=90)
            rows.append({"path": path, "grade": GRADES[rank], "patient": patient, "site": f"hospital {'ABC'[site]}"})
    write_table(pd.DataFrame(rows), folder / "patches.csv")
    return folder / "patches.csv"


if __name__ == "__main__":
    print(write_patches(sys.argv[1], patients=120))
