"""Plain stacks of convolutions: the small convnet, and two forms of VGG."""

from collections.abc import Sequence

from torch import nn

from spikeproof.models.blueprint import Blueprint
from spikeproof.models.classifier import PerStep
from spikeproof.nn.blocks import ConvBlock


def convnet(plan: Blueprint) -> dict[str, nn.Module]:
    """Three blocks of 32, 64 and 128 channels, and one linear layer. It needs at least 8×8 pixels.

    A block is a 3×3 convolution, batch norm, the activation and 2×2 average pooling.
    """
    return _stack(plan, [[32], [64], [128]])


def vgg7(plan: Blueprint) -> dict[str, nn.Module]:
    """Six convolutions of 64 to 256 channels, and one linear layer. It needs at least 16×16 pixels."""
    return _stack(plan, [[64], [128], [192, 192], [256, 256]])


def vgg11(plan: Blueprint) -> dict[str, nn.Module]:
    """VGG-11 as in the STOD authors' code, with average pooling and one linear layer. It needs 32×32 pixels."""
    return _stack(plan, [[64], [128], [256, 256], [512, 512], [512, 512]])


def _stack(plan: Blueprint, stages: Sequence[Sequence[int]]) -> dict[str, nn.Module]:
    """Each number is a 3×3 convolution, batch norm and activation; each stage ends in 2×2 average pooling."""
    height, width = plan.size_after_halving(len(stages))
    layers: dict[str, nn.Module] = {}
    inputs, copies = plan.shape[0], iter(plan.copies(sum(map(len, stages))))
    for number, stage in enumerate(stages):
        blocks = []
        for position, channels in enumerate(stage, 1):
            outputs = plan.channels(channels) * next(copies)
            conv = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
            pool = nn.AvgPool2d(2) if position == len(stage) else None
            blocks.append(ConvBlock(conv, nn.BatchNorm2d(outputs), plan.activation(), pool))
            inputs = outputs
        layers[f"stage{number}" if number else "stem"] = nn.Sequential(*blocks)
    layers["head"] = PerStep(nn.Flatten(), nn.Linear(inputs * height * width, plan.classes))
    return layers
