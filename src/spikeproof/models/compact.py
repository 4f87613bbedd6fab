"""Shallow networks for certificates, whose bounds grow looser with every layer."""

import math

from torch import nn

from spikeproof.models.blueprint import Blueprint
from spikeproof.models.classifier import PerStep
from spikeproof.nn.blocks import ConvBlock

# Batch norm's first shift. More neurons then start between silence and full rate, where they learn.
FIRST_SHIFT = 0.3


def compact(plan: Blueprint) -> dict[str, nn.Module]:
    """Two 4×4 convolutions of stride 2, with 16 and 32 channels, a hidden layer of 200 and a linear head.

    It is the network of the recipe `certified`. The hidden layer grows with the image, so it suits small ones.
    """
    height, width = plan.size_after_halving(2)
    first, second, hidden = map(plan.channels, (16, 32, 200))
    dense = _dense_block(plan, second * height * width, hidden)
    layers: dict[str, nn.Module] = {
        "stem": _halving_block(plan, plan.shape[0], first),
        "stage1": _halving_block(plan, first, second),
        "stage2": dense,
        "head": PerStep(nn.Linear(hidden, plan.classes)),
    }
    return _ready_for_bounds(layers)


def perceptron(plan: Blueprint) -> dict[str, nn.Module]:
    """A hidden layer of 256 and a linear head, for spike trains and for plain features."""
    hidden = plan.channels(256)
    layers: dict[str, nn.Module] = {
        "stem": _dense_block(plan, math.prod(plan.shape), hidden),
        "head": PerStep(nn.Linear(hidden, plan.classes)),
    }
    return _ready_for_bounds(layers)


def signal_convnet(plan: Blueprint) -> dict[str, nn.Module]:
    """For signals: convolutions of stride 4 with 16, 32, ... channels, a hidden layer of 128 and a linear head.

    There are as many convolutions as bring the length down to 16, and at most three.
    """
    (channels, length), blocks = plan.shape, list[nn.Module]()
    while not blocks or (length > 16 and len(blocks) < 3):
        stride, outputs = (4 if length >= 16 else 1), plan.channels(16 << len(blocks))
        conv = nn.Conv1d(channels, outputs, 2 * stride + 1, stride, padding=stride, bias=False)
        blocks.append(nn.Sequential(PerStep(conv, nn.BatchNorm1d(outputs)), plan.activation()))
        channels, length = outputs, math.ceil(length / stride)
    blocks.append(_dense_block(plan, channels * length, hidden := plan.channels(128)))
    named = {f"stage{number}" if number else "stem": block for number, block in enumerate(blocks)}
    return _ready_for_bounds({**named, "head": PerStep(nn.Linear(hidden, plan.classes))})


def _ready_for_bounds(layers: dict[str, nn.Module]) -> dict[str, nn.Module]:
    for module in nn.ModuleDict(layers).modules():
        if isinstance(module, nn.Conv1d | nn.Conv2d | nn.Linear):
            # With this deviation a layer leaves an interval as wide as it was (Shi et al., 2021).
            nn.init.normal_(module.weight, std=math.sqrt(2 * math.pi) / module.weight[0].numel())
        elif isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
            nn.init.constant_(module.bias, FIRST_SHIFT)
    return layers


def _halving_block(plan: Blueprint, inputs: int, outputs: int) -> ConvBlock:
    conv = nn.Conv2d(inputs, outputs, 4, 2, padding=1, bias=False)
    return ConvBlock(conv, nn.BatchNorm2d(outputs), plan.activation())


def _dense_block(plan: Blueprint, inputs: int, outputs: int) -> nn.Module:
    dense = nn.Linear(inputs, outputs, bias=False)
    return nn.Sequential(PerStep(nn.Flatten(), dense, nn.BatchNorm1d(outputs)), plan.activation())
