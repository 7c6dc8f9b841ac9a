"""Train the models of Tables 2, 3, 5 and 6 of the DIOR-ViT paper on the public colon or prostate sets.

    python examples/reproduce_paper.py colon COLON_FOLDER COLON_TEST2_FOLDER runs/colon --trainer.devices 2
    python examples/reproduce_paper.py prostate HARVARD_FOLDER UBC_FOLDER runs/prostate --trainer.devices 2

Further options go to `dior fit`. A stopped script resumes. The paper's figures have NOT been reproduced with it:
it has run only on generated files in these layouts. MSBP-Net, StoHisNet and GLRGC are other groups' models, and
the gastric set is private, so those rows are missing.
"""

import argparse
import subprocess
import sys
from pathlib import Path

import pandas as pd

from dior import Grader
from dior.data import public
from dior.io.tables import write_table

SETS = {
    "colon": (public.kbsmc_colon, public.kbsmc_colon_test2, public.COLON_GRADES),
    "prostate": (public.harvard_prostate, public.ubc_prostate, public.PROSTATE_GRADES),
}
SWIN = "swin_base_patch4_window12_384.ms_in22k_ft_in1k"
# The paper states no weight for the joint baselines' ordinal terms; 1 is the plain sum.
JOINT = {"backbone": "efficientnet_b0.ra_in1k", "pairs": False, "loss_weight": 1}
MODELS: dict[str, tuple[str, dict[str, object]]] = {  # the tables that it stands in, and how it departs from DIOR-ViT
    "resnet": ("2, 3", {"backbone": "resnet50.tv_in1k", "loss": "none"}),
    "densenet": ("2, 3", {"backbone": "densenet121.tv_in1k", "loss": "none"}),
    "efficientnet": ("2, 3", {"backbone": "efficientnet_b0.ra_in1k", "loss": "none"}),
    "joint-mse-ce": ("2, 3", {**JOINT, "loss": "mse+ce"}),
    "joint-mae-ce": ("2, 3", {**JOINT, "loss": "mae+ce"}),
    "deit3": ("2, 3", {"backbone": "deit3_base_patch16_384.fb_in1k", "loss": "none"}),
    "swin": ("2, 3, 6", {"backbone": SWIN, "loss": "none"}),
    "vit": ("2, 3, 5, 6", {"loss": "none"}),
    **{f"dior-{loss}": ("5", {"loss": loss}) for loss in ("mse", "mae", "mse+ce", "mae+ce")},
    "dior-swin": ("6", {"backbone": SWIN}),
    "dior-vit": ("2, 3, 5, 6", {}),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("organ", choices=SETS)
    for name in ("first", "second", "out"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    args, fit_options = parser.parse_known_args()
    read_first, read_second, grades = SETS[args.organ]
    tests = {"I": read_first(args.first), "II": read_second(args.second)}
    write_table(tests["I"], source := args.out / "patches.csv")

    rows = []
    for name in args.models:
        (tables, settings), run = MODELS[name], args.out / name
        if not (run / "last.ckpt").exists() or (run / "UNFINISHED").exists():
            command = [sys.executable, "-m", "dior", "fit", "--preset=paper", f"--trainer.default_root_dir={run}"]
            command += [f"--data.source={source}", f"--data.grades=[{','.join(grades)}]"]
            command += [f"--model.{key}={value}" for key, value in settings.items()]
            subprocess.run(command + fit_options, check=True)
        grader = Grader.load(run / "best.ckpt")
        for test, table in tests.items():
            rows.append({"tables": tables, "model": name, "test": test, **grader.evaluate(table).metrics["value"]})
    write_table(pd.DataFrame(rows), args.out / "results.csv")
    print(pd.DataFrame(rows).round(3).to_string(index=False))


if __name__ == "__main__":
    main()
