"""Residual networks (He et al., 2016): ResNet-18, and the narrow ones of depth 6n + 2 for CIFAR."""

from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor, nn

from spikeproof.models.blueprint import Blueprint
from spikeproof.models.classifier import PerStep
from spikeproof.models.strided import StridedConv
from spikeproof.nn.blocks import ConvBlock

# From this side on, ResNet-18 starts as it does on ImageNet, by shrinking the image fourfold.
LARGE_IMAGE = 128

Shortcut = Callable[[int, int, int], nn.Module]


def resnet18(plan: Blueprint) -> dict[str, nn.Module]:
    """ResNet-18 (He et al., 2016). Below 128 pixels its stem is one 3×3 convolution, and from there on
    ImageNet's.
    """
    large = min(plan.shape[1:]) >= LARGE_IMAGE
    return _resnet(plan, [64, 128, 256, 512], blocks=2, shortcut=_projection, large=large)


def cifar_resnet(plan: Blueprint, depth: int) -> dict[str, nn.Module]:
    """The narrow CIFAR networks of He et al. (2016), whose shortcuts have no parameters."""
    return _resnet(plan, [16, 32, 64], blocks=(depth - 2) // 6, shortcut=_Subsample, large=False)


class ResidualBlock(nn.Module):
    """activation(shortcut(x) + two convolutions of x), on [T, N, C, H, W]."""

    def __init__(self, plan: Blueprint, inputs: int, outputs: int, stride: int, shortcut: Shortcut) -> None:
        super().__init__()
        self.first = ConvBlock(conv3x3(inputs, outputs, stride), nn.BatchNorm2d(outputs), plan.activation())
        self.second = PerStep(conv3x3(outputs, outputs), nn.BatchNorm2d(outputs))
        same_shape = inputs == outputs and stride == 1
        self.shortcut = nn.Identity() if same_shape else shortcut(inputs, outputs, stride)
        self.activation = plan.activation()

    def forward(self, x: Tensor) -> Tensor:
        return self.activation(self.second(self.first(x)) + self.shortcut(x))


def conv3x3(inputs: int, outputs: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)


def stages(
    block: Callable[[int, int, int], nn.Module], inputs: int, widths: Sequence[int], blocks: int
) -> dict[str, nn.Module]:
    """One stage for each width, made of `block(inputs, outputs, stride)`. All but the first halve the image."""
    layers: dict[str, nn.Module] = {}
    for number, outputs in enumerate(widths, 1):
        first = block(inputs, outputs, 1 if number == 1 else 2)
        layers[f"stage{number}"] = nn.Sequential(
            first, *(block(outputs, outputs, 1) for _ in range(blocks - 1))
        )
        inputs = outputs
    return layers


def pooled_head(channels: int, classes: int, *before: nn.Module) -> nn.Module:
    return PerStep(*before, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, classes))


def _resnet(
    plan: Blueprint, full_widths: Sequence[int], blocks: int, shortcut: Shortcut, large: bool
) -> dict[str, nn.Module]:
    widths = [plan.channels(width) for width in full_widths]
    colors, first = plan.shape[0], widths[0]
    conv = nn.Conv2d(colors, first, 7, 2, padding=3, bias=False) if large else conv3x3(colors, first)
    pool = nn.MaxPool2d(3, 2, padding=1) if large else None
    return {
        "stem": nn.Sequential(ConvBlock(conv, nn.BatchNorm2d(first), plan.activation(), pool)),
        **stages(partial(ResidualBlock, plan, shortcut=shortcut), first, widths, blocks),
        "head": pooled_head(widths[-1], plan.classes),
    }


def _projection(inputs: int, outputs: int, stride: int) -> nn.Module:
    return PerStep(StridedConv(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs))


class _Subsample(nn.Module):
    """The paper's shortcut A, which has no parameters: skip pixels, and append channels of zeros."""

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.added, self.stride = outputs - inputs, stride

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.pad(x[..., :: self.stride, :: self.stride], (0, 0, 0, 0, 0, self.added))
