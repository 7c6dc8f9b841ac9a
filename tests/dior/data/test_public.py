import runpy
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from dior import InputError
from dior.cli import main
from dior.data import public


def lay_out(root, names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(
            np.random.default_rng(list(name.encode())).integers(256, size=(32, 32, 3), dtype=np.uint8)
        ).save(root / name)
    return root


@pytest.mark.parametrize(
    ("reader", "files"),
    [
        (
            public.kbsmc_colon,
            {"tma01/a_0.jpg": "benign train", "tma_06/a_3.jpg": "poor val", "wsi02/x/a_1.jpg": "well test"},
        ),
        (public.kbsmc_colon_test2, {"wsi_001/x/a_1.png": "benign test", "wsi_002/x/a_4.png": "poor test"}),
        (public.ubc_prostate, {"c1/a_0.jpg": "benign test", "c2/a_2.jpg": "gleason3 test"}),
        (
            public.harvard_prostate,
            {
                "train/ZT111_4_A_1_1/ZT111_4_A_1_1_patch_2_class_1.jpg": "gleason3 train",
                "train/ZT76_39_A_1_1/ZT76_39_A_1_1_patch_2_class_3.jpg": "gleason5 val",
                "test_patches_750/patho_1/ZT80_1/ZT80_1_patch_0_class_0.jpg": "benign test",
                "test_patches_750/patho_2/ZT80_1/ZT80_1_patch_0_class_1.jpg": None,
            },
        ),
    ],
)
def test_layouts(reader, files, tmp_path):
    table = reader(lay_out(tmp_path, files))
    found = dict(zip(table["path"], table["grade"] + " " + table["split"], strict=True))
    assert found == {str(tmp_path / name): value for name, value in files.items() if value}


def test_another_sets_labels_are_refused(tmp_path):
    with pytest.raises(InputError, match="a_1"):
        public.ubc_prostate(lay_out(tmp_path, ["c1/a_1.jpg"]))


def test_the_reproduction_example_runs_in_miniature(tmp_path, monkeypatch):
    first = lay_out(tmp_path / "a", [f"tma0{n}/{n}_{label}.jpg" for n in (1, 4, 6) for label in range(4)])
    second = lay_out(tmp_path / "b", [f"wsi_001/x/b_{label}.png" for label in range(1, 5)])
    small = "--model.backbone=test_resnet --model.pretrained=false --model.image_size=32 --trainer.max_epochs=1"
    arguments = f"example colon {first} {second} {tmp_path} {small} --models joint-mae-ce dior-vit"
    monkeypatch.setattr(sys, "argv", arguments.split())
    monkeypatch.setattr("subprocess.run", lambda command, check: main(command[3:]))
    runpy.run_path(str(Path(__file__).parents[3] / "examples/reproduce_paper.py"), run_name="__main__")
    assert list(pd.read_csv(tmp_path / "results.csv")["test"]) == ["I", "II"] * 2
