import math
from itertools import permutations

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dior import DiorViT, InputError, dior_loss, nad_loss


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.integers(2, 9), st.floats(-0.949, 0.949), st.integers(-1, 1))
def test_nad_is_equation_11(num_grades, share, target):
    span = 2 * (num_grades - 1)
    predicted = torch.tensor([target + share * span], dtype=torch.float64)
    expected = -math.log(1 - abs(share * span) / (span + 1e-5))
    assert nad_loss(predicted, torch.tensor([target]), num_grades).item() == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("sign", [1, -1])
def test_nad_stays_finite_increasing_and_points_home(dtype, sign):
    losses = []
    for error in (1, 5.5, 5.75, 6, 6.25, 100, 60000):
        predicted = torch.tensor([sign * error], dtype=dtype, requires_grad=True)
        loss = nad_loss(predicted, torch.zeros(1, dtype=dtype), 4)
        loss.backward()
        assert 0 < sign * predicted.grad.item() < math.inf
        losses.append(loss.item())
    assert losses == sorted(set(losses))
    assert math.isfinite(losses[-1])


def written_out(name, predicted, target, values):
    error = (predicted - target).abs()
    loss = {"nad": -torch.log(1 - error / (6 + 1e-5)), "mse": error**2, "mae": error, "non": 0}[name[:3]]
    if name.endswith("+ce"):
        loss = loss - torch.log(torch.exp(-error) / sum(torch.exp(-(predicted - k).abs()) for k in values))
    return loss


@pytest.mark.parametrize("name", ["nad", "mse", "mae", "mse+ce", "mae+ce", "none"])
def test_the_total_is_algorithm_1(name):
    torch.manual_seed(0)
    model, grades = DiorViT(4, torch.nn.Linear(5, 7), width=7).double(), torch.tensor([0, 3, 1, 1, 2, 0])
    images = torch.randn(6, 5, dtype=torch.float64)
    features = [model.backbone(image) for image in images]
    categorical = sum(-model.categorical(f).softmax(0)[y].log() for f, y in zip(features, grades, strict=True)) / 6
    pairs = [
        written_out(name, model.differential(features[i] - features[j])[0], grades[i] - grades[j], range(-3, 4))
        for i, j in permutations(range(6), 2)
    ]
    expected, actual = categorical + 6.5 * sum(pairs) / len(pairs), dior_loss(*model(images), grades, ordinal=name)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(loss, model.backbone.weight) for loss in (actual, expected)))


def test_the_joint_baseline_regresses_each_grade():
    logits, scores, grades = torch.zeros(3, 4), torch.tensor([-1.0, 0.2, 2.0]), torch.tensor([0, 3, 2])
    ordinal = sum(written_out("mae+ce", s + 1.5, y, range(4)) for s, y in zip(scores, grades, strict=True)) / 3
    actual = dior_loss(logits, scores, grades, ordinal="mae+ce", weight=1, pairs=False)
    torch.testing.assert_close(actual, math.log(4) + ordinal)


def test_a_batch_of_one_has_only_cross_entropy():
    scores = torch.ones(1, requires_grad=True)
    loss = dior_loss(torch.zeros(1, 4), scores, torch.tensor([2]))
    loss.backward()
    assert loss.item() == pytest.approx(math.log(4))
    assert scores.grad.item() == 0


def test_shapes_never_broadcast():
    with pytest.raises(InputError, match="shape"):
        nad_loss(torch.zeros(3, 1), torch.zeros(3), 4)
