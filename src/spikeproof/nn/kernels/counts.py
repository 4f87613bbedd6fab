"""Batch norm and the bounds on spike counts as one kernel, joined to autograd. It runs on a CPU, in float32.

It serves training only. `bounds/neurons.py` has the reference, which also gives the certificates.
"""

import importlib
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Counting(NamedTuple):
    """A neuron with no leak and a soft reset. With `rates`, the result is its firing rate and has one step."""

    threshold: float
    initial: float
    steps: int
    rates: bool


def count_bounds(
    centre: Tensor, radius: Tensor, affine: tuple[Tensor, Tensor] | None, counting: Counting
) -> tuple[Tensor, Tensor]:
    """The centre and radius of the counts, from those of the charge [T, N, C, ...] or of a constant current.

    `affine` is a scale and a shift for each channel, which every step's current passes first.
    """
    centre, radius = (tensor.movedim(2, -1).contiguous() for tensor in (centre, radius))
    centre, radius = _CountBounds.apply(centre, radius, *(affine or (None, None)), counting)
    return centre.movedim(-1, 2), radius.movedim(-1, 2)


def _cpu() -> Any:
    # Numba takes a while to import, so that waits for the first call.
    return importlib.import_module(f"{__package__}.cpu")


class _CountBounds(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        centre: Tensor,
        radius: Tensor,
        scale: Tensor | None,
        shift: Tensor | None,
        counting: Counting,
    ) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(centre, radius, scale, shift)
        ctx.counting = counting
        return _cpu().count(centre, radius, scale, shift, *counting)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *upstream: Tensor) -> tuple:
        return *_cpu().count_backward(*upstream, *ctx.saved_tensors, *ctx.counting), None
