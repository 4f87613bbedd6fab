"""A network for SynSense's Speck: no bias, no normalization, and an output layer that spikes."""

import math

import torch
from torch import nn

from spikeproof.models.blueprint import Blueprint
from spikeproof.models.classifier import PerStep

SPECK_NEURON = {"tau": "none", "several_spikes": True}
# The side of the hidden layer's map, and the chip's longest stride and widest pooling.
SIDE, LONGEST_STRIDE, WIDEST_POOL = 4, 8, 4


def speck(plan: Blueprint) -> dict[str, nn.Module]:
    """A wide convolution to a 4×4 map of 128 channels, and one output neuron for each class.

    Large sensors are pooled first, and spike trains get a dense layer of 64. A second hidden layer would lose
    more to the order of events than it gains.
    """
    stem, size = (
        _convolution(plan) if len(plan.shape) == 3 else _dense(math.prod(plan.shape), plan.channels(64))
    )
    head, _ = _dense(size, plan.classes)
    return {
        name: nn.Sequential(layers, plan.activation()) for name, layers in (("stem", stem), ("head", head))
    }


def _convolution(plan: Blueprint) -> tuple[PerStep, int]:
    inputs, *sides = plan.shape
    shrink = min(1 << max(0, math.ceil(math.log2(max(sides) / (SIDE + 0.5)))), LONGEST_STRIDE * WIDEST_POOL)
    plan.size_after_halving(shrink.bit_length() - 1)
    stride = min(shrink, LONGEST_STRIDE)
    pool, kernel = shrink // stride, max(3, 2 * stride)
    sides = [side // pool for side in sides]
    padding = max(0, math.ceil((kernel - stride - min(side % stride for side in sides)) / 2))
    conv = nn.Conv2d(inputs, plan.channels(128), kernel, stride, padding, bias=False)
    # Weights that tell ON from OFF would make the charge swing with every move of the sensor.
    conv.weight.data.copy_(torch.randn_like(conv.weight[:, :1]) / math.sqrt(conv.weight[0].numel()))
    pooling = [nn.AvgPool2d(pool, divisor_override=1)] if pool > 1 else []
    positions = math.prod((side + 2 * padding - kernel) // stride + 1 for side in sides)
    return PerStep(*pooling, conv), conv.out_channels * positions


def _dense(inputs: int, outputs: int) -> tuple[PerStep, int]:
    layer = nn.Linear(inputs, outputs, bias=False)
    nn.init.normal_(layer.weight, std=inputs**-0.5)
    return PerStep(nn.Flatten(), layer), outputs
