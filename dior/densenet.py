"""DenseNet's dense blocks rearranged for a CPU: the same function, with no concatenation and no batch norm."""

from typing import Any

import torch
from timm.models.densenet import DenseBlock, DenseNet, DenseTransition
from torch import Tensor, nn

from dior.winograd import Scratch, relu_convolve, transform_kernel


def fold_densenets(model: nn.Module) -> bool:
    """Rewrite, in place and for inference only, each ordinary DenseNet in `model`. Says whether there was one."""
    networks = [module for module in model.modules() if isinstance(module, DenseNet) and _is_ordinary(module)]
    spare = Scratch(), Scratch()
    for network in networks:
        for name, stage in list(network.features.named_children()):
            if isinstance(stage, DenseBlock):
                setattr(network.features, name, FoldedBlock(stage, spare))
            elif isinstance(stage, DenseTransition) and isinstance(stage.pool, nn.AvgPool2d):
                norm, convolution, pool = stage
                # Averaging commutes with a 1×1 convolution, and leaves it a quarter of the pixels.
                setattr(network.features, name, nn.Sequential(norm, pool, convolution))
    return bool(networks)


def _is_ordinary(network: DenseNet) -> bool:
    norm = network.features.norm0
    return isinstance(norm, nn.BatchNorm2d) and isinstance(getattr(norm, "act", None), nn.ReLU)


def _affine(norm: nn.BatchNorm2d) -> tuple[Tensor, Tensor]:
    """The a and b for which the norm is a·x + b."""
    assert norm.running_mean is not None and norm.running_var is not None
    scale = norm.weight.double() / (norm.running_var.double() + norm.eps).sqrt()
    return scale, norm.bias.double() - norm.running_mean.double() * scale


def _without_denormals(weights: Tensor) -> Tensor:
    """Training decays unused weights towards 1e-40, where a CPU multiplies slowly."""
    return weights.float().masked_fill(weights.abs() < 1e-20, 0)


class FoldedLayer(nn.Module):
    """norm, ReLU, 1×1, norm, ReLU, 3×3 as a clamp, a matrix product, a ReLU and the 3×3.

    relu(a·x + b) = a·clamp(x) + b, where the clamp is from below at −b/a if a > 0, and from above if a < 0.
    That leaves both norms linear, so they move into the 1×1 convolution's weights.
    """

    def __init__(self, layer: Any) -> None:
        super().__init__()
        (a, b), (outer_a, outer_b) = _affine(layer.norm1), _affine(layer.norm2)
        constant = a.abs() < 1e-12
        a, b = a.masked_fill(constant, 0), torch.where(constant, b.relu(), b)
        mixing = outer_a[:, None] * layer.conv1.weight.double().flatten(1)
        self.lower = torch.where(a > 0, -b / a, -torch.inf).float()
        self.upper = torch.where(a < 0, -b / a, torch.inf).float()
        self.weight = _without_denormals(mixing * a).T.contiguous()
        self.bias = _without_denormals(mixing @ b + outer_b)
        self.kernel = _without_denormals(transform_kernel(layer.conv2.weight))

    def forward(self, maps: Tensor, spare: tuple[Scratch, Scratch]) -> None:
        """Read this layer's input channels of (B, H, W, C) `maps`, and write its output after them."""
        pixels, (channels, width) = maps.shape[:3], self.weight.shape
        clamped = torch.clamp(maps[..., :channels], self.lower, self.upper, out=spare[0].view(*pixels, channels))
        hidden = torch.matmul(clamped, self.weight, out=spare[1].view(*pixels, width))
        relu_convolve(hidden, self.bias, self.kernel, maps, channels, spare)


class FoldedBlock(nn.Module):
    """Each layer writes its channels into one channels-last array, which the next reads in place."""

    def __init__(self, block: DenseBlock, spare: tuple[Scratch, Scratch]) -> None:
        super().__init__()
        self.spare, self.maps = spare, Scratch()
        self.layers = [FoldedLayer(layer) for layer in block.values()]
        self.added = sum(layer.kernel.shape[-1] for layer in self.layers)

    def forward(self, inputs: Tensor) -> Tensor:
        batch, channels, height, width = inputs.shape
        maps = self.maps.view(batch, height, width, channels + self.added)
        maps[..., :channels] = inputs.permute(0, 2, 3, 1)
        for layer in self.layers:
            layer(maps, self.spare)
        return maps.permute(0, 3, 1, 2)
