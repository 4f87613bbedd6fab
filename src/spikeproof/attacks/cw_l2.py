"""Carlini and Wagner's L2 attack (IEEE S&P 2017): Adam on ‖x′ − x‖² + c·max(z_y − max wrong z, −κ). No bound."""

import math
from functools import partial

import torch
from torch import Tensor

from spikeproof.attacks.losses import margin
from spikeproof.attacks.target import Target
from spikeproof.attacks.threat import Threat, per_sample

MEAN_DECAY, SQUARE_DECAY = 0.9, 0.999
INSIDE = 1 - 1e-6  # Keeps atanh finite at the ends of the range.


def cw_l2(
    target: Target,
    x: Tensor,
    y: Tensor,
    threat: Threat,
    *,
    steps: int = 50,
    weight: float = 1.0,
    confidence: float = 0.0,
    learning_rate: float = 0.01,
    searches: int = 1,
) -> Tensor:
    """The closest misclassified iterate, or else the last one. `weight` is c and `confidence` is κ.

    Each further search bisects a sample's c, or multiplies it by ten while no run has succeeded.

    The defaults are torchattacks'. Unlike it, we mask the true class with −∞, since its 0 is wrong for
    negative logits, and never stop early on the batch's cost. Event counts are clamped, and not squashed by
    tanh.
    """
    best, distance = x.clone(), x.new_full(y.shape, math.inf)
    weights, too_low, enough = torch.full_like(distance, weight), torch.zeros_like(distance), distance.clone()
    for _ in range(searches):
        found, size = _minimize(target, x, y, threat, weights, confidence, steps, learning_rate)
        best, distance = torch.where(per_sample(size <= distance, x), found, best), distance.minimum(size)
        enough = torch.where(size.isfinite(), weights, enough)
        too_low = torch.where(size.isfinite(), too_low, weights)
        weights = torch.where(enough.isfinite(), (too_low + enough) / 2, 10 * weights)
    return best


def _minimize(
    target: Target,
    x: Tensor,
    y: Tensor,
    threat: Threat,
    weights: Tensor,
    confidence: float,
    steps: int,
    learning_rate: float,
) -> tuple[Tensor, Tensor]:
    """The best iterate and its squared distance, which is infinite if it is not misclassified."""
    closest, distance, free = x, x.new_full(y.shape, math.inf), _to_free(x, threat)
    mean, square = torch.zeros_like(x), torch.zeros_like(x)
    for step in range(1, steps + 1):
        x_adv, stretch = _from_free(free, threat)
        slope = target.gradient(x_adv, partial(_capped_margin, y=y, cap=confidence))
        crossed = (slope.logits.argmax(1) != y) & (margin(slope.logits, y) >= confidence)
        size = torch.where(crossed, (x_adv - x).flatten(1).square().sum(1), math.inf)
        closest, distance = (
            torch.where(per_sample(size <= distance, x), x_adv, closest),
            distance.minimum(size),
        )
        gradient = (2 * (x_adv - x) - per_sample(weights, x) * slope.gradient) * stretch
        free -= learning_rate * _adam(gradient, mean, square, step)
    return closest, distance


def _adam(gradient: Tensor, mean: Tensor, square: Tensor, step: int) -> Tensor:
    """Adam's direction; updates its moments in place. torch.optim would take seconds to import the compiler."""
    mean.lerp_(gradient, 1 - MEAN_DECAY)
    square.lerp_(gradient.square(), 1 - SQUARE_DECAY)
    return mean / (1 - MEAN_DECAY**step) / ((square / (1 - SQUARE_DECAY**step)).sqrt() + 1e-8)


def _capped_margin(logits: Tensor, y: Tensor, cap: float) -> Tensor:
    lead = margin(logits, y)
    # Unlike clamp, this keeps the gradient at a tie, where the true class may still win.
    return torch.where(lead <= cap, lead, cap)


def _to_free(x: Tensor, threat: Threat) -> Tensor:
    if math.isinf(threat.high - threat.low):
        return x.clone()
    low, high = threat.limits(x)
    return ((2 * (x - low) / (high - low) - 1) * INSIDE).atanh()


def _from_free(free: Tensor, threat: Threat) -> tuple[Tensor, Tensor | float]:
    """x′ = (tanh w + 1)/2, scaled to the range, and dx′/dw. In an open range, w is clamped instead."""
    low, high = threat.limits(free)
    if math.isinf(threat.high - threat.low):
        return free.clamp_(low, high).clone(), 1.0
    half, squashed = (high - low) / 2, free.tanh()
    return (low + half * (squashed + 1)).clamp_(low, high), half * (1 - squashed.square())
