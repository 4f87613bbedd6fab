"""A network for SynSense's Speck: no bias, no normalization, and an output layer that spikes."""

import math

import torch
from torch import nn

from spikeproof.models.blueprint import Blueprint
from spikeproof.models.classifier import PerStep

SPECK_NEURON = {"tau": "none", "several_spikes": True}
# The side of the first layer's map, after pooling. The next layer's kernel must cover it.
SIDE = 8


def speck(plan: Blueprint) -> dict[str, nn.Module]:
    """A strided convolution with 16 channels, a hidden layer of 64, and one output neuron for each class.

    The stride, and on large sensors sum pooling, bring the map down to 8×8. The hidden layer then fills one of
    the chip's largest cores.
    """
    inputs, *sides = plan.shape
    stride, pool = next(
        (stride, pool)
        for stride, pool in ((1, 1), (2, 1), (4, 1), (8, 1), (8, 2), (8, 4))
        if max(sides) // (stride * pool) <= SIDE or pool == 4
    )
    plan.size_after_halving((stride * pool).bit_length() - 1)
    kernel = max(3, stride + stride // 2)
    padding = max(0, math.ceil((kernel - stride - min(side % stride for side in sides)) / 2))
    mapped = [((side + 2 * padding - kernel) // stride + 1) // pool for side in sides]
    channels, hidden = plan.channels(16), plan.channels(64)
    conv = nn.Conv2d(inputs, channels, kernel, stride, padding, bias=False)
    dense, head = (
        nn.Linear(channels * math.prod(mapped), hidden, bias=False),
        nn.Linear(hidden, plan.classes, bias=False),
    )
    for layer in (conv, dense, head):
        nn.init.normal_(layer.weight, std=layer.weight[0].numel() ** -0.5)
    with (
        torch.no_grad()
    ):  # Weights that tell ON from OFF make the charge swing with every move of the sensor.
        conv.weight.copy_(conv.weight[:, :1].clone())
    pooling = [nn.AvgPool2d(pool, divisor_override=1)] if pool > 1 else []
    return {
        "stem": nn.Sequential(PerStep(conv), plan.activation()),
        "stage1": nn.Sequential(PerStep(*pooling, nn.Flatten(), dense), plan.activation()),
        "head": nn.Sequential(PerStep(head), plan.activation()),
    }
