import numpy as np
import pytest
import timm
import torch
from timm.models.densenet import DenseNet
from torch import nn

from dior import inference
from dior.densenet import FoldedBlock
from dior.inference import Runner
from dior.winograd import Scratch, relu_convolve, transform_kernel

MEAN, STD = (0.5, 0.4, 0.6), (0.2, 0.3, 0.25)


def images(count, size):
    return np.random.default_rng(0).integers(0, 256, (count, size, size, 3), np.uint8)


def plainly(model, batch):
    inputs = (batch / 255 - MEAN) / STD
    with torch.no_grad():
        return model.eval()(torch.from_numpy(inputs).float().permute(0, 3, 1, 2).contiguous())


@pytest.mark.parametrize(("height", "width"), [(1, 1), (7, 7), (8, 13)])
def test_winograd_is_a_convolution(height, width):
    maps, bias, kernel = torch.randn(2, height, width, 11), torch.randn(11), torch.randn(5, 11, 3, 3)
    out = torch.zeros(2, height, width, 9)
    relu_convolve(maps, bias, transform_kernel(kernel), out, 3, (Scratch(), Scratch()))
    expected = nn.functional.conv2d((maps + bias).relu().permute(0, 3, 1, 2), kernel, padding=1).permute(0, 2, 3, 1)
    torch.testing.assert_close(out, nn.functional.pad(expected, (3, 1)), atol=1e-3, rtol=0)


@pytest.mark.parametrize("cores", [1, 3])
def test_a_folded_densenet_is_the_same_function(cores):
    model = DenseNet(growth_rate=8, block_config=(2, 3), num_classes=0)
    for norm in (module for module in model.modules() if isinstance(module, nn.BatchNorm2d)):
        for tensor in (norm.weight, norm.bias, norm.running_mean):
            tensor.data.normal_()
        norm.weight.data[:3] = torch.tensor([0, 1e-9, -1e-30])  # Trained networks have such channels.
    batch, before = images(33, 108), torch.get_num_threads()
    torch.set_num_threads(cores)
    try:
        runner = Runner(model, MEAN, STD)
        features = runner(batch)
        assert torch.get_num_threads() == cores
    finally:
        torch.set_num_threads(before)
    assert isinstance(runner._model.features.denseblock1, FoldedBlock)
    assert model.training and not isinstance(model.features.denseblock1, FoldedBlock)
    torch.testing.assert_close(features, plainly(model, batch), atol=1e-3, rtol=1e-3)


def test_several_outputs_keep_their_order(monkeypatch):
    class TwoHeads(nn.Conv2d):
        def forward(self, inputs):
            pooled = super().forward(inputs).mean((2, 3))
            return pooled, pooled[:, 0]

    monkeypatch.setattr(inference, "CPU_PIXELS", 1)
    model, batch = TwoHeads(3, 4, 3), images(5, 8)[:, ::-1]
    torch.testing.assert_close(Runner(model, MEAN, STD)(batch), plainly(model, batch))


@pytest.mark.parametrize(("total", "attempts"), [(None, 0), (12, 0), (10**12, 1)])
def test_only_long_jobs_compile_and_they_survive_without_a_compiler(monkeypatch, total, attempts):
    calls = []

    def no_compiler(inputs):
        calls.append(inputs)
        raise RuntimeError("no C++ compiler")

    monkeypatch.setattr(torch, "compile", lambda *_, **__: no_compiler)
    model, batch = timm.create_model("test_resnet", num_classes=0), images(3, 32)
    expected, runner = plainly(model, batch), Runner(model.train(), MEAN, STD, total)
    for _ in range(4):
        torch.testing.assert_close(runner(batch), expected, atol=1e-4, rtol=1e-4)
    assert all(module.training for module in model.modules())
    assert len(calls) == attempts
