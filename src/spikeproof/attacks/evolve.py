"""An evolutionary search that needs no gradient: the best inputs so far are crossed and mutated."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from spikeproof.attacks.best import Best
from spikeproof.attacks.losses import margin
from spikeproof.attacks.shifts import shifted_at_random
from spikeproof.attacks.sparse import count_range, keep_changes
from spikeproof.attacks.target import Target
from spikeproof.attacks.threat import FLOAT_SLACK, Threat, per_sample
from spikeproof.attacks.windows import pick

CROSSED, GUESSED = (
    0.5,
    0.4,
)  # The shares of the children that have two parents, and that the whole population has.
MOST_MUTATIONS = 4
# A guess lies this many times as far out as the population's mean, since the best inputs lie at the boundary.
OVERSHOOT = 1.5


def evolve(
    target: Target,
    x: Tensor,
    y: Tensor,
    threat: Threat,
    start: Tensor | None = None,
    *,
    queries: int = 5000,
    population: int = 32,
) -> Tensor:
    """Under l0 a mutation swaps changes at exactly ε, and under shift it moves single events.

    Of inputs with the same loss only the newest breeds, so that the population neither shrinks to one plateau
    nor stands still on it.
    """
    best, size = Best(target, x, y), min(population, queries)
    # A few samples at a time, so that memory holds about one batch of inputs.
    for samples in best.standing().split(max(1, target.batch_size // size)):
        noise = target.uniform((size, *x.shape[1:]), samples).flatten(0, 1).to(x.dtype)
        members = _random(x[samples].repeat_interleave(size, 0), noise, threat).unflatten(0, (-1, size))
        members[:, 0] = members[:, 0] if start is None else start[samples]
        scores = _fitness(target, best, members, samples, y)
        for _ in range(queries // size - 1):
            going = ~best.fooled[samples]
            samples, members, scores = samples[going], members[going], scores[going]
            if not len(samples):
                break
            children = _children(target, members, x[samples], samples, threat)
            members = torch.cat([children, members], 1)
            scores = torch.cat([_fitness(target, best, children, samples, y), scores], 1)
            kept = fittest(scores, size)
            members, scores = chosen(members, kept), chosen(scores, kept)
    return best.x


def chosen(values: Tensor, places: Tensor) -> Tensor:
    """[n, k, ...]: for each sample, its `values` [n, m, ...] at its `places` [n, k]."""
    return values[torch.arange(len(values), device=values.device)[:, None], places]


def fittest(scores: Tensor, count: int) -> Tensor:
    """[n, count]: the places of the highest `scores` [n, m]. One that repeats an earlier one comes after all others."""
    ranked, order = scores.nan_to_num(-math.inf).sort(dim=1, descending=True, stable=True)
    repeats = torch.cat([torch.zeros_like(ranked[:, :1], dtype=torch.bool), ranked.diff() == 0], 1)
    return order.gather(1, repeats.int().argsort(dim=1, stable=True))[:, :count]


def normal(uniform: Tensor) -> Tensor:
    return math.sqrt(2) * (2 * uniform - 1).clamp(FLOAT_SLACK - 1, 1 - FLOAT_SLACK).erfinv()


def _fitness(target: Target, best: Best, members: Tensor, samples: Tensor, y: Tensor) -> Tensor:
    """[n, size]: the margin loss of each of `members` [n, size, ...], which are offered to `best`."""
    rows, inputs = samples.repeat_interleave(members.shape[1]), members.flatten(0, 1)
    if target.held:  # Each sample then has one place in the batch.
        logits = torch.stack([target.logits(each, samples) for each in members.unbind(1)], 1).flatten(0, 1)
    else:
        logits = target.logits(inputs)
    best.offer_many(rows, inputs, logits)
    return margin(logits, y[rows]).view(members.shape[:2])


def _children(target: Target, members: Tensor, x: Tensor, samples: Tensor, threat: Threat) -> Tensor:
    size = members.shape[1]
    dice, noise = (
        target.uniform(shape, samples).to(x.dtype) for shape in ((size, 6), (size, 3, *x.shape[1:]))
    )
    mother, father = (chosen(members, pick(dice[..., parent], size)).flatten(0, 1) for parent in (0, 1))
    dice, noise = dice.flatten(0, 1), noise.flatten(0, 1)
    father = torch.where(per_sample(dice[:, 2] < CROSSED, father), father, mother)
    clean, mean = (each.repeat_interleave(size, 0) for each in (x, members.mean(1)))
    vary = _VARIATIONS.get(threat.norm, _vary_values)
    return vary(clean, (mother, father, mean), dice[:, 3:], noise, threat).view_as(members)


def _random(x: Tensor, uniform: Tensor, threat: Threat) -> Tensor:
    """Under linf, half of the entries lie at an end of their reach."""
    return threat.start(x, (2 * uniform - 0.5).clamp(0, 1) if threat.norm == "linf" else uniform)


def _mutated(priority: Tensor, die: Tensor) -> Tensor:
    """The few entries of highest priority. It is one for half of the children."""
    flat = priority.flatten(1)
    top = flat.topk(min(MOST_MUTATIONS, flat.shape[1]), dim=1).values
    return priority >= per_sample(top.gather(1, pick(die[:, None] ** 2, top.shape[1]))[:, 0], priority)


def _vary_values(x: Tensor, kin: tuple[Tensor, ...], dice: Tensor, noise: Tensor, threat: Threat) -> Tensor:
    mother, father, mean = kin
    child = torch.where(noise[:, 0] < 0.5, mother, father)
    child = torch.where(_mutated(noise[:, 1], dice[:, 0]), _random(x, noise[:, 2], threat), child)
    reach = threat.eps * threat.shares(x) / (math.sqrt(x[0].numel()) if threat.norm == "l2" else 1)
    scatter = reach * per_sample(5 ** -dice[:, 1], x) * normal(noise[:, 2])
    child = torch.where(per_sample(dice[:, 2] < GUESSED, x), x.lerp(mean, OVERSHOOT) + scatter, child)
    return threat.project(x + threat.eps * threat.steepest(child - x) if threat.norm == "l2" else child, x)


def _vary_changes(x: Tensor, kin: tuple[Tensor, ...], dice: Tensor, noise: Tensor, threat: Threat) -> Tensor:
    (mother, father, _), (least, most) = kin, count_range(x, threat)
    # Most new values are an end of the range, since those change most.
    value = least + ((3 * noise[:, 2] - 1).clamp(0, 1) * (most - least)).round()
    value = torch.where(value != x, value, torch.where(x > least, least, most))
    new = _mutated(noise[:, 1], dice[:, 0])
    wanted = torch.where(new, value, torch.where(mother != x, mother, father))
    return keep_changes(wanted, x, noise[:, 0] + new + 0.5 * (mother == father), threat)


def _vary_times(x: Tensor, kin: tuple[Tensor, ...], dice: Tensor, noise: Tensor, threat: Threat) -> Tensor:
    mother, father, _ = kin
    child = torch.where(noise[:, 0, :1] < 0.5, mother, father)
    moving = child.clamp_max(1) * _mutated(noise[:, 1] * (child > 0), dice[:, 0])
    return threat.project(child - moving + shifted_at_random(moving, 2 * threat.reach, noise[:, 2]), x)


_VARIATIONS: dict[str, Callable[..., Tensor]] = {"l0": _vary_changes, "shift": _vary_times}
