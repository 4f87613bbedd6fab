"""Bounds under l0, where only so many entries may change.

A box around such inputs would let every entry change at once. So the budget is carried to the first weighted
sum, and each of its outputs spends it on the entries that move that output most, which is exact.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from spikeproof.graph import layers
from spikeproof.graph.bounds.arithmetic import Arithmetic
from spikeproof.graph.bounds.interval import Interval
from spikeproof.graph.bounds.rules import AFFINE_ROUNDINGS, bound, roundings


@dataclass(frozen=True)
class Sparse:
    """Values within `base`, after which `budget` entries of each sample fall by `down` or rise by `up` at most.

    `cumulative` says which kind of interval the first weighted sum should give.
    """

    base: Interval
    down: Tensor
    up: Tensor
    budget: int
    cumulative: bool

    def box(self) -> Interval:
        return Interval.between(self.base.lower - self.down, self.base.upper + self.up)


def bound_sparse(layer: layers.Layer, arithmetic: Arithmetic, x: Sparse) -> Sparse | Interval:
    if isinstance(layer, layers.Reshape | layers.Select):
        base = bound(layer, arithmetic, x.base)
        return replace(x, base=base, down=layer(x.down), up=layer(x.up), budget=x.budget * _copies(layer))
    if isinstance(layer, layers.Round):
        base, box = bound(layer, arithmetic, x.base), bound(layer, arithmetic, x.box())
        return replace(x, base=base, down=base.lower - box.lower, up=box.upper - base.upper)
    if isinstance(layer, layers.Affine):
        down, up = x.down * layer.scale, x.up * layer.scale
        base = bound(layer, arithmetic, _with_rounding_of_changes(x, arithmetic, AFFINE_ROUNDINGS))
        return replace(x, base=base, down=down.maximum(-up), up=up.maximum(-down))
    if not isinstance(layer, layers.Conv | layers.Linear):
        return bound(layer, arithmetic, x.box())
    base = bound(layer, arithmetic, _with_rounding_of_changes(x, arithmetic, roundings(layer)))
    base = base.running(len(base.centre)) if x.cumulative else base
    fall, rise = (_largest_change(layer, x, *rooms) for rooms in ((x.down, x.up), (x.up, x.down)))
    fall, rise = fall.reshape(base.centre.shape), rise.reshape(base.centre.shape)
    return Interval(base.centre + (rise - fall) / 2, base.radius + (rise + fall) / 2, x.cumulative)


def _copies(layer: layers.Reshape | layers.Select) -> int:
    """How many outputs one changed entry can reach, as it does through a reflecting border or a repeated channel."""
    if isinstance(layer, layers.Reshape):
        return 1
    return int(layer.index[layer.index >= 0].bincount(minlength=1).max())


def _with_rounding_of_changes(x: Sparse, arithmetic: Arithmetic, count: int) -> Interval:
    return replace(x.base, radius=x.base.radius + arithmetic.share(count) * x.down.maximum(x.up))


def _largest_change(layer: layers.Conv | layers.Linear, x: Sparse, along: Tensor, against: Tensor) -> Tensor:
    """The sum of each output's `budget` largest gains, from moving entries with or against their weights."""
    weight = layer.weight
    if isinstance(layer, layers.Conv):
        weight = weight.reshape(layer.groups, len(weight) // layer.groups, 1, -1)
    positive, negative = weight.relu(), (-weight).relu()
    changes, best = [], None
    for with_weight, against_weight in zip(_taps(layer, along), _taps(layer, against), strict=True):
        gains = (with_weight * positive).addcmul(against_weight, negative)
        gains = gains if best is None else torch.cat([best, gains], -1)
        largest = gains.topk(min(x.budget, gains.shape[-1]), sorted=False).values
        changes.append(largest.sum(-1))
        best = largest if x.cumulative else None
    return torch.stack(changes)


def _taps(layer: layers.Conv | layers.Linear, x: Tensor) -> Tensor:
    """The entries that each output reads, on the last axis: [T, N, groups, 1, positions, taps] for a convolution."""
    if isinstance(layer, layers.Linear):
        return x[..., None, :]
    taps = layer.weight[0].numel()
    picks = torch.eye(taps, dtype=x.dtype, device=x.device).repeat(layer.groups, 1)
    read = replace(layer, weight=picks.view(-1, *layer.weight.shape[1:]), bias=None)(x)
    return read.reshape(*x.shape[:2], layer.groups, 1, taps, -1).transpose(-1, -2).contiguous()
