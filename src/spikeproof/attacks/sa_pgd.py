"""SA-PGD (Wang et al., arXiv 2512.22522): Adam-like steps, clipped to a size that halves on a schedule."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from spikeproof.attacks.climb import Iterate
from spikeproof.attacks.losses import LOSSES, LossName, rival, targeted_margin
from spikeproof.attacks.mi_fgsm import unit_mean
from spikeproof.attacks.target import Target
from spikeproof.attacks.threat import Threat, per_sample, unit_peak

MOMENTUM_DECAY, SQUARE_DECAY = 0.5, 0.8


class _Slots(NamedTuple):
    """The samples under attack. Each is at its own step, since it took the place of one that fell."""

    rows: Tensor
    step: Tensor
    x_adv: Tensor
    momentum: Tensor
    square: Tensor


def checkpoints(steps: int) -> list[int]:
    """The steps after which the step size may halve, as in APGD: 22, 41, 57, 70, 80, 87, 93, 99 of 100."""
    window, shrink, shortest = (max(int(share * steps), 1) for share in (0.22, 0.03, 0.06))
    found = [window]
    while found[-1] + (window := max(window - shrink, shortest)) <= steps:
        found.append(found[-1] + window)
    return found


def sa_pgd(
    target: Target,
    x: Tensor,
    y: Tensor,
    threat: Threat,
    start: Tensor | None = None,
    *,
    steps: int = 100,
    relative_step: float = 1.0,
    loss: LossName = "margin",
    toward: int = 0,
) -> Tensor:
    """The first misclassified iterate, or else the one of highest loss. The decays are 0.5 and 0.8.

    With `toward=k`, the loss is the margin to the k-th likeliest wrong class. The paper's loss is `ce`, but
    the margin is a little stronger here. The paper starts at random, and has no form for L2. Its input may
    hold more than a batch: waiting samples replace those that finish.
    """
    goal = rival(target.logits(x), y, toward) if toward else None
    sizes = relative_step * _step_sizes(threat, steps).to(x.device)
    best, best_loss = x.clone(), torch.full(y.shape, -torch.inf, device=x.device)
    everyone = torch.arange(len(x), device=x.device)
    enter = partial(_enter, target, x, threat, start)
    slots, waiting = enter(everyone[: target.batch_size]), everyone[target.batch_size :]
    while len(slots.rows):
        rows = slots.rows
        objective = LOSSES[loss] if goal is None else partial(targeted_margin, goal=goal[rows])
        slope = target.gradient(slots.x_adv, partial(objective, y=y[rows]), rows)
        fooled = target.fooled(slope.logits, y[rows])
        better = fooled | (slope.loss > best_loss[rows])
        best[rows[better]], best_loss[rows[better]] = slots.x_adv[better], slope.loss[better]
        going = ~fooled & (slots.step < steps)
        moved = stride(Iterate(*slots[2:]), slope.gradient, sizes[slots.step], x[rows], threat)
        slots = _Slots(rows, slots.step + 1, *moved)
        if len(free := (~going).nonzero()[:, 0]):
            entering, waiting = enter(waiting[: len(free)]), waiting[len(free) :]
            slots = _refilled(slots, free, entering)
    return best


def first_step(threat: Threat) -> float:
    """An L2 step must be able to cross the ball; an L∞ step of ε does so in two."""
    return threat.eps * (2 if threat.norm == "l2" else 1)


def stride(here: Iterate, gradient: Tensor, size: Tensor, x: Tensor, threat: Threat) -> Iterate:
    """One step, of the length `size` [n], from `here` to an allowed input around the clean one `x`."""
    gradient, square = unit_peak(gradient), here.square
    momentum = unit_mean(gradient).add_(here.momentum, alpha=MOMENTUM_DECAY)
    if threat.norm == "linf":
        square = unit_mean(gradient.square()).add_(square, alpha=SQUARE_DECAY)
        direction = (momentum / square.sqrt().add_(1e-12)).clamp_(-1, 1)
        direction = direction * threat.shares(x) if threat.channels else direction
    else:
        direction = threat.steepest(momentum)
    return Iterate(threat.project(here.x_adv.addcmul(direction, per_sample(size, x)), x), momentum, square)


def _step_sizes(threat: Threat, steps: int) -> Tensor:
    halvings = (torch.arange(steps + 1)[:, None] >= torch.tensor(checkpoints(steps))).sum(1)
    return first_step(threat) * 0.5**halvings


def _enter(target: Target, x: Tensor, threat: Threat, start: Tensor | None, rows: Tensor) -> _Slots:
    first = threat.start(x[rows], target.uniform(x.shape[1:], rows)) if start is None else start[rows]
    return _Slots(rows, torch.zeros_like(rows), first, torch.zeros_like(first), torch.zeros_like(first))


def _refilled(slots: _Slots, free: Tensor, entering: _Slots) -> _Slots:
    """Samples that stay keep their places, so that a spike gradient's statistics need not move."""
    taken, dropped = free[: len(entering.rows)], free[len(entering.rows) :]
    kept = torch.ones_like(slots.rows, dtype=torch.bool).index_fill(0, dropped, False)
    return _Slots(*(old.index_copy(0, taken, new)[kept] for old, new in zip(slots, entering, strict=True)))
