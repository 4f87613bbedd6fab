"""Trying every input that a threat allows, where those are few. Under l0 and shift they are finitely many."""

import math
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from itertools import combinations

import torch
from torch import Tensor

from spikeproof.attacks.shifts import cumulative_range
from spikeproof.attacks.sparse import count_range
from spikeproof.attacks.target import Target
from spikeproof.attacks.threat import Threat


def exhaust(target: Target, x: Tensor, y: Tensor, threat: Threat) -> Tensor:
    """The first misclassified input, or else the clean one, whose sample is then marked in `trace.exhausted`."""
    x_adv, listing = x.clone(), _changes if threat.norm == "l0" else _retimings
    for row in range(len(x)):
        for inputs in listing(x[row : row + 1], threat, target.batch_size):
            if (wrong := target.answers(inputs) != y[row]).any():
                x_adv[row] = inputs[wrong][0]
                target.keep_fooling(torch.tensor([row], device=x.device), x_adv[row : row + 1])
                break
        else:
            target.trace.exhausted[row] = True
    return x_adv


def few_enough(x: Tensor, threat: Threat, limit: float) -> Tensor:
    """[N]: whether `exhaust` has at most `limit` inputs to try for each sample."""
    count = {"l0": _count_changes, "shift": _count_retimings}.get(threat.norm)
    return torch.tensor(
        [bool(count and count(each, threat, limit) <= limit) for each in x[:, None]], dtype=torch.bool
    )


def is_complete(threat: Threat) -> bool:
    """Whether it tries all that is allowed. Under l0, a range without an end allows any count."""
    return threat.norm == "shift" or math.isfinite(threat.high - threat.low)


def _count_changes(x: Tensor, threat: Threat, limit: float) -> float:
    """Two values for one entry count as two changes here, so this errs high."""
    least, most = count_range(x, threat)
    singles, total = int((most - least).cpu().double().sum()), 1
    for size in range(1, min(int(threat.eps), singles) + 1):
        if (total := total + math.comb(singles, size)) > limit:
            return math.inf
    return total


def _changes(x: Tensor, threat: Threat, batch_size: int) -> Iterator[Tensor]:
    yield x
    if not int(threat.eps):
        return
    clean, (least, most) = x.flatten().cpu(), (end.flatten().cpu() for end in count_range(x, threat))
    others = (most - least).long()
    entries = torch.arange(len(clean)).repeat_interleave(others)
    values = least[entries] + torch.arange(len(entries)) - (others.cumsum(0) - others)[entries]
    values += values >= clean[entries]
    for size in range(1, min(int(threat.eps), len(entries)) + 1):
        for chosen in _subsets(len(entries), size).split(batch_size):
            if len(chosen := chosen[(entries[chosen].diff() > 0).all(1)]):
                changed = clean.repeat(len(chosen), 1).scatter_(1, entries[chosen], values[chosen])
                yield changed.view(-1, *x.shape[1:]).to(x.device)


@lru_cache(maxsize=4)
def _subsets(count: int, size: int) -> Tensor:
    """In mixed order, so that a misclassified one comes early if there are several."""
    subsets = torch.tensor(list(combinations(range(count), size)))
    return subsets[torch.randperm(len(subsets), generator=torch.Generator())]


def _courses(x: Tensor, threat: Threat) -> Iterator[tuple[int, list[range], float]]:
    """For each pixel with events: its number, the cumulative counts that each frame allows, and its capacity."""
    least, most = (end[0].reshape(x.shape[1], -1).T.long().cpu() for end in cumulative_range(x, threat.reach))
    capacity = torch.as_tensor(threat.limits(x)[1]).expand_as(x)[0, 0].flatten().cpu()
    for pixel in most[:, -1].nonzero()[:, 0].tolist():
        ends = zip(least[pixel].tolist(), most[pixel].tolist(), strict=True)
        yield pixel, [range(low, high + 1) for low, high in ends], float(capacity[pixel])


def _ways_on(frames: list[range], capacity: float) -> list[Counter[int]]:
    """For each frame and each cumulative count in it, the number of ways to go on to the last frame."""
    ways = [Counter(frames[-1])]
    for allowed in [*frames[-2::-1], range(1)]:
        later = ways[-1].items()
        ways.append(
            Counter({now: sum(n for then, n in later if 0 <= then - now <= capacity) for now in allowed})
        )
    return ways[::-1]


def _count_retimings(x: Tensor, threat: Threat, limit: float) -> float:
    total = 1
    for _, frames, capacity in _courses(x, threat):
        # A pixel with so many events has too many retimings in practice, and they would be slow to count.
        if (
            max(map(len, frames)) ** 2 > max(limit, 100)
            or (total := total * _ways_on(frames, capacity)[0][0]) > limit
        ):
            return math.inf
    return total


def _retimings(x: Tensor, threat: Threat, batch_size: int) -> Iterator[Tensor]:
    choices: dict[int, Tensor] = {}
    for pixel, frames, capacity in _courses(x, threat):
        courses = [[0]]
        for ways in _ways_on(frames, capacity)[1:]:
            courses = [[*old, now] for old in courses for now in +ways if 0 <= now - old[-1] <= capacity]
        choices[pixel] = torch.tensor(courses).diff().to(x.dtype)
    total = math.prod(map(len, choices.values()))
    for numbers in torch.randperm(total, generator=torch.Generator()).split(batch_size):
        inputs = torch.zeros(len(numbers), x.shape[1], x[0, 0].numel(), dtype=x.dtype)
        for pixel, trains in choices.items():
            inputs[:, :, pixel], numbers = trains[numbers % len(trains)], numbers // len(trains)
        yield inputs.view(-1, *x.shape[1:]).to(x.device)
