"""A shallow network for certificates, whose bounds grow looser with every layer."""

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
    dense = nn.Linear(second * height * width, hidden, bias=False)
    layers: dict[str, nn.Module] = {
        "stem": _halving_block(plan, plan.shape[0], first),
        "stage1": _halving_block(plan, first, second),
        "stage2": nn.Sequential(PerStep(nn.Flatten(), dense, nn.BatchNorm1d(hidden)), plan.activation()),
        "head": PerStep(nn.Linear(hidden, plan.classes)),
    }
    for module in nn.ModuleDict(layers).modules():
        if isinstance(module, nn.Conv2d | nn.Linear):
            # With this deviation a layer leaves an interval as wide as it was (Shi et al., 2021).
            nn.init.normal_(module.weight, std=math.sqrt(2 * math.pi) / module.weight[0].numel())
        elif isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
            nn.init.constant_(module.bias, FIRST_SHIFT)
    return layers


def _halving_block(plan: Blueprint, inputs: int, outputs: int) -> ConvBlock:
    conv = nn.Conv2d(inputs, outputs, 4, 2, padding=1, bias=False)
    return ConvBlock(conv, nn.BatchNorm2d(outputs), plan.activation())
