"""The inputs that arise when each event may move by up to `reach` frames, and none is added or lost.

Tensors are counts [N, T, ...], and an event keeps every index but its frame. Let C[t] be a pixel's events up
to frame t. Matching the i-th event to the i-th shows that C′ can be reached exactly if it never falls and
C[t − reach] ≤ C′[t] ≤ C[t + reach], with the same total. So all the work is done on cumulative counts.
"""

import math

import torch
from torch import Tensor

from spikeproof.attacks.windows import pick


def cumulative_range(x: Tensor, reach: int) -> tuple[Tensor, Tensor]:
    """The least and the most events that can lie in the frames up to each t."""
    totals, frames = x.cumsum(1), x.shape[1]
    reach = min(reach, frames - 1)
    least = delayed(totals, reach)
    least[:, -1] = totals[:, -1]
    return least, totals[:, (torch.arange(frames, device=x.device) + reach).clamp_max(frames - 1)]


def is_retiming(x_adv: Tensor, x: Tensor, reach: int) -> Tensor:
    """[N]: whether each input holds the events of `x`, each within `reach` frames of its own."""
    least, most = cumulative_range(x, reach)
    totals = x_adv.cumsum(1)
    return ((x_adv >= 0) & (x_adv == x_adv.round()) & (least <= totals) & (totals <= most)).flatten(1).all(1)


def as_retiming(
    wanted: Tensor, x: Tensor, reach: int, capacity: Tensor | float, offset: Tensor | float = 0.5
) -> Tensor:
    """A retiming of `x` whose cumulative counts follow those of `wanted`, with at most `capacity` in an entry.

    The counts are rounded down after adding `offset`. Noise on [0, 1) that is constant in time puts each
    event into a frame with the probability that `wanted` gives it.
    """
    least, most = cumulative_range(x, reach)
    totals = (wanted.clamp_min(0).cumsum(1) + offset).floor_().clamp_(least, most)
    if isinstance(capacity, Tensor):  # No entry can hold more than all the events of its pixel.
        capacity = capacity.minimum(most[:, -1:])
    if isinstance(capacity, Tensor) or math.isfinite(capacity):
        full = (capacity // 1) * (_frame_numbers(x) + 1)
        # Events must come early enough for the later frames to hold the rest, and no faster than frames fill.
        totals = totals.maximum((least - full).flip(1).cummax(1).values.flip(1) + full)
        totals = (totals - full).cummin(1).values.clamp_max_(0) + full
    return totals - delayed(totals, 1)


def shifted_at_random(x: Tensor, reach: int, uniform: Tensor) -> Tensor:
    """Each entry's events move together to a frame within reach, which `uniform` picks with equal chances."""
    now = _frame_numbers(x).long()
    first, last = (now - reach).clamp_min(0), (now + reach).clamp_max(x.shape[1] - 1)
    return torch.zeros_like(x).scatter_add_(1, first + pick(uniform, last - first + 1), x)


def expected_counts(x: Tensor, reach: int, appeal: Tensor) -> Tensor:
    """The expected counts if each event picks among the frames within reach by a softmax of their `appeal`."""
    reach = min(reach, x.shape[1] - 1)
    moves, log_total = range(-reach, reach + 1), torch.full_like(appeal, -math.inf)
    # One move at a time, so that memory does not grow with the reach.
    for move in moves:
        log_total = log_total.logaddexp(delayed(appeal, move, -math.inf))
    expected = torch.zeros_like(x)
    for move in moves:
        expected += delayed(x, move) * (appeal - delayed(log_total, move, math.inf)).exp_()
    return expected


def delayed(x: Tensor, frames: int, fill: float = 0.0) -> Tensor:
    """`x` that many frames later, or earlier if negative. The frames that come free hold `fill`."""
    moved = x.roll(frames, 1)
    moved[:, slice(frames) if frames >= 0 else slice(frames, None)] = fill
    return moved


def _frame_numbers(x: Tensor) -> Tensor:
    return torch.arange(x.shape[1], device=x.device, dtype=x.dtype).view(-1, *[1] * (x.ndim - 2))
