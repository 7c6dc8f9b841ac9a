"""Time and peak memory of each biasselect command, on a usual synthetic cohort and on one ten times as large.

python -m benchmarks.selection_scale [usual] [large]
"""

import os
import subprocess
import sys
import tempfile

SIZES = {"usual": (1_000, 960, 38), "large": (10_000, 2_560, 150)}
LABELLED = "features.npz --labels slides.csv"
COMMANDS = [
    f"select {LABELLED} --out default",
    f"select {LABELLED} --out projector --method projector",
    f"select {LABELLED} --out paper --protocol paper --max-evals 200",
    "apply default/selection.json features.npz --out small.npz",
    "search features.npz --archive features.npz --out found.csv",
    f"validate default/selection.json {LABELLED}",
    f"study {LABELLED} --out study --runs 2",
    f"audit {LABELLED} --out audit",
]


def measure(command: str, folder: str) -> str:
    arguments = [sys.executable, "-m", "biasselect", *command.split()]
    with subprocess.Popen(arguments, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"`biasselect {command}` failed")
    return f"{usage.ru_utime + usage.ru_stime:.1f} CPU s | {usage.ru_maxrss / 1024:.0f} MB"


if __name__ == "__main__":
    for size in sys.argv[1:] or SIZES:
        n_slides, n_features, n_sites = SIZES[size]
        with tempfile.TemporaryDirectory() as folder:
            # Made in a process of its own, because a child's peak memory starts from its parent's.
            cohort = f"make_cohort({n_slides}, {n_features}, n_sites={n_sites}, n_site_features={n_features // 8})"
            subprocess.run(
                [sys.executable, "-c", f"import biasselect; biasselect.{cohort}.save('.')"], cwd=folder, check=True
            )
            for command in COMMANDS:
                print(f"| {n_slides:,} × {n_features:,} | `{command}` | {measure(command, folder)} |", flush=True)
