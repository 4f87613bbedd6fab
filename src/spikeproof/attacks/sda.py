"""SDA, the sparse dynamic attack (Lun et al., CVPR 2025): flip few entries of event frames.

A flip takes an entry to zero or to the sample's largest count. On binary frames that is the paper's flip.
"""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial
from itertools import count

import torch
from torch import Tensor

from spikeproof.attacks.losses import margin
from spikeproof.attacks.target import Target
from spikeproof.attacks.threat import Threat

# The search gives up at this many times ε flips, since undoing the weak ones rarely saves more.
SURPLUS = 4


def sda(
    target: Target, x: Tensor, y: Tensor, threat: Threat, *, candidates: int = 10, queries: int = 10_000
) -> Tensor:
    """The fewest flips found that fool the model, or else the ε strongest.

    Round n tries alone each of the `candidates`·n flips that the gradient favours, and keeps those that do
    not lower the margin. Bisection then undoes the weakest. The paper (`ryime/PDSG-SDA`) has no budget. Ours
    gives up after `queries` tries or 4ε flips.
    """
    x_adv, budget = x.clone(), int(threat.eps)
    for row in torch.arange(len(x) if budget else 0, device=x.device)[:, None]:
        flips, counts = _gather_flips(
            target, x[row], y[row], threat, row, SURPLUS * budget, candidates, queries
        )
        fools = partial(_fools, target, x[row], y[row], row, flips, counts)
        x_adv[row] = _flipped(x[row], flips[None, : _fewest(fools, min(len(flips), budget))], counts)
    return x_adv


def _gather_flips(
    target: Target,
    x: Tensor,
    y: Tensor,
    threat: Threat,
    row: Tensor,
    limit: int,
    candidates: int,
    queries: int,
) -> tuple[Tensor, Tensor]:
    """The entries whose flip did not help the true class, strongest first, and every entry's flipped count.

    x: [1, ...].
    """
    flips, gains, clean = row[:0], x.new_zeros(0), x.flatten()
    counts = clean
    for number in count(1):
        x_adv = _flipped(x, flips[None], counts)
        slope = target.gradient(x_adv, partial(margin, y=y), row)
        size = min(candidates * number, queries, len(clean) - len(flips))
        if size <= 0 or len(flips) >= limit or target.fooled(slope.logits, y):
            break
        gradient = slope.gradient.flatten()
        extremes = threat.clip(_extremes(clean, gradient).view(x.shape)).flatten()
        counts = extremes.index_copy(0, flips, counts[flips])
        tried = _promising(gradient * (counts - clean), flips, target.uniform(clean.shape, row)[0], size)
        trials = [
            target.logits(_flipped(x_adv, part[:, None], counts)) for part in tried.split(target.batch_size)
        ]
        gain = margin(torch.cat(trials), y.expand(size)) - slope.loss
        if size == len(clean) - len(flips) and not (gain >= 0).any():
            break
        flips, gains = torch.cat([flips, tried[gain >= 0]]), torch.cat([gains, gain[gain >= 0]])
        queries -= size
    return flips[gains.argsort(descending=True, stable=True)], counts


def _extremes(counts: Tensor, gradient: Tensor) -> Tensor:
    """For each entry, the end of the range that its gradient favours; the other end if it is there already."""
    largest = counts.max().clamp_min(1)
    return largest * ((counts == 0) | ((gradient > 0) & (counts < largest)))


def _promising(gain: Tensor, done: Tensor, uniform: Tensor, size: int) -> Tensor:
    """The entries of highest first-order gain; where those run out, random ones."""
    return torch.where(gain > 0, gain, -uniform).index_fill_(0, done, -torch.inf).topk(size).indices


def _fewest(suffices: Callable[[int], bool], most: int) -> int:
    """Bisect for a small number that suffices. If `most` does not, `most`."""
    if not suffices(most):
        return most
    return most - bisect_left(range(most)[::-1], True, key=lambda number: not suffices(number))


def _fools(
    target: Target, x: Tensor, y: Tensor, row: Tensor, flips: Tensor, counts: Tensor, first: int
) -> bool:
    return bool(target.fooled(target.logits(_flipped(x, flips[None, :first], counts), row), y))


def _flipped(x: Tensor, entries: Tensor, counts: Tensor) -> Tensor:
    """[n, ...]: copies of x [1, ...], each with its row of `entries` [n, k] set to their `counts`."""
    return x.flatten(1).repeat(len(entries), 1).scatter_(1, entries, counts[entries]).view(-1, *x.shape[1:])
