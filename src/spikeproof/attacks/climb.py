"""A run that follows a gradient in steps of some kind, and the pace at which such a run settles."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from spikeproof.attacks.best import Best
from spikeproof.attacks.losses import LOSSES, LossName, rival, targeted_margin
from spikeproof.attacks.target import Target
from spikeproof.attacks.threat import Threat

# The last step's share of the first is LAST_STEP over the number of steps, and at least SMALLEST_STEP.
LAST_STEP, SMALLEST_STEP = 1.8, 0.012


class Iterate(NamedTuple):
    """An input, with the running sums of its gradients and of their squares. Each kind of step sums in its way."""

    x_adv: Tensor
    momentum: Tensor
    square: Tensor


# (here, gradient, rows, step, fresh) -> the next iterate. `fresh` [n] marks the runs that began at random.
Move = Callable[[Iterate, Tensor, Tensor, int, Tensor], Iterate]


def settling(step: int, steps: int) -> float:
    """The size of a step as a share of the first."""
    return float(min(max(LAST_STEP / steps, SMALLEST_STEP), 1) ** (step / max(steps - 1, 1)))


def climb(
    target: Target,
    x: Tensor,
    y: Tensor,
    threat: Threat,
    start: Tensor | None,
    move: Move,
    steps: int,
    loss: LossName,
    toward: int,
    best: Best | None = None,
) -> Tensor:
    """The first misclassified iterate, or else the one of highest margin loss. `best` is kept up to date."""
    best, goal = best or Best(target, x, y), rival(target.logits(x), y, toward) if toward else None
    x_adv = threat.start(x, target.uniform(x.shape[1:])) if start is None else start
    rows, here = best.standing(), Iterate(x_adv, torch.zeros_like(x), torch.zeros_like(x))
    for step in range(steps):
        objective = LOSSES[loss] if goal is None else partial(targeted_margin, goal=goal[rows])
        slope = target.gradient(here.x_adv, partial(objective, y=y[rows]), rows)
        going = ~best.offer(rows, here.x_adv, slope.logits)
        if not going.any():
            return best.x
        here = move(here, slope.gradient, rows, step, torch.full_like(going, start is None))
        if not going.all():
            rows, here = rows[going], Iterate(*(part[going] for part in here))
    best.query(rows, here.x_adv)
    return best.x
