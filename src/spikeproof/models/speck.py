"""A network for SynSense's Speck: no bias, no normalization, and an output layer that spikes."""

import math
from collections.abc import Sequence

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
    the chip's largest cores. Spike trains get a dense layer in place of the convolution.
    """
    if len(plan.shape) < 3:
        first = _dense(math.prod(plan.shape), plan.channels(64))
        return _spiking(plan, [nn.Flatten(), first], [], first.out_features)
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
    conv = nn.Conv2d(inputs, plan.channels(16), kernel, stride, padding, bias=False)
    # Weights that tell ON from OFF would make the charge swing with every move of the sensor.
    conv.weight.data.copy_(torch.randn_like(conv.weight[:, :1]) / math.sqrt(conv.weight[0].numel()))
    pooling = [nn.AvgPool2d(pool, divisor_override=1)] if pool > 1 else []
    return _spiking(plan, [conv], pooling, conv.out_channels * math.prod(mapped))


def _spiking(
    plan: Blueprint, stem: Sequence[nn.Module], pooling: Sequence[nn.Module], size: int
) -> dict[str, nn.Module]:
    """`size` is the number of the stem's outputs, after `pooling`."""
    hidden = plan.channels(64)
    layers = {
        "stem": stem,
        "stage1": [*pooling, nn.Flatten(), _dense(size, hidden)],
        "head": [_dense(hidden, plan.classes)],
    }
    return {name: nn.Sequential(PerStep(*parts), plan.activation()) for name, parts in layers.items()}


def _dense(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, bias=False)
    nn.init.normal_(layer.weight, std=inputs**-0.5)
    return layer
