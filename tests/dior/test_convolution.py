import copy

import pandas as pd
import pytest
import timm
import torch
from torch import nn

from dior import convolution
from dior.cli import main
from dior.convolution import WinogradConvolutions, convolutions_for


@pytest.fixture(autouse=True)
def small_layers_too(monkeypatch):
    monkeypatch.setattr(convolution, "LEAST_WORK", 0)


def output_and_gradients(model, inputs):
    inputs = inputs.clone().requires_grad_()
    output = model(inputs)
    weights = torch.randn(output.shape, generator=torch.Generator().manual_seed(0)).to(output.dtype)
    return output, *torch.autograd.grad((output * weights).sum(), [inputs, *model.parameters()])


def assert_agrees_with_float64(model, inputs, tolerance):
    expected = output_and_gradients(copy.deepcopy(model).double(), inputs.double())
    with WinogradConvolutions():
        found = output_and_gradients(model, inputs)
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours - theirs).norm() <= tolerance * theirs.norm()
    return found[0]


@pytest.mark.parametrize("cores", [1, 2, 6], indirect=True)
@pytest.mark.parametrize(
    ("shape", "outputs"), [((13, 16, 1, 1), 32), ((3, 48, 7, 5), 16), ((1, 32, 8, 25), 80), ((5, 32, 37, 30), 48)]
)
def test_outputs_and_gradients_are_torchs(cores, shape, outputs):
    torch.manual_seed(0)
    layer = nn.Conv2d(shape[1], outputs, 3, padding=1, bias=False)
    assert "_Convolution" in assert_agrees_with_float64(layer, torch.randn(shape), 2e-5).grad_fn.name()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"stride": 2},
        {"padding": 0},
        {"padding": "same"},
        {"dilation": 2},
        {"groups": 2},
        {"padding_mode": "reflect"},
    ],
)
def test_other_convolutions_stay_right(options):
    torch.manual_seed(0)
    assert_agrees_with_float64(nn.Conv2d(32, 32, 3, **{"padding": 1} | options), torch.randn(4, 32, 9, 9), 2e-5)


def test_a_whole_network_in_training():
    torch.manual_seed(0)
    model = timm.create_model("resnet10t", num_classes=0, zero_init_last=False, act_layer="silu")
    assert_agrees_with_float64(model.to(memory_format=torch.channels_last), torch.randn(12, 3, 40, 40), 1e-3)


def test_mixed_precision_and_wrong_shapes_are_left_to_torch():
    layer = nn.Conv2d(16, 16, 3, padding=1)
    with WinogradConvolutions():
        with torch.autocast("cpu"):
            assert layer(torch.randn(4, 16, 8, 8)).dtype == torch.bfloat16
        with pytest.raises(RuntimeError, match="16 channels"):
            layer(torch.randn(4, 32, 8, 8))


@pytest.mark.parametrize("cores", [1, 3], indirect=True)
def test_only_models_that_gain_are_intercepted_and_torch_keeps_its_threads(cores):
    assert convolutions_for(nn.Conv2d(3, 16, 3, padding=1)) is not WinogradConvolutions
    assert convolutions_for(nn.Conv2d(16, 16, 3, padding=1)) is WinogradConvolutions or cores > 1
    assert torch.get_num_threads() == cores


@pytest.mark.parametrize("cores", [1], indirect=True)
def test_fit_uses_the_kernels_and_learns_as_torch_does(cores, fit_command, tmp_path, monkeypatch):
    calls, real = [], convolution.shares.filter_gradient
    monkeypatch.setattr(convolution.shares, "filter_gradient", lambda *given: calls.append(1) or real(*given))
    main(fit_command(tmp_path / "kernels", "--model.lr=1e-4"))
    assert calls
    monkeypatch.setattr(convolution, "LEAST_WORK", 10**12)
    main(fit_command(tmp_path / "torch", "--model.lr=1e-4"))
    ours, theirs = (pd.read_csv(tmp_path / name / "metrics.csv") for name in ("kernels", "torch"))
    pd.testing.assert_frame_equal(ours.filter(like="loss"), theirs.filter(like="loss"), rtol=1e-3)


def test_gradient_checkpointing_may_recompute_outside_the_context():
    torch.manual_seed(0)
    model = timm.create_model("resnet10t", num_classes=0, zero_init_last=False, act_layer="silu")
    inputs = torch.randn(12, 3, 40, 40)
    expected = torch.autograd.grad(model(inputs).square().sum(), model.conv1[0].weight)
    model.set_grad_checkpointing()
    with WinogradConvolutions():
        loss = model(inputs).square().sum()
    torch.testing.assert_close(torch.autograd.grad(loss, model.conv1[0].weight), expected, atol=0.05, rtol=1e-2)
