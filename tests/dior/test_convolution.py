import pytest
import torch

from dior.convolution import ProductConv2d, use_matrix_products


@pytest.mark.parametrize("shape", [(1, 16, 3, 2), (1, 16, 1, 1), (3, 16, 9, 14), (2, 16, 8, 8)])
def test_outputs_and_gradients_are_torchs(shape):
    torch.manual_seed(0)
    layer, maps = ProductConv2d(16, 5, 3, padding=1, bias=False), torch.randn(shape, requires_grad=True)
    ours, theirs = layer(maps), torch.nn.functional.conv2d(maps, layer.weight, padding=1)
    upstream = torch.randn_like(theirs)
    gradients = (torch.autograd.grad(output, (maps, layer.weight), upstream) for output in (ours, theirs))
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-4)


def test_only_plain_convolutions_are_switched(monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
    kinds = [{}, {"stride": 2}, {"groups": 2}, {"bias": True}, {"padding": 0}, {"padding_mode": "reflect"}]
    layers = [torch.nn.Conv2d(64, 64, 3, **{"padding": 1, "bias": False} | kind) for kind in kinds]
    use_matrix_products(torch.nn.Sequential(*layers))
    assert [isinstance(layer, ProductConv2d) for layer in layers] == [True] + [False] * 5
