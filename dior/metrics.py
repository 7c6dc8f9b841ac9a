"""The figures that a grader is judged by, equal to scikit-learn's."""

import torch
from numpy.typing import ArrayLike
from torchmetrics.functional import classification

from dior.io.errors import InputError


def grading_metrics(predicted: ArrayLike, target: ArrayLike, num_grades: int) -> dict[str, float]:
    """Accuracy, macro F1, quadratic kappa and mean absolute error of ranks.

    F1 averages over the grades that occur in `target` or `predicted`, as `f1_score(average="macro")` does.
    Kappa keeps an absent grade's place, as `cohen_kappa_score(labels=range(num_grades))` does; it is NaN when
    both sides hold one and the same grade.
    """
    ranks = torch.tensor(predicted), torch.tensor(target)
    if any(side.is_floating_point() or side.min() < 0 or side.max() >= num_grades for side in ranks):
        raise InputError(f"Metrics take whole ranks from 0 to {num_grades - 1}. Decode the predictions first.")
    return {
        "accuracy": classification.multiclass_accuracy(*ranks, num_grades, average="micro").item(),
        "f1": classification.multiclass_f1_score(*ranks, num_grades, average="macro").item(),
        "kappa": classification.multiclass_cohen_kappa(*ranks, num_grades, weights="quadratic").item(),
        "mae": (ranks[0] - ranks[1]).abs().double().mean().item(),
    }
