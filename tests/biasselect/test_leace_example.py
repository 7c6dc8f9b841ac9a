import runpy
from pathlib import Path

import pytest

from biasselect import audit


def test_leace_lowers_the_linear_probe(data, quick):
    pytest.importorskip("concept_erasure")
    leace = runpy.run_path(Path(__file__).parents[2] / "examples" / "leace_audit.py")["Leace"]()
    site = audit(*data, selector=quick, transformers={"LEACE": leace}, n_folds=2).summary["site_svm"]
    assert site["LEACE"] < site["all features"] - 0.3
