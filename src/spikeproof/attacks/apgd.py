"""APGD (Croce and Hein, ICML 2020, Algorithm 1): PGD with momentum, whose step halves when it stalls."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from spikeproof.attacks.best import Best
from spikeproof.attacks.dlr import dlr, targeted_dlr
from spikeproof.attacks.losses import cross_entropy, likeliest_rivals
from spikeproof.attacks.sa_pgd import checkpoints
from spikeproof.attacks.target import Loss, LossGradient, Target
from spikeproof.attacks.threat import Threat, per_sample

NEW_STEP_SHARE = 0.75  # α
RISING_SHARE = 0.75  # ρ


class _Climb(NamedTuple):
    """The samples under attack. Each is at its own step, since it took the place of one that finished."""

    rows: Tensor
    step: Tensor
    size: Tensor
    x_adv: Tensor
    previous: Tensor
    loss: Tensor
    peak: Tensor
    peak_loss: Tensor
    peak_gradient: Tensor
    rises: Tensor  # Steps since the last checkpoint that raised the loss.
    checked_loss: Tensor  # The peak loss at the last checkpoint, or -inf if the step halved there.


def apgd_ce(
    target: Target, x: Tensor, y: Tensor, threat: Threat, *, steps: int = 100, restarts: int = 1
) -> Tensor:
    """APGD on the cross-entropy, with a first step of 2ε and momentum 0.25.

    At checkpoints (22, 41, 57, 70, 80, 87, 93 and 99% of the run) a sample that stalls halves its step and
    returns to its best point. The first step counts as a rise if it raised the loss, whereas AutoAttack
    compares it with zero. Otherwise the iterates equal pyautoattack's.
    """
    return _run(target, x, y, threat, lambda rows, _: partial(cross_entropy, y=y[rows]), steps, restarts)


def apgd_dlr(
    target: Target, x: Tensor, y: Tensor, threat: Threat, *, steps: int = 100, restarts: int = 1
) -> Tensor:
    """APGD on the DLR loss.

    The margin stands in with 2 classes (2 or 3 if targeted), and wherever the denominator's logits tie, as
    spike counts do. Past the boundary the denominator carries no gradient, since the ratio is constant when
    the true class ranks third.
    """
    return _run(target, x, y, threat, lambda rows, _: partial(dlr, y=y[rows]), steps, restarts)


def apgd_targeted(
    target: Target, x: Tensor, y: Tensor, threat: Threat, *, steps: int = 100, targets: int = 9
) -> Tensor:
    """One run toward each of the likeliest wrong classes, until one succeeds."""
    goals = likeliest_rivals(target.logits(x), y, targets)

    def loss_for(rows: Tensor, run: Tensor) -> Loss:
        return partial(targeted_dlr, y=y[rows], goal=goals[rows, run])

    return _run(target, x, y, threat, loss_for, steps, goals.shape[1])


def _run(
    target: Target,
    x: Tensor,
    y: Tensor,
    threat: Threat,
    loss_for: Callable[[Tensor, Tensor], Loss],
    steps: int,
    runs: int,
) -> Tensor:
    """`x` may hold more than a batch: waiting samples take the places of those that finish."""
    best, run, windows = Best(target, x, y), torch.zeros_like(y), _windows(steps).to(x.device)
    waiting = best.standing()
    climb = _start(target, x, threat, waiting[:0])
    while len(waiting) or len(climb.rows):
        if len(waiting) and (free := target.batch_size - len(climb.rows)):
            entering, waiting = _start(target, x, threat, waiting[:free]), waiting[free:]
            climb = _Climb(*map(torch.cat, zip(climb, entering, strict=True)))
        rows = climb.rows
        slope = target.gradient(climb.x_adv, loss_for(rows, run[rows]), rows)
        fooled, ended = best.offer(rows, climb.x_adv, slope.logits), climb.step == steps
        climb, gradient = _check(_record(climb, slope), slope.gradient, windows[climb.step])
        climb = _advance(climb, gradient, x[rows], threat)
        if (leaving := fooled | ended).any():
            run[rows] += leaving
            # At the head of the queue, a sample keeps its adaptive surrogate whatever the batch size.
            waiting = torch.cat([rows[ended & ~fooled & (run[rows] < runs)], waiting])
            climb = _Climb(*(part[~leaving] for part in climb))
    return best.x


def _windows(steps: int) -> Tensor:
    """[steps + 1]: at a checkpoint, the number of steps since the one before; elsewhere 0."""
    windows = torch.zeros(steps + 2, dtype=torch.long)
    for before, step in pairwise([0, *checkpoints(steps)]):
        windows[step] = step - before
    return windows[:-1]


def _start(target: Target, x: Tensor, threat: Threat, rows: Tensor) -> _Climb:
    start = threat.start(x[rows], target.uniform(x.shape[1:], rows)) if len(rows) else x[rows]
    zero, lowest = torch.zeros_like(rows), x.new_full(rows.shape, -torch.inf)
    return _Climb(
        rows=rows,
        step=zero,
        size=x.new_full(rows.shape, 2 * threat.eps),
        x_adv=start,
        previous=start,
        loss=-lowest,
        peak=start,
        peak_loss=lowest,
        peak_gradient=torch.zeros_like(start),
        rises=zero,
        checked_loss=lowest,
    )


def _record(climb: _Climb, slope: LossGradient) -> _Climb:
    higher = per_sample(slope.loss > climb.peak_loss, climb.x_adv)
    return climb._replace(
        loss=slope.loss,
        rises=climb.rises + (slope.loss > climb.loss),
        peak=torch.where(higher, climb.x_adv, climb.peak),
        peak_loss=climb.peak_loss.fmax(slope.loss),
        peak_gradient=torch.where(higher, slope.gradient, climb.peak_gradient),
    )


def _check(climb: _Climb, gradient: Tensor, window: Tensor) -> tuple[_Climb, Tensor]:
    """Conditions 1 and 2: a sample that stalls halves its step and returns to its peak."""
    if not (due := window > 0).any():
        return climb, gradient
    stalled = due & ((climb.rises <= RISING_SHARE * window) | (climb.peak_loss <= climb.checked_loss))
    back = per_sample(stalled, gradient)
    return climb._replace(
        size=torch.where(stalled, climb.size / 2, climb.size),
        x_adv=torch.where(back, climb.peak, climb.x_adv),
        rises=climb.rises * ~due,
        checked_loss=torch.where(due, climb.peak_loss.masked_fill(stalled, -torch.inf), climb.checked_loss),
    ), torch.where(back, climb.peak_gradient, gradient)


def _advance(climb: _Climb, gradient: Tensor, x: Tensor, threat: Threat) -> _Climb:
    """z = P(x_k + η·∇f);  x_k+1 = P(x_k + α(z − x_k) + (1 − α)(x_k − x_k−1)), with α = 1 at first."""
    here = climb.x_adv
    plain = threat.project(here.addcmul(threat.steepest(gradient), per_sample(climb.size, x)), x)
    share = per_sample(torch.where(climb.step > 0, NEW_STEP_SHARE, 1.0), x).to(x.dtype)
    x_adv = threat.project(here + (here - climb.previous).lerp_(plain - here, share), x)
    return climb._replace(step=climb.step + 1, x_adv=x_adv, previous=here)
