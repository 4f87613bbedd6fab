"""The audit's own search: runs toward several classes race for each sample, and those that lag are dropped.

Each run takes the steps that suit the threat. Their size falls steadily while the spike gradient sharpens, so
that a run first finds a good region and then tips the neurons that lie near their thresholds.
"""

import math
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from spikeproof.attacks.best import Best, highest, leads
from spikeproof.attacks.climb import Iterate, Move
from spikeproof.attacks.losses import likeliest_rivals, margin, rival, targeted_margin
from spikeproof.attacks.moves import move_for
from spikeproof.attacks.target import Target
from spikeproof.attacks.threat import Threat

# The first and last factor on the route's sharpness in a run of `SHORT_RUN` steps. A longer run ends sharper.
BLUNTEST, SHARPEST, SHORT_RUN, GROWTH = 0.4, 2.7, 16, 0.45
# The factors are powers of this, since a GPU captures a graph for each.
NOTCH = 1.5
# After s steps, with the share q of them done, a run may trail its sample's leader by this much of their gain:
# EARLY_SLACK/√s + LATE_SLACK·(1 − q). Without a start, most samples are far from falling, so a run that does
# not lead must also be within that and REACH more of breaking its sample.
EARLY_SLACK, LATE_SLACK, REACH = 0.5, 0.12, 0.5
# Under noise both limits widen by this many times the difference between two draws, the first one over √s.
NOISE_SLACK = 3.0
# The shares of the steps after which a run may turn to any class, and a noisy model's inputs may be kept.
AIMED, SETTLED = 0.5, 0.75


class _Runs(NamedTuple):
    """The runs that are still in the race."""

    rows: Tensor
    lane: Tensor  # Which of its sample's runs it is.
    goal: Tensor
    clean: Tensor  # Its loss at the clean input.
    score: Tensor  # Its best loss so far. Under noise, the mean of its recent ones.
    x_adv: Tensor
    momentum: Tensor
    square: Tensor


def race(
    target: Target,
    x: Tensor,
    y: Tensor,
    threat: Threat,
    start: Tensor | None = None,
    *,
    steps: int = 100,
    rivals: int = 0,
    restarts: int = 0,
) -> Tensor:
    """The first misclassified iterate, or else the one of highest margin loss.

    There is a run toward each of the `rivals` likeliest wrong classes, or without them a single run toward
    any. The first begins at `start`, and aims at the class that leads there. `restarts` more runs share its aim.
    """
    if target.adaptive:
        # Such a gradient keeps one set of statistics for each sample.
        rivals = restarts = 0
    best, runs = Best(target, x, y), _line_up(target, x, y, threat, start, rivals, restarts)
    move, noise = move_for(target, x, threat, steps), x.new_zeros(len(x))
    if target.noisy and rivals:
        noise = (target.logits(x) - target.logits(x)).abs().mean(1)
    for step in range(steps):
        share = step / max(steps - 1, 1)
        target.sharpness = _sharpness(share, steps, target.adaptive)
        fresh, aimed = (runs.lane > 0) | (start is None), rivals > 0 and share < AIMED
        loss, logits, moved = _step(target, runs, y, move, step, fresh, aimed)
        settled = target.noisy and share >= SETTLED
        if settled or not target.noisy:
            best.offer_many(runs.rows, runs.x_adv, logits)
        # The loss at a run's start does not count, since no fresh run could keep up with `start` itself.
        score = runs.score.lerp(loss, min(3 / (step + 2), 1)) if target.noisy else runs.score.fmax(loss)
        score = score if step > 1 else loss
        runs, going = _Runs(*runs[:4], score, *moved), ~best.fooled[runs.rows]
        if target.noisy and (step + 1) >= SETTLED * (steps - 1):
            going &= leads(runs.rows, score, len(x))
        elif step and rivals + restarts > 1:
            going &= _keeps_up(runs, step, share, noise, near=start is not None or target.lifted)
        if not going.all():
            runs = _Runs(*(part[going] for part in runs))
        if not len(runs.rows):
            break
    return best.x


def _line_up(
    target: Target, x: Tensor, y: Tensor, threat: Threat, start: Tensor | None, rivals: int, restarts: int
) -> _Runs:
    goals, clean = y[:, None], x.new_zeros(len(x), 1, dtype=torch.float32)
    if rivals:
        logits = appeal = target.logits(x)
        if start is not None:
            appeal = logits.scatter(1, rival(target.logits(start), y, 1)[:, None], math.inf)
        goals = likeliest_rivals(appeal, y, rivals)
        goals = torch.cat([goals, goals[:, :1].expand(-1, restarts)], 1)
        clean = logits.gather(1, goals) - logits.gather(1, y[:, None])
    lanes = goals.shape[1]
    starts = [threat.start(x, target.uniform(x.shape[1:])) for _ in range(lanes - (start is not None))]
    x_adv = torch.stack(starts if start is None else [start, *starts], 1).flatten(0, 1)
    places = torch.arange(len(x_adv), device=x.device)
    goals, clean, still = goals.flatten(), clean.flatten(), torch.zeros_like(x_adv)
    return _Runs(places // lanes, places % lanes, goals, clean, clean, x_adv, still, still)


def _step(
    target: Target, runs: _Runs, y: Tensor, move: Move, step: int, fresh: Tensor, aimed: bool
) -> tuple[Tensor, Tensor, Iterate]:
    """Each run's loss and logits where it is, and where it goes next. The runs may fill several batches."""
    parts = []
    for *columns, began in zip(*(part.split(target.batch_size) for part in (*runs, fresh)), strict=True):
        batch = _Runs(*columns)
        objective = partial(targeted_margin, goal=batch.goal) if aimed else margin
        slope = target.gradient(batch.x_adv, partial(objective, y=y[batch.rows]), batch.rows)
        here = Iterate(batch.x_adv, batch.momentum, batch.square)
        parts.append((slope.loss, slope.logits, *move(here, slope.gradient, batch.rows, step, began)))
    loss, logits, *moved = parts[0] if len(parts) == 1 else map(torch.cat, zip(*parts, strict=True))
    return loss, logits, Iterate(*moved)


def _sharpness(share: float, steps: int, adaptive: bool) -> float:
    """An adaptive gradient sharpens by itself as its statistics settle, and in a long run too much."""
    growth = (steps / SHORT_RUN) ** GROWTH
    factor = growth**-0.5 if adaptive else BLUNTEST * (growth * SHARPEST / BLUNTEST) ** share
    return NOTCH ** round(math.log(factor, NOTCH))


def _keeps_up(runs: _Runs, step: int, share: float, noise: Tensor, near: bool) -> Tensor:
    """[n]: whether each run may still be the one that breaks its sample."""
    samples = len(noise)
    leading, gain = (highest(runs.rows, values, samples) for values in (runs.score, runs.score - runs.clean))
    scatter = NOISE_SLACK * noise[runs.rows]
    slack = (EARLY_SLACK * gain + scatter) / math.sqrt(step) + LATE_SLACK * (1 - share) * gain
    needed = leading if near else leading.maximum(-REACH * gain - scatter)
    return leads(runs.rows, runs.score, samples) | (runs.score + slack >= needed)
