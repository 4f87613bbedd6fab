"""FAB (Croce and Hein, ICML 2020): walk along the decision boundary toward the original input."""

from functools import partial

import torch
from torch import Tensor

from spikeproof.attacks.best import Best
from spikeproof.attacks.boundary import Plane, least_move, nearest_boundary
from spikeproof.attacks.losses import likeliest_rivals, margin
from spikeproof.attacks.target import Target
from spikeproof.attacks.threat import TINY, Threat, per_sample

MAX_BIAS = 0.1  # α_max
OVERSHOOT = 1.05  # η
PULL_BACK = 0.9  # β


def fab(
    target: Target,
    x: Tensor,
    y: Tensor,
    threat: Threat,
    *,
    steps: int = 100,
    targets: int = 9,
    targeted: bool = True,
) -> Tensor:
    """The closest misclassified point, brought within ε. The bias is 0.1, the overshoot 1.05 and the
    pull-back 0.9.

    It makes one run for each of the likeliest wrong classes, or, if not `targeted`, a single run that heads
    for the nearest of them at each step.

    For speed, it reuses a pulled-back point's plane and stops once within ε. A sample that stands at the end
    gets one last step of ε, since a point on the boundary fools a randomized model only half the time.
    """
    best, logits = Best(target, x, y), target.logits(x)
    rivals = likeliest_rivals(logits, y, targets)
    best.fooled = target.fooled(logits, y)
    for goals in rivals.split(1, dim=1) if targeted else [rivals]:
        if len(rows := best.standing()):
            closest = _walk(target, x, y, threat, goals, rows, steps)
            best.query(rows, threat.project(closest[rows], x[rows]))
    if len(rows := best.standing()):
        # A point on the boundary of a random model or of a stand-in needs the rest of the budget.
        gradient = target.gradient(best.x[rows], partial(margin, y=y[rows]), rows).gradient
        best.query(rows, threat.project(best.x[rows] + threat.eps * threat.steepest(gradient), x[rows]))
    return best.x


def _walk(
    target: Target, x: Tensor, y: Tensor, threat: Threat, goals: Tensor, rows: Tensor, steps: int
) -> Tensor:
    """For `rows` of the result: the closest misclassified iterate, or the last one if there was none."""
    closest, distance = x.clone(), x.new_full(y.shape, torch.inf)
    x_adv = x[rows]
    for _ in range(steps + 1):
        plane, logits = nearest_boundary(target, x_adv, y[rows], goals[rows], rows, threat.norm)
        origin, crossed = x[rows], logits.argmax(1) != y[rows]
        size = torch.where(crossed, threat.size(x_adv - origin), torch.inf)
        closer = size <= distance[rows]
        closest[rows[closer]], distance[rows[closer]] = x_adv[closer], size[closer]
        # The plane found at a misclassified point serves the pulled-back one too, which saves a pass.
        x_adv = torch.where(per_sample(crossed, x), origin.lerp(x_adv, PULL_BACK), x_adv)
        going = ~(target.fooled(logits, y[rows]) & (size <= threat.eps))
        x_adv, rows = _step(x_adv, origin, plane, threat)[going], rows[going]
        if not len(rows):
            break
    return closest


def _step(x_adv: Tensor, x: Tensor, plane: Plane, threat: Threat) -> Tensor:
    """(1 − α)(x_adv + η·d) + α(x + η·d₀), where d and d₀ lead onto the plane from x_adv and from x."""
    here, home = (least_move(point, plane.normal, -plane.lead_at(point), threat) for point in (x_adv, x))
    near, far = threat.size(here), threat.size(home)
    bias = per_sample((near / (near + far).clamp_min(TINY)).clamp_max(MAX_BIAS), x)
    mixed = x_adv.add(here, alpha=OVERSHOOT).lerp_(x.add(home, alpha=OVERSHOOT), bias)
    return threat.clip(mixed)
