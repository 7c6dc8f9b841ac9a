import pandas as pd

from biasselect.cli import main as biasselect
from dior.cli import main as dior
from dior.slides.synthetic import write_slide


def test_slides_are_embedded_selected_and_searched(tmp_path, tiny_options):
    kinds = {"orderly": 0.0, "crowded": 1.0}
    labels = pd.DataFrame({"slide": [f"case.{number:02}.tiff" for number in range(16)], "label": list(kinds) * 8})
    labels = labels.assign(site=["A", "A", "B", "B"] * 4, patient=range(16))
    labels[:12].to_csv(tmp_path / "labels.csv", index=False)
    for number, slide in labels.iterrows():
        folder = tmp_path / ("archive" if number < 12 else "queries")
        write_slide(folder / slide["slide"], 512, 512, severities=[kinds[slide["label"]]], seed=number)
    for name in ("archive", "queries"):
        dior(["embed", tmp_path / name, "--out", tmp_path / f"{name}-features", *tiny_options])

    archive, table, selection = (str(tmp_path / name) for name in ("archive-features", "labels.csv", "selection"))
    biasselect(["select", archive, "--labels", table, "--out", selection, "--max-evals", "100", "--jobs", "1"])
    options = ["--archive", archive, "--labels", table, "--selection", f"{selection}/selection.json"]
    biasselect(["search", str(tmp_path / "queries-features"), *options, "--out", str(tmp_path / "matches.csv")])
    matches = pd.read_csv(tmp_path / "matches.csv")
    truth = labels.set_index(labels["slide"].str.removesuffix(".tiff"))["label"]
    assert len(matches) == 4 * 3 and matches["label"].tolist() == truth[matches["query"]].tolist()

    biasselect(["cluster", f"{selection}/selection.json", f"{archive}/case.00.h5", "--out", str(tmp_path / "clusters")])
    assert len(pd.read_csv(tmp_path / "clusters/case.00.csv")) == pd.read_csv(f"{archive}/status.csv")["tiles"][0]
