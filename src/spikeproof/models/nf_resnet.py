"""The spiking normalizer-free ResNet-18 (Brock et al., 2021), as in the code of SLTT (Meng et al., 2023).

No batch norm: standardized weights and known scales keep the variance of the signal near one.
"""

import math

import torch
from torch import Tensor, nn

from spikeproof.models.blueprint import Blueprint
from spikeproof.models.classifier import PerStep
from spikeproof.models.resnet import LARGE_IMAGE
from spikeproof.models.strided import StridedConv
from spikeproof.nn.blocks import ConvBlock, over_time

ALPHA = 0.2
# One over the standard deviation of the spikes that a standard normal current causes at a threshold of 1.
SPIKE_SCALE = 2.74
# Zero-mean filters and pooling leave about a third of a smooth image's deviation. From the authors' gain
# of 1, the spikes die out before the last stage on small images, and no gradient revives them.
STEM_GAIN = 3.0


class StandardizedConv(StridedConv):
    """A convolution with Ŵ = scale·g·(W − mean) / sqrt(var·fan_in + 1e-4), per output channel."""

    def __init__(self, inputs: int, outputs: int, size: int, stride: int = 1, scale: float = 1.0) -> None:
        super().__init__(inputs, outputs, size, stride, padding=size // 2)
        self.gain = nn.Parameter(torch.ones(outputs, 1, 1, 1))
        self.scale = scale
        nn.init.kaiming_normal_(self.weight, mode="fan_out", nonlinearity="relu")
        nn.init.zeros_(self.get_parameter("bias"))

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight  # read once: under pni and adv-bnn each read is a new draw
        fan_in = weight[0].numel()
        variance, mean = torch.var_mean(weight, (1, 2, 3), correction=min(1, fan_in - 1), keepdim=True)
        factor = self.scale * self.gain * torch.rsqrt(variance * fan_in + 1e-4)
        return self._conv_forward(x, (weight - mean) * factor, self.bias)


class NormalizerFreeBlock(nn.Module):
    """shortcut + α·k·conv(LIF(conv(h))), with h = LIF(x/β) and k learned from 0.

    The spikes' scale sits in the weights that read them, so that every convolution here sees 0 or 1.
    """

    def __init__(self, plan: Blueprint, inputs: int, outputs: int, stride: int, beta: float) -> None:
        super().__init__()
        self.beta = beta
        self.entry = plan.activation()
        conv = StandardizedConv(inputs, outputs, 3, stride, SPIKE_SCALE)
        self.first = ConvBlock(conv, nn.Identity(), plan.activation())
        self.second = StandardizedConv(outputs, outputs, 3, 1, SPIKE_SCALE)
        reshapes = stride > 1 or inputs != outputs
        self.projection = StandardizedConv(inputs, outputs, 1, stride, SPIKE_SCALE) if reshapes else None
        self.branch_gain = nn.Parameter(torch.zeros(()))

    def forward(self, x: Tensor) -> Tensor:
        spikes = self.entry(over_time(lambda images: images / self.beta, x))
        shortcut = x if self.projection is None else over_time(self.projection, spikes)
        return over_time(self.second, self.first(spikes)) * (ALPHA * self.branch_gain) + shortcut


def nf_resnet18(plan: Blueprint) -> dict[str, nn.Module]:
    """ResNet-18 without batch norm, after `qymeng94/SLTT`. It is the STOD paper's network for ImageNet.

    Weights are standardized, spikes are scaled by 2.74, and each branch starts at zero. The stem is that of
    `resnet18`. Its gain starts at 3 where the source has 1, since the spikes can otherwise die out before the
    last stage.
    """
    inputs, variance = plan.channels(64), 1.0
    layers = {"stem": _stem(plan, inputs)}
    for number, outputs in enumerate(map(plan.channels, (64, 128, 256, 512)), 1):
        layers[f"stage{number}"] = stage = nn.Sequential()
        for stride in (1 if number == 1 else 2, 1):
            block = NormalizerFreeBlock(plan, inputs, outputs, stride, math.sqrt(variance))
            stage.append(block)
            inputs, variance = outputs, (variance if block.projection is None else 1.0) + ALPHA**2
    readout = nn.Linear(inputs, plan.classes)
    nn.init.zeros_(readout.weight)
    layers["head"] = PerStep(nn.AdaptiveAvgPool2d(1), nn.Flatten(), readout)
    return layers


def _stem(plan: Blueprint, outputs: int) -> nn.Module:
    large = min(plan.shape[1:]) >= LARGE_IMAGE
    conv = StandardizedConv(plan.shape[0], outputs, *((7, 2) if large else (3, 1)))
    nn.init.constant_(conv.gain, STEM_GAIN)
    return PerStep(conv, nn.AvgPool2d(3, 2, padding=1)) if large else PerStep(conv)
