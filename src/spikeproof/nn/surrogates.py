"""The spike, and the smooth slopes that stand in for its derivative.

Each slope is a function of the distance x = membrane − threshold, and integrates to one.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor


def triangle(distance: Tensor, width: Tensor | float) -> Tensor:
    """max(0, γ − |x|) / γ²."""
    return (width - distance.abs()).clamp(min=0) / width**2


def sigmoid(distance: Tensor, sharpness: Tensor | float) -> Tensor:
    """a·σ(ax)·(1 − σ(ax)), in a form that does not cancel far above the threshold."""
    return sharpness * torch.sigmoid(sharpness * distance) * torch.sigmoid(-sharpness * distance)


def arctan(distance: Tensor, sharpness: Tensor | float) -> Tensor:
    """(a/2) / (1 + (πax/2)²)."""
    return sharpness / 2 / (1 + (math.pi / 2 * sharpness * distance) ** 2)


def rectangle(distance: Tensor, width: Tensor | float) -> Tensor:
    """1/w where |x| < w/2, else 0."""
    return (distance.abs() < width / 2).to(distance.dtype) / width


def shifted_gaussian(distance: Tensor, spread: Tensor | float) -> Tensor:
    """PDSG's slope: the normal density of deviation σ, centred σ/2 above the threshold."""
    return torch.exp(-((distance / spread - 0.5) ** 2) / 2) / (spread * math.sqrt(2 * math.pi))


class Slope(NamedTuple):
    """A shape with its width or sharpness, which may differ from neuron to neuron."""

    shape: Callable[[Tensor, Tensor | float], Tensor]
    setting: Tensor | float

    def at(self, distance: Tensor) -> Tensor:
        return self.shape(distance, self.setting)


class _Spike(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(distance: Tensor, shape: Callable, setting: Tensor | float) -> Tensor:
        return (distance >= 0).to(distance.dtype)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: Tensor) -> None:
        distance, ctx.shape, ctx.setting = inputs
        ctx.save_for_backward(distance)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        # Plain operations on the saved input, so that the gradient can be differentiated again.
        return upstream * ctx.shape(*ctx.saved_tensors, ctx.setting), None, None


def spike(distance: Tensor, slope: Slope) -> Tensor:
    """1 where the membrane has reached the threshold, else 0, with `slope` as its derivative."""
    return _Spike.apply(distance, *slope)
