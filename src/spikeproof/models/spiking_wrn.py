"""The spiking WideResNet-16-4 of SNN-RAT (Ding et al., 2022)."""

from functools import partial

import torch
from torch import Tensor, nn

from spikeproof.models.blueprint import Blueprint
from spikeproof.models.classifier import PerStep
from spikeproof.models.resnet import conv3x3, pooled_head, stages
from spikeproof.models.strided import StridedConv
from spikeproof.nn.blocks import ConvBlock, over_time


class Mixture(nn.Module):
    """c₁·shortcut + c₂·branch, with c learned from (½, ½). `rat` keeps c on the simplex."""

    def __init__(self) -> None:
        super().__init__()
        self.shares = nn.Parameter(torch.full((2,), 0.5))

    def forward(self, shortcut: Tensor, branch: Tensor) -> Tensor:
        return self.shares[1] * branch + self.shares[0] * shortcut


class MixedBlock(nn.Module):
    """A pre-activation block: the branch, and the projection if there is one, read h = LIF(BN(x))."""

    def __init__(self, plan: Blueprint, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.entry = _normalize_and_fire(plan, inputs)
        self.first = ConvBlock(conv3x3(inputs, outputs, stride), nn.BatchNorm2d(outputs), plan.activation())
        self.second = conv3x3(outputs, outputs)
        reshapes = stride > 1 or inputs != outputs
        self.projection = StridedConv(inputs, outputs, 1, stride, bias=False) if reshapes else None
        self.mixture = Mixture()

    def forward(self, x: Tensor) -> Tensor:
        spikes = self.entry(x)
        shortcut = x if self.projection is None else over_time(self.projection, spikes)
        return self.mixture(shortcut, over_time(self.second, self.first(spikes)))


def spiking_wrn16(plan: Blueprint) -> dict[str, nn.Module]:
    """WRN-16-4 after `putshua/SNN-RAT`. A block mixes its shortcut and its branch by two learned shares.

    For SNN-RAT's own neuron, set `neuron.tau = "none"`, `neuron.reset = "hard"`, `steps = 8` and `loss =
    "mean"`.
    """
    first, *widths = map(plan.channels, (16, 64, 128, 256))
    return {
        "stem": PerStep(conv3x3(plan.shape[0], first)),
        **stages(partial(MixedBlock, plan), first, widths, blocks=2),
        "head": nn.Sequential(_normalize_and_fire(plan, widths[-1]), pooled_head(widths[-1], plan.classes)),
    }


def _normalize_and_fire(plan: Blueprint, channels: int) -> ConvBlock:
    return ConvBlock(nn.Identity(), nn.BatchNorm2d(channels), plan.activation())
