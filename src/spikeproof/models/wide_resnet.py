"""WRN-34-10 (Zagoruyko and Komodakis, 2016), as work on adversarial training counts it: five blocks a stage."""

from functools import partial

from torch import Tensor, nn

from spikeproof.models.blueprint import Blueprint
from spikeproof.models.classifier import PerStep
from spikeproof.models.resnet import conv3x3, pooled_head, stages
from spikeproof.models.strided import StridedConv
from spikeproof.nn.blocks import ConvBlock, over_time


def wrn34_10(plan: Blueprint) -> dict[str, nn.Module]:
    """The wide residual network of Zagoruyko and Komodakis (2016), with five blocks in each stage."""
    first, *widths = map(plan.channels, (16, 160, 320, 640))
    return {
        "stem": PerStep(conv3x3(plan.shape[0], first)),
        **stages(partial(_PreActivationBlock, plan), first, widths, blocks=5),
        "head": pooled_head(widths[-1], plan.classes, nn.BatchNorm2d(widths[-1]), plan.activation()),
    }


class _PreActivationBlock(nn.Module):
    def __init__(self, plan: Blueprint, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.entry = PerStep(nn.BatchNorm2d(inputs), plan.activation())
        self.first = ConvBlock(conv3x3(inputs, outputs, stride), nn.BatchNorm2d(outputs), plan.activation())
        self.second = conv3x3(outputs, outputs)
        same_shape = inputs == outputs and stride == 1
        self.shortcut = None if same_shape else StridedConv(inputs, outputs, 1, stride, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        h = self.entry(x)
        return over_time(self.second, self.first(h)) + (over_time(self.shortcut, h) if self.shortcut else x)
