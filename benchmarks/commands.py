"""Time and peak memory of every command, on a usual synthetic input and on a large one.

python -m benchmarks.commands [dior] [biasselect]

dior's network is tiny and its patches are 32 px, so that what surrounds the network shows.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import timed

LABELLED = "features.npz --labels slides.csv"
SELECTION = [
    f"select {LABELLED} --out default",
    f"select {LABELLED} --out projector --method projector",
    f"select {LABELLED} --out paper --protocol paper --max-evals 200",
    "apply default/selection.json features.npz --out small.npz",
    "search features.npz --archive features.npz --out found.csv",
    f"validate default/selection.json {LABELLED}",
    f"study {LABELLED} --out study --runs 2",
    f"audit {LABELLED} --out audit",
]
TINY = "--model.backbone=test_resnet --model.pretrained=false --model.image_size=32 --data.mpp=4 --trainer.max_epochs=1"
TINY += " --data.grades=[benign,low_grade,high_grade,carcinoma] --trainer.accelerator=cpu"
TWO_STEPS = "--trainer.limit_train_batches=2 --trainer.limit_val_batches=2"
MODEL = "--ckpt_path=run/best.ckpt"


def python(code: str, folder: Path) -> None:
    """Inputs are made in a process of their own, because a child's peak memory starts from its parent's."""
    subprocess.run([sys.executable, "-c", code], cwd=folder, check=True)


def write_table(folder: Path, name: str, count: int) -> str:
    """A table of `count` patches, 100 a patient, that are links to those in `drawn`."""
    drawn = sorted((folder / "drawn").glob("*/*.jpg"))
    with (folder / f"{name}.csv").open("w") as table:
        table.write("path,grade,patient\n")
        for number in range(count):
            patient, source = f"{name}_{number // 100}", drawn[number % len(drawn)]
            (folder / patient).mkdir(exist_ok=True)
            (folder / patient / f"{name}{number}.jpg").hardlink_to(source)
            table.write(f"{patient}/{name}{number}.jpg,{source.parent.name},{patient}\n")
    return f"--data.source={name}.csv"


def dior_commands(folder: Path) -> Iterator[tuple[str, str]]:
    python("from dior.data.synthetic import write_patches; write_patches('drawn', 25, size=32)", folder)
    for count, run in ((2_000, "run"), (1_000_000, "large")):
        source = write_table(folder, f"train{count}", count)
        yield f"{count:,} patches, two steps", f"fit {TINY} {TWO_STEPS} {source} --trainer.default_root_dir={run}"
    for count in (2_000, 100_000):
        size, source = f"{count:,} patches", write_table(folder, f"new{count}", count)
        for command in ("predict", "test", "calibrate"):
            yield size, f"{command} {MODEL} {source}"
        yield f"{size}, two steps", f"cross-validate {TINY} {TWO_STEPS} {source} --trainer.default_root_dir=cv{count}"
    for count in (20, 2_000):
        yield f"{count:,} patches", f"explain {MODEL} {write_table(folder, f'shown{count}', count)}"
    for width in (10_000, 100_000):
        python(f"from dior.slides.synthetic import *; write_slide('{width}.tiff', {width}, {width // 2}, 0.25)", folder)
        size = f"{width:,} × {width // 2:,} px"
        yield size, f"embed {width}.tiff --out features{width} --encoder run/best.ckpt --accelerator cpu"
        yield size, f"grade-slides {width}.tiff --out grades{width} {MODEL} --accelerator cpu"


def biasselect_commands(folder: Path) -> Iterator[tuple[str, str]]:
    for slides, features, sites in ((1_000, 960, 38), (10_000, 2_560, 150)):
        cohort = f"make_cohort({slides}, {features}, n_sites={sites}, n_site_features={features // 8})"
        python(f"import biasselect; biasselect.{cohort}.save('.')", folder)
        for command in SELECTION:
            yield (
                f"{slides:,} × {features:,}",
                command.replace("--out ", f"--out {slides}/").replace(" default/", f" {slides}/default/"),
            )


def measure(arguments: list[str], folder: Path) -> str:
    with subprocess.Popen(arguments, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        seconds, (_, status, usage) = timed(lambda: os.wait4(process.pid, 0))
    if status:
        raise RuntimeError(f"{' '.join(arguments)} failed")
    return f"{seconds:.1f} s | {usage.ru_maxrss / 2**20:.1f} GB"


if __name__ == "__main__":
    packages = {"dior": dior_commands, "biasselect": biasselect_commands}
    for package in sys.argv[1:] or packages:
        with tempfile.TemporaryDirectory() as name:
            for size, command in packages[package](Path(name)):
                result = measure([sys.executable, "-m", package, *command.split()], Path(name))
                options = [word for word in command.split() if word in ("projector", "paper")]
                print(f"| `{package} {command.split()[0]}` {' '.join(options)} | {size} | {result} |", flush=True)
