"""A population of short gradient runs for each sample, for networks so small that a single spike matters.

Such a network falls only where the right set of neurons fires, and a gradient keeps pulling at one set. So each
run weighs the hidden neurons at random, and the best ends of one round are the starts of the next.
"""

import math
from functools import partial

import torch
from torch import Tensor

from spikeproof.attacks.best import Best
from spikeproof.attacks.climb import Iterate, Move
from spikeproof.attacks.evolve import chosen, fittest
from spikeproof.attacks.interior_target import EMPHASES, InteriorTarget
from spikeproof.attacks.losses import likeliest_rivals, targeted_margin
from spikeproof.attacks.moves import move_for
from spikeproof.attacks.race import NOTCH
from spikeproof.attacks.threat import Threat, per_sample

STEPS, RELATIVE_STEP = 12, 0.5
# Runs compete only within their family, so that one early lead cannot crowd out all other ways.
FAMILY, PARENTS = 8, 2
# The ranks of the wrong classes that the families aim at, in turn.
AIMS = (0, 1, 0, 2, 0, 1, 3, 4)
# An emphasis is one over uniform noise to this power, from a family's first run to its last. It fades during a run.
CALMEST, WILDEST = 0.5, 3.0
BLUNTEST, SHARPEST = 0.8, 4.0


def breed(
    target: InteriorTarget,
    x: Tensor,
    y: Tensor,
    threat: Threat,
    start: Tensor | None = None,
    *,
    rounds: int = 8,
    families: int = 4,
) -> Tensor:
    """The first misclassified iterate, or else the one of highest margin loss. One run begins at `start`."""
    best, move = Best(target, x, y), move_for(target, x, threat, STEPS, RELATIVE_STEP)
    owners = best.standing().repeat_interleave(families)  # The sample of each family.
    noise = target.uniform((FAMILY, *x.shape[1:]), owners).flatten(0, 1)
    ends = threat.start(x[owners].repeat_interleave(FAMILY, 0), noise).unflatten(0, (-1, FAMILY))
    if start is not None:
        ends[::families, 0] = start
    rivals = likeliest_rivals(target.logits(x if start is None else start), y, max(AIMS) + 1)
    goals = rivals[:, [AIMS[family % len(AIMS)] % rivals.shape[1] for family in range(families)]].flatten()
    spreads = torch.linspace(CALMEST, WILDEST, FAMILY, device=x.device)[:, None]
    for number in range(rounds):
        emphases = (1 - target.uniform((FAMILY, EMPHASES), owners)) ** -spreads
        runs = (*(each.repeat_interleave(FAMILY) for each in (owners, goals)), ends.flatten(0, 1))
        found = []
        for batch in zip(
            *(each.split(target.batch_size) for each in (*runs, emphases.flatten(0, 1))), strict=True
        ):
            found.append(_run(target, best, move, y, number, *batch))
        going = ~best.fooled[owners]
        if not going.any():
            break
        scores, ends = (
            torch.cat(parts).unflatten(0, (-1, FAMILY))[going] for parts in zip(*found, strict=True)
        )
        owners, goals = owners[going], goals[going]
        ends = chosen(ends, fittest(scores, PARENTS).repeat(1, FAMILY // PARENTS))
    return best.x


def _run(
    target: InteriorTarget,
    best: Best,
    move: Move,
    y: Tensor,
    number: int,
    rows: Tensor,
    goal: Tensor,
    end: Tensor,
    emphasis: Tensor,
) -> tuple[Tensor, Tensor]:
    """One round for a batch of runs that begin at `end`: the best loss of each, and where it had that."""
    here = Iterate(end, torch.zeros_like(end), torch.zeros_like(end))
    score, fresh = torch.full(rows.shape, -math.inf, device=end.device), torch.full_like(rows, not number) > 0
    for step in range(STEPS):
        target.emphasis = emphasis ** (1 - step / STEPS)
        target.sharpness = _sharpness(step, number)
        slope = target.gradient(here.x_adv, partial(targeted_margin, y=y[rows], goal=goal), rows)
        best.offer_many(rows, here.x_adv, slope.logits)
        # A run's start does not count, or the best parent would stand in for all its offspring.
        if step:
            end = torch.where(per_sample(slope.loss >= score, end), here.x_adv, end)
            score = score.fmax(slope.loss)
        here = move(here, slope.gradient, rows, step, fresh)
    return score, end


def _sharpness(step: int, number: int) -> float:
    """Rounds take turns at being blunter and sharper than the route suggests."""
    factor = BLUNTEST * (SHARPEST / BLUNTEST) ** (step / (STEPS - 1))
    return float(NOTCH ** (round(math.log(factor, NOTCH)) + (0, -1, 1)[number % 3]))
