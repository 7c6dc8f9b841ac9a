import numpy as np
import pytest
from sklearn import metrics

from dior import InputError
from dior.metrics import grading_metrics


@pytest.mark.parametrize("weights", [None, np.arange(50) % 3])
@pytest.mark.parametrize(
    ("true", "called"), [([0, 1, 2, 3],) * 2, ([0, 1, 3],) * 2, ([0, 1], [0, 1, 3]), ([0, 2, 3], [2])]
)
def test_metrics_equal_scikit_learns_also_with_absent_grades(true, called, weights):
    rng = np.random.default_rng(0)
    target, predicted = rng.choice(true, 50), rng.choice(called, 50)
    found = grading_metrics(predicted, target, 4, weights)
    if weights is not None:
        target, predicted = target.repeat(weights), predicted.repeat(weights)
    expected = {
        "accuracy": metrics.accuracy_score(target, predicted),
        "f1": metrics.f1_score(target, predicted, average="macro"),
        "kappa": metrics.cohen_kappa_score(target, predicted, labels=range(4), weights="quadratic"),
        "mae": metrics.mean_absolute_error(target, predicted),
    }
    assert found == pytest.approx(expected, abs=1e-12)


def test_kappa_of_a_single_grade_is_undefined():
    assert np.isnan(grading_metrics([2, 2], [2, 2], 4)["kappa"])


@pytest.mark.parametrize("predicted", [[0.2, 1.0], [0, 4], [-1, 0]])
def test_undecoded_predictions_are_refused(predicted):
    with pytest.raises(InputError):
        grading_metrics(predicted, [0, 1], 4)
