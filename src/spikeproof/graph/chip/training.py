"""The bounds of `proof` as a loss: differentiable, with weights in units of the threshold, and with no floor."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from spikeproof.graph.chip.core import Core
from spikeproof.graph.chip.peaks import peak_charges
from spikeproof.nn.kernels.layout import channels_last


def least_leads(
    cores: Sequence[Core], frames: Tensor, y: Tensor, slack: float = 1.0, jitter: float = 0.0
) -> Tensor:
    """[N, classes]: the least lead of the class `y` in spikes, if the last core is dense and only excites.

    `frames` are event counts [N, T, C, H, W]. Inhibition may come `slack` frames late, and each event `jitter`.
    The proof has a `slack` of 1. Fractions lie between their neighbours, so that training can raise both gradually.
    """
    *hidden, last = cores
    if len(hidden) == 1 and frames.device.type == "cpu":
        peaks = peak_charges(hidden[0], frames, slack, jitter)
        fewest, most = peaks - peaks.detach().frac()
    else:
        fewest, most = total_bounds(hidden, frames, slack, jitter) if hidden else (frames.sum(1),) * 2
    fewest, most = (last.pool_events(counts).flatten(1) for counts in (fewest, most))
    weight = (last.weight / last.threshold).flatten(1)
    # As `Core.least_leads`, but samples of one class share their differences, which saves most of the work.
    classes, rows = y.unique(return_inverse=True)
    doubts = F.linear(most - fewest, (weight - weight[classes, None]).relu().flatten(0, 1))
    charges = F.linear(fewest, weight)
    own_doubts = doubts.unflatten(1, (len(classes), -1)).take_along_dim(rows[:, None, None], 1)[:, 0]
    return charges.gather(1, y[:, None]) - charges - own_doubts


def total_bounds(cores: Sequence[Core], frames: Tensor, slack: float, jitter: float) -> tuple[Tensor, Tensor]:
    """The fewest and the most spikes of the last of these cores: [N, C, H, W]."""
    weights = [core.weight / core.threshold for core in cores]
    signed = [(weight.clamp(min=0), (-weight).relu()) for weight in weights]
    # The first charges are linear in the events, so they can be summed over time and moved in it afterwards.
    events = channels_last(frames.transpose(0, 1).flatten(0, 1)).unflatten(0, (-1, len(frames)))
    up, down = (_RunningSum.apply(cores[0].charge(events, weight)) for weight in signed[0])
    fewest = _Counts.apply(_moved(up, jitter, whole_at_end=True) - _moved(down, -jitter))
    most = _Counts.apply(_moved(up, -jitter) - _moved(down, jitter + slack))
    for core, (exciting, inhibiting) in zip(cores[1:], signed[1:], strict=True):
        fewest, most = (
            _Counts.apply(core.charge(fewest, exciting) - core.charge(most, inhibiting)),
            _Counts.apply(core.charge(most, exciting) - _moved(core.charge(fewest, inhibiting), slack)),
        )
    return fewest[-1], most[-1]


def _moved(sums: Tensor, frames: float, whole_at_end: bool = False) -> Tensor:
    """Sums over time [T, ...] as they stood that many frames before, or as they will stand if it is negative."""
    return _Moved.apply(sums, frames, whole_at_end) if frames else sums


class _Moved(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sums: Tensor, frames: float, whole_at_end: bool) -> Tensor:
        last, whole = len(sums) - 1, math.floor(frames)
        ctx.terms = [
            (step, last if whole_at_end and step == last else min(step - back, last), share)
            for back, share in ((whole, 1 - frames % 1), (whole + 1, frames % 1))
            for step in range(last + 1)
            if share and (step >= back or (whole_at_end and step == last))
        ]
        moved = torch.zeros_like(sums)
        for step, source, share in ctx.terms:
            moved[step].add_(sums[source], alpha=share)
        return moved

    @staticmethod
    def backward(ctx: Any, of_moved: Tensor) -> tuple[Tensor, None, None]:
        of_sums = torch.zeros_like(of_moved)
        for step, source, share in ctx.terms:
            of_sums[source].add_(of_moved[step], alpha=share)
        return of_sums, None, None


class _RunningSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, charges: Tensor) -> Tensor:
        sums = charges.clone()
        for before, step in pairwise(sums):
            step += before
        return sums

    @staticmethod
    def backward(ctx: Any, of_sums: Tensor) -> Tensor:
        of_charges = of_sums.clone()
        for later, step in pairwise(reversed(of_charges.unbind())):
            step += later
        return of_charges


class _Counts(torch.autograd.Function):
    """The whole part of the highest charge so far, with the gradient of that charge.

    `cummax` gives the same, but does not vectorize along a first axis.
    """

    @staticmethod
    def forward(ctx: Any, charges: Tensor) -> Tensor:
        peaks, peak = torch.empty_like(charges), torch.zeros_like(charges[0])
        for charge, kept in zip(charges, peaks, strict=True):
            peak = torch.maximum(peak, charge, out=kept)
        ctx.save_for_backward(torch.eq(peaks, charges, out=torch.empty_like(charges)))
        return peaks.floor_()

    @staticmethod
    def backward(ctx: Any, of_counts: Tensor) -> Tensor:
        (records,) = ctx.saved_tensors
        of_charges, owed = torch.empty_like(records), torch.zeros_like(records[0])
        for step in reversed(range(len(records))):
            owed += of_counts[step]
            owed -= torch.mul(owed, records[step], out=of_charges[step])
        return of_charges
