"""A search under l0 that always spends exactly ε, and swaps its weakest changes for better ones."""

from torch import Tensor

from spikeproof.attacks.best import Best
from spikeproof.attacks.climb import Iterate, Move, climb, settling
from spikeproof.attacks.losses import LossName
from spikeproof.attacks.sparse import count_range
from spikeproof.attacks.target import Target
from spikeproof.attacks.threat import TINY, Threat, per_sample

# A run that goes back to its best input: the head start of that input's changes, as a share of a typical gain
# among the best, and the least weight of a new gradient in the mean, without which nothing would overtake them.
HEAD_START, LEAST_WEIGHT = 0.1, 0.05
# After its first step it raises each gain by up to this share at random, or it would go round in circles.
JITTER = 0.12


def swap(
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
    """Each step makes the ε changes that gain most by a running mean of the gradients so far.

    A change that helps no further once it is made loses its place. The mean grows ever slower to forget, so
    that late steps swap few changes, and those of the best input so far have a head start. With `toward=k`, the
    loss is the margin to the k-th likeliest wrong class.
    """
    best = Best(target, x, y)
    move = swapping(target, x, threat, steps, relative_step, best)
    return climb(target, x, y, threat, start, move, steps, loss, toward, best)


def swapping(
    target: Target, x: Tensor, threat: Threat, steps: int, relative_step: float, best: Best | None = None
) -> Move:
    least, most = count_range(x, threat)
    down, up, budget = (least - x).flatten(1), (most - x).flatten(1), min(int(threat.eps), x[0].numel())

    def move(here: Iterate, gradient: Tensor, rows: Tensor, step: int, _: Tensor) -> Iterate:
        clean, low, high = (each.index_select(0, rows) for each in (x, down, up))

        def best_changes(slope: Tensor) -> tuple[Tensor, Tensor]:
            gains = (slope.flatten(1) * high).clamp_min_(slope.flatten(1) * low)
            return gains.topk(budget, dim=1, sorted=False)

        unit = best_changes(gradient)[0].mean(1).clamp_min(TINY)
        mean = here.momentum if step else _favouring(here.x_adv - clean)
        weight = max(relative_step * settling(step, steps), LEAST_WEIGHT if best else 0)
        mean = mean.lerp(gradient / per_sample(unit, clean), min(weight, 1))
        slope = mean.add(_favouring(best.x[rows] - clean), alpha=HEAD_START) if best else mean
        if best and step:
            slope.addcmul_(slope, target.uniform(x.shape[1:], rows).to(x.dtype), value=JITTER)
        places = best_changes(slope)[1]
        slope, low, high = (each.flatten(1).gather(1, places) for each in (slope, low, high))
        changes = low * (slope < 0) + high * (slope > 0)
        return Iterate(clean.flatten(1).scatter_add_(1, places, changes).view_as(clean), mean, here.square)

    return move


def _favouring(change: Tensor) -> Tensor:
    """A gradient by which these changes count as typical ones among the best."""
    return change / change.square().clamp_min(1)
