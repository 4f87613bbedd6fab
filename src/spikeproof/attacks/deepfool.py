"""DeepFool (Moosavi-Dezfooli et al., CVPR 2016, Algorithm 2): step across the nearest boundary. No bound."""

from dataclasses import replace

import torch
from torch import Tensor

from spikeproof.attacks.boundary import least_move, nearest_boundary
from spikeproof.attacks.losses import likeliest_rivals
from spikeproof.attacks.target import Target
from spikeproof.attacks.threat import Threat

# A tie between spike counts puts the boundary at distance zero, where the step would be zero too.
LEAST_STEP = 1e-4


def deepfool(
    target: Target,
    x: Tensor,
    y: Tensor,
    threat: Threat,
    *,
    steps: int = 50,
    overshoot: float = 0.02,
    targets: int = 9,
) -> Tensor:
    """A misclassified input that is near in L2, or the last iterate.

    Clipped steps would fall short of the boundary, so steps take the range into account, and are at least
    10⁻⁴ long.
    """
    rivals, rows = likeliest_rivals(target.logits(x), y, targets), torch.arange(len(x), device=x.device)
    return cross_boundary(target, x, y, threat, rivals, rows, steps, overshoot, LEAST_STEP)


def cross_boundary(
    target: Target,
    x: Tensor,
    y: Tensor,
    threat: Threat,
    rivals: Tensor,
    rows: Tensor,
    steps: int,
    overshoot: float,
    least_step: float,
) -> Tensor:
    """`x`, with its `rows` moved. `rivals` [N, J] are the wrong classes to consider."""
    x_adv, threat = x.clone(), replace(threat, norm="l2")
    for _ in range(steps):
        plane, logits = nearest_boundary(target, x_adv[rows], y[rows], rivals[rows], rows, "l2")
        going = ~target.fooled(logits, y[rows])
        plane, rows = plane.take(going), rows[going]
        if not len(rows):
            break
        gain = (-plane.lead).maximum(least_step * threat.size(plane.normal)) * (plane.lead <= 0)
        move = least_move(plane.point, plane.normal, (1 + overshoot) * gain, threat)
        x_adv[rows] = threat.clip(plane.point + move)
    return x_adv
