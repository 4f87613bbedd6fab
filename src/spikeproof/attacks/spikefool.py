"""SpikeFool (Büchel et al., Frontiers in Neuroscience 2022): SparseFool with whole numbers of events."""

import torch
from torch import Tensor

from spikeproof.attacks.best import Best
from spikeproof.attacks.boundary import nearest_boundary
from spikeproof.attacks.deepfool import cross_boundary
from spikeproof.attacks.losses import likeliest_rivals
from spikeproof.attacks.sparse import keep_changes
from spikeproof.attacks.target import Target
from spikeproof.attacks.threat import TINY, Threat, per_sample

OVERSHOOT = 0.02


def spikefool(
    target: Target,
    x: Tensor,
    y: Tensor,
    threat: Threat,
    *,
    rounds: int = 20,
    steps: int = 50,
    least_step: float = 0.1,
    stretch: float = 2.0,
    targets: int = 9,
) -> Tensor:
    """Each round finds a boundary with DeepFool, and crosses it by changing few entries.

    `least_step` is the paper's η and `stretch` its λ. Unlike the paper's, moves round up to whole events and
    each round keeps only the ε strongest changes, so that the result is always within budget. The
    boundary's normal is taken after the stretch and for the rival that leads most there. The authors' code
    takes it before the stretch, for the class that DeepFool reached.
    """
    best, logits, x_adv = Best(target, x, y), target.logits(x), x.clone()
    rivals, rows = likeliest_rivals(logits, y, targets), (~target.fooled(logits, y)).nonzero()[:, 0]
    ceiling = threat.clip(per_sample(x.flatten(1).amax(1).clamp_min(1), x))
    for _ in range(rounds if threat.eps else 0):
        if not len(rows):
            break
        crossed = cross_boundary(target, x_adv, y, threat, rivals, rows, steps, OVERSHOOT, least_step)
        before = x_adv[rows]
        beyond = before.lerp(crossed[rows], stretch)
        in_range = threat.clip(beyond)
        normal = nearest_boundary(target, in_range, y[rows], rivals[rows], rows, "l2")[0].normal
        moved = _sparse_move(before, beyond, normal, threat.limits(x)[0], ceiling[rows])
        x_adv[rows] = after = keep_changes(moved, x[rows], (moved - x[rows]) * normal, threat)
        rows = rows[~best.query(rows, after) & (after != before).flatten(1).any(1)]
    return best.x


def _sparse_move(x: Tensor, goal: Tensor, normal: Tensor, floor: Tensor | float, ceiling: Tensor) -> Tensor:
    """Move the entries of largest |normal| in turn, by whole events, until x is level with `goal`."""
    room = torch.where(normal > 0, ceiling - x, x - floor).flatten(1)
    weight, order = normal.flatten(1).abs().sort(dim=1, descending=True, stable=True)
    room = room.gather(1, order) * (weight > 0)
    gains = weight * room
    # Even from the far side of the plane, one event moves.
    wanted = (normal * (goal - x)).flatten(1).sum(1, keepdim=True).clamp_min(TINY)
    missing = wanted - (gains.cumsum(1) - gains)
    events = (missing / weight.clamp_min(TINY)).ceil().clamp_min(0).minimum(room)
    return x + normal.sign() * torch.zeros_like(events).scatter_(1, order, events).view(x.shape)
