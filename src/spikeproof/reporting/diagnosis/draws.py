"""The part of a diagnosis about a randomized model's draws."""

from spikeproof.records.diagnosis import Randomness, RandomWeights
from spikeproof.reporting.document.blocks import Block, Facts, Heading, Plots
from spikeproof.reporting.document.plots import histogram_plot


def randomness_blocks(randomness: Randomness | None) -> list[Block]:
    if randomness is None:
        return []
    cosine = randomness.gradient_cosine
    facts = [
        ("Cosine of input gradients", "no gradient" if cosine is None else f"{cosine:.3f}"),
        ("Deviation of the true-class logit", f"{randomness.logit_deviation:.3g}"),
        ("Two draws give the same class", f"{randomness.agreement:.1%}"),
    ]
    plots = [
        histogram_plot(
            "Spread of the true-class logit", randomness.logit_offsets, "Logit, less its sample's mean"
        )
    ]
    if randomness.gradient_cosines and cosine is not None:
        title = "Input gradients under two draws"
        plots.insert(0, histogram_plot(title, randomness.gradient_cosines, "Cosine", [("mean", cosine)]))
    intro = (
        f"Over {randomness.draws} draws on each of {randomness.samples} samples. A random defense wants gradients "
        "that differ between draws and answers that do not. An attacker who averages over draws undoes the first."
    )
    layers = [block for weights in randomness.weights for block in _weight_blocks(weights)]
    return [intro, Facts(facts), Plots(plots), *layers]


def _weight_blocks(weights: RandomWeights) -> list[Block]:
    room = weights.ceiling - weights.floor
    place = f", {(weights.sigma_mean - weights.floor) / room:.0%} of the way up" if room > 0 else ""
    facts = [
        ("Lower bound, on every σ", f"{weights.floor:.4g}"),
        ("Upper bound, on the mean σ", f"{weights.ceiling:.4g}"),
        ("Mean σ", f"{weights.sigma_mean:.4g}{place}"),
        ("Range of σ", f"{weights.sigma_min:.4g} to {weights.sigma_max:.4g}"),
        ("At the lower bound", f"{weights.at_floor:.1%}"),
        ("Median σ / |μ|", f"{weights.sigma_over_mu:.3g}"),
        ("Cosine of two weight draws", f"{weights.cosine:.3f}"),
        ("Expected, Σμ² / (Σμ² + Σσ²)", f"{weights.expected_cosine:.3f}"),
    ]
    bounds = [("lower bound", weights.floor), ("upper bound", weights.ceiling), ("mean", weights.sigma_mean)]
    plots = [
        histogram_plot("σ between its bounds", weights.sigmas, "σ", bounds),
        histogram_plot(
            "Weights under two draws", weights.cosines, "Cosine", [("expected", weights.expected_cosine)]
        ),
    ]
    return [Heading(f"Random weights: {weights.layer}"), Facts(facts), Plots(plots)]
