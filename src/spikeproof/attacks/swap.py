"""A search under l0 that always spends exactly ε, and swaps its weakest changes for better ones."""

import torch
from torch import Tensor

from spikeproof.attacks.climb import Iterate, Move, climb, settling
from spikeproof.attacks.losses import LossName
from spikeproof.attacks.sparse import count_range, keep_changes
from spikeproof.attacks.target import Target
from spikeproof.attacks.threat import TINY, Threat, per_sample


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
    that late steps swap few changes. With `toward=k`, the loss is the margin to the k-th likeliest wrong class.
    """
    return climb(target, x, y, threat, start, swapping(x, threat, steps, relative_step), steps, loss, toward)


def swapping(x: Tensor, threat: Threat, steps: int, relative_step: float) -> Move:
    least, most = count_range(x, threat)
    budget = max(1, min(int(threat.eps), x[0].numel()))

    def move(here: Iterate, gradient: Tensor, rows: Tensor, step: int, _: Tensor) -> Iterate:
        clean, low, high = x[rows], least[rows], most[rows]
        gains = gradient * (torch.where(gradient > 0, high, low) - clean)
        unit = gains.flatten(1).topk(budget, dim=1, sorted=False).values.mean(1).clamp_min(TINY)
        # At first the start's own changes count as typical ones among the best.
        change = here.x_adv - clean
        mean = here.momentum if step else change / change.square().clamp_min(1)
        mean = mean.lerp(gradient / per_sample(unit, clean), min(relative_step * settling(step, steps), 1))
        wanted = torch.where(mean > 0, high, torch.where(mean < 0, low, clean))
        return Iterate(keep_changes(wanted, clean, mean * (wanted - clean), threat), mean, here.square)

    return move
