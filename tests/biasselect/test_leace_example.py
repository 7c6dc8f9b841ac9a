import runpy
from pathlib import Path

import pandas as pd

from biasselect import audit


def test_leace_lowers_the_linear_probe(data, quick):
    leace = runpy.run_path(Path(__file__).parents[2] / "examples" / "leace_audit.py")["Leace"]()
    X, y, sites, _ = data
    assert pd.DataFrame(leace.fit(X, y, sites).transform(X)).groupby(sites).mean().std().max() < 1e-9
    site = audit(*data, selector=quick, transformers={"LEACE": leace}, n_folds=2).summary["site_svm"]
    assert site["LEACE"] < site["all features"] - 0.3
