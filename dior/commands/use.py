"""`dior test`, `predict`, `calibrate` and `explain`: the commands that start from a checkpoint."""

from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.cli import LightningArgumentParser

from dior.commands.quiet import quiet_lightning
from dior.data.datamodule import PatchDataModule
from dior.grading.evaluation import Evaluation
from dior.grading.grader import Grader
from dior.io.atomic import atomic_path
from dior.io.console import console
from dior.io.errors import InputError
from dior.io.tables import require_table_suffix, write_table
from dior.module import DiorModule

TRAINING_ONLY = {
    "mpp", "augment", "stain", "balanced", "views", "cache_gb", "val_fraction", "test_fraction", "folds", "fold",
    "fold_by", "seed",
}  # fmt: skip


def _parser(command: str, description: str, output: str, distributed: bool = False) -> LightningArgumentParser:
    parser = LightningArgumentParser(prog=f"dior {command}", description=description)
    parser.add_argument("--ckpt_path", type=str, required=True, help="A checkpoint that dior fit wrote.")
    parser.add_argument("--output", type=str | None, help=output)
    parser.add_argument("--flips", type=bool | None, help="Average over four flips; by default as in the checkpoint.")
    parser.add_class_arguments(PatchDataModule, "data", skip=set[Any](TRAINING_ONLY))
    if distributed:
        parser.add_class_arguments(Trainer, "trainer")
        parser.set_defaults({"trainer.logger": False, "trainer.enable_progress_bar": console.is_terminal})
    return parser


def _prepare(parser: LightningArgumentParser, argv: list[str]) -> tuple[Any, DiorModule, PatchDataModule, Trainer]:
    options = parser.instantiate(parser.parse_args(argv))
    return options, DiorModule.load(options.ckpt_path, flips=options.flips), options.data, options.trainer


def show(evaluation: Evaluation, folder: Path) -> None:
    report = evaluation.save(folder)
    print(evaluation.metrics.rename(index="test_{}".format).round(4).to_string())
    if evaluation.coverage is not None:
        print(evaluation.coverage.round(3).to_string())
    console.print(
        f"{len(evaluation.predictions):,} samples; low and high bound 95 % intervals. The report is {report}."
    )


@quiet_lightning()
def test(argv: list[str]) -> None:
    where = "The folder for the report; by default beside the checkpoint."
    options, module, data, trainer = _prepare(_parser("test", "Score a grader on unseen patients.", where, True), argv)
    trainer.test(module, data, verbose=False)
    if trainer.is_global_zero:
        checkpoint = Path(options.ckpt_path)
        folder = options.output or checkpoint.with_name(f"test_{checkpoint.stem}_{data.cohort.name.absolute().stem}")
        show(Evaluation(data.rows, module.predictions, module.grades, module.decoder.coverage), Path(folder))


@quiet_lightning()
def predict(argv: list[str]) -> None:
    parser = _parser("predict", "Grade images or feature files.", "The table to write; by default grades.csv.", True)
    options, module, data, trainer = _prepare(parser, argv)
    output, cohort = Path(options.output or "grades.csv"), data.cohort
    require_table_suffix(output)
    if module.hparams["features"] is not None and cohort.features is None:
        cohort.features = cohort.name
    _refuse_overwriting(output, cohort.source, cohort.features)
    trainer.predict(module, data, return_predictions=False)
    if trainer.is_global_zero:
        module.predictions.insert(0, "path" if "path" in data.rows else "slide", data.rows["name"].to_numpy())
        write_table(module.predictions, output)
        console.print(f"Wrote {len(data.rows):,} grades to {output}.")


def calibrate(argv: list[str]) -> None:
    where = "The checkpoint to write; by default calibrated.ckpt beside the original."
    parser = _parser("calibrate", "Fit probabilities and grade ranges on unseen patients.", where)
    parser.add_argument("--coverage", type=float, default=0.9, help="How often the range should hold the true grade.")
    options = parser.parse_args(argv)
    grader = Grader.load(options.ckpt_path, flips=options.flips)
    data = options.data.as_dict()
    coverage = grader.calibrate(data.pop("source"), options.coverage, **data)
    grader.save(output := options.output or Path(options.ckpt_path).with_name("calibrated.ckpt"))
    print(coverage.round(3).to_string())
    console.print(f"Each patient was scored by a calibration that left them out. The calibrated grader is {output}.")


def explain(argv: list[str]) -> None:
    parser = _parser("explain", "Draw Grad-CAM overlays.", "The folder to write; by default explanations.")
    parser.add_argument("--grade", type=str | None, help="The grade to explain; by default the predicted one.")
    options = parser.instantiate(parser.parse_args(argv))
    grader, folder = Grader.load(options.ckpt_path, flips=options.flips), Path(options.output or "explanations")
    rows = options.data.cohort.unlabelled()
    if "path" not in rows:
        raise InputError("Grad-CAM explains images, not feature files. Give them with --data.source.")
    table = grader.predict(rows["path"])
    # Numbered, because two folders may hold files of the same name.
    names = [f"{number:05}_{Path(path).stem}.png" for number, path in enumerate(rows["path"])]
    for path, grade, name in zip(rows["path"], table["grade"], names, strict=True):
        with atomic_path(folder / name) as partial:
            grader.explain([path], options.grade or grade)[0].save(partial)
    table.insert(0, "path", rows["name"])
    write_table(table.assign(overlay=names), folder / "overlays.csv")
    console.print(f"Wrote {len(names):,} overlays to {folder}.")


def _refuse_overwriting(output: Path, *inputs: object) -> None:
    if any(isinstance(path, str | Path) and Path(path).resolve() == output.resolve() for path in inputs):
        raise InputError(f"{output} is the input. Choose another --output.")
