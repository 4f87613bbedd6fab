"""Bounds on CTRW's σ from a wish about two draws: Eq. 1 and Eq. 20 of the supplement, and their corrections.

Neither equation keeps its promise as printed; docs/methods/ctrw.md shows where. F is the standard normal CDF.
"""

import math
from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor, nn

from spikeproof.nn.ctrw import RandomWeight
from spikeproof.nn.modes import assigned, evaluating, hooked, modules_of
from spikeproof.nn.random import seeded_draws

Formula = Literal["printed", "corrected"]

# A derived bound is sought between these levels of σ.
LOWEST, HIGHEST = 1e-8, 64.0
DRAWS = 16


def derived_floor(mean: Tensor, eps_r: float, alpha: float, formula: Formula) -> float:
    """The least σ, equal in all elements, that is to give P(cos(W[1], W[2]) ≤ ε_r) ≥ F(α)."""
    mean = mean.detach().cpu().double().flatten()
    holds = _equation_1 if formula == "printed" else _cosine_is_low
    return _crossing(lambda sigma: holds(mean, sigma, eps_r, alpha), halvings=30)[1]


def _equation_1(mean: Tensor, sigma: float, eps_r: float, alpha: float) -> bool:
    """Σσ ≥ (ε_r‖W[1]‖‖W[2]‖ − Σμ) / (α Σ|W[1]|) for α < 0, with the norms at their expected values."""
    norms = mean.square().sum() + len(mean) * sigma**2
    ratio = mean / (sigma * math.sqrt(2))
    magnitudes = sigma * math.sqrt(2 / math.pi) * (-ratio.square()).exp() + mean * ratio.erf()
    return bool(len(mean) * sigma >= (eps_r * norms - mean.sum()) / (alpha * magnitudes.sum()))


def _cosine_is_low(mean: Tensor, sigma: float, eps_r: float, alpha: float) -> bool:
    """To first order the cosine is normal, with mean c and variance (1 − c)²(1 + 2c − c²) / m."""
    signal = float(mean.square().mean())
    c = signal / (signal + sigma**2)
    return c + alpha * (1 - c) * math.sqrt((1 + 2 * c - c**2) / len(mean)) <= eps_r


@torch.no_grad()
def derived_ceiling(
    model: nn.Module, layer: RandomWeight, x: Tensor, eps_y: float, beta: float, formula: Formula
) -> float:
    """The highest average σ that is to give P(y[1] − y[2] ≤ ε_y) ≥ F(β/√2) on inputs like `x`.

    y is the logit of the class that leads without noise. σ is scaled as a whole, and keeps its pattern.
    """
    classifier = modules_of(model, nn.Linear)[-1]
    pattern = layer.deviation.clamp_min(LOWEST)
    pattern = pattern / pattern.mean()
    measure = _equation_20 if formula == "printed" else _logit_spread

    with evaluating(model):
        with assigned([layer.deviation], "data", 0 * pattern):
            quiet, logits = _features(model, classifier, x, draws=1)
        with seeded_draws(model, 0):
            weights = classifier.weight[logits[0].argmax(1)]

        def too_noisy(level: float) -> bool:
            with assigned([layer.deviation], "data", level * pattern):
                noisy, _ = _features(model, classifier, x, DRAWS)
            return not beta * measure(quiet[0], noisy, weights) <= eps_y

        return _crossing(too_noisy, halvings=11)[0]


def _equation_20(quiet: Tensor, noisy: Tensor, weights: Tensor) -> float:
    """Σσ̃ᵢWᵢ · (x·W), averaged over samples; β times this must stay within ε_y.

    quiet: [N, D]; noisy: [draws, N, D]; weights: [N, D]. σ̃ is each feature's deviation relative to its
    size. The proof takes both factors to be positive, so their magnitudes are used.
    """
    power = quiet.square().mean(0)
    relative = torch.where(power > 0, noisy.var(0).mean(0) / power, 0).sqrt()
    return float(((weights.abs() @ relative) * (quiet * weights).sum(1).abs()).mean())


def _logit_spread(quiet: Tensor, noisy: Tensor, weights: Tensor) -> float:
    """The logit's deviation s over draws. y[1] − y[2] has deviation s√2, so the wish is βs ≤ ε_y."""
    return float((noisy * weights).sum(2).var(0).mean().sqrt())


def _features(model: nn.Module, classifier: nn.Module, x: Tensor, draws: int) -> tuple[Tensor, Tensor]:
    """What the last linear layer is given, averaged over time, [draws, N, D]; and the logits."""
    seen: list[Tensor] = []

    def keep(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        seen.append(inputs[0].reshape(-1, len(x), inputs[0].shape[-1]).mean(0))

    # The same draws at every level of σ, so that the search sees a smooth curve.
    with hooked([classifier], keep), seeded_draws(model, 0):
        logits = torch.stack([model(x) for _ in range(draws)])
    return torch.stack(seen), logits


def _crossing(reached: Callable[[float], bool], halvings: int) -> tuple[float, float]:
    """Levels of σ just below and just above the one where `reached` turns true."""
    below, above = LOWEST, HIGHEST
    for _ in range(halvings):
        middle = math.sqrt(below * above)
        below, above = (below, middle) if reached(middle) else (middle, above)
    return below, above
