"""The spike-element-wise ResNet-18 (Fang et al., 2021), with the ADD connection."""

from functools import partial

from torch import Tensor, nn

from spikeproof.models.blueprint import Blueprint
from spikeproof.models.resnet import LARGE_IMAGE, pooled_head, stages
from spikeproof.models.strided import StridedConv
from spikeproof.nn.blocks import ConvBlock

SEW_NEURON = {"tau": "none", "reset": "hard", "detach_reset": True, "surrogate": "arctan:2"}


class SewBlock(nn.Module):
    """The branch's spikes plus the shortcut's. No neuron follows, so the output is a count."""

    def __init__(self, plan: Blueprint, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        reshapes = stride > 1 or inputs != outputs
        self.shortcut = _firing_conv(plan, inputs, outputs, 1, stride) if reshapes else nn.Identity()
        self.first = _firing_conv(plan, inputs, outputs, 3, stride)
        self.second = _firing_conv(plan, outputs, outputs, 3, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.shortcut(x) + self.second(self.first(x))


def sew_resnet18(plan: Blueprint) -> dict[str, nn.Module]:
    """A block adds its branch's spikes to its shortcut's, after `fangwei123456/Spike-Element-Wise-ResNet`.

    It therefore puts out counts. The source's AND and IAND are not included, and the stem is that of
    `resnet18`.
    """
    widths = [plan.channels(width) for width in (64, 128, 256, 512)]
    large = min(plan.shape[1:]) >= LARGE_IMAGE
    size, stride, pool = (7, 2, nn.MaxPool2d(3, 2, padding=1)) if large else (3, 1, None)
    return {
        "stem": _firing_conv(plan, plan.shape[0], widths[0], size, stride, pool),
        **stages(partial(SewBlock, plan), widths[0], widths, blocks=2),
        "head": pooled_head(widths[-1], plan.classes),
    }


def _firing_conv(
    plan: Blueprint, inputs: int, outputs: int, size: int, stride: int, pool: nn.Module | None = None
) -> ConvBlock:
    conv = StridedConv(inputs, outputs, size, stride, padding=size // 2, bias=False)
    nn.init.kaiming_normal_(conv.weight, mode="fan_out", nonlinearity="relu")
    return ConvBlock(conv, nn.BatchNorm2d(outputs), plan.activation(), pool)
