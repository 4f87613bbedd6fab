"""Do CTRW's derived bounds keep their promises? Each is set beside a Monte Carlo estimate.

python -m benchmarks.ctrw.bounds
"""

import math
import tempfile
from statistics import NormalDist

import torch
from torch import nn

import spikeproof
from benchmarks import results
from spikeproof.defenses.ctrw_bounds import derived_ceiling, derived_floor
from spikeproof.nn import RandomWeight

FORMULAS = ("printed", "corrected")
F = NormalDist().cdf


@torch.no_grad()
def floor_trial(mean, eps_r, alpha, formula, pairs):
    """With σ on its derived floor: how often two draws have a cosine of at most ε_r."""
    floor = derived_floor(mean, eps_r, alpha, formula)
    layer = RandomWeight(mean.shape, floor=floor, ceiling=floor)
    layer.mean.copy_(mean)
    cosines = torch.cosine_similarity(*layer.sample(2, pairs).flatten(2), dim=1)
    met = float((cosines <= eps_r).float().mean())
    return {"floor": floor, "cosine": float(cosines.mean()), "promised": F(alpha), "measured": met}


@torch.no_grad()
def ceiling_trial(model, layer, calibration, x, eps_y, beta, formula, pairs):
    """With σ on its derived ceiling: how often the leading logit of `x` drops by at most ε_y between draws."""
    ceiling = derived_ceiling(model, layer, calibration, eps_y, beta, formula)
    trained = layer.deviation.clone()
    layer.deviation.zero_()
    leader = model(x).argmax(1, keepdim=True)
    layer.deviation.copy_(trained * ceiling / trained.mean())
    first, second = torch.stack([model(x).gather(1, leader) for _ in range(2 * pairs)]).chunk(2)
    layer.deviation.copy_(trained)
    met = float((first - second <= eps_y).float().mean())
    return {"ceiling": ceiling, "promised": F(beta / math.sqrt(2)), "measured": met}


def linear_case(weights):
    """A random weight straight before a classifier whose first logit is `weights`·x; x is all ones."""
    layer, classifier = RandomWeight([len(weights)]), nn.Linear(len(weights), 2, bias=False)
    classifier.weight.data = torch.stack([weights, 0 * weights])
    return nn.Sequential(layer, classifier), layer, torch.ones(32, len(weights))


def floors():
    cases = [(0.5, -1.0, FORMULAS), (0.1, -1.0, FORMULAS), (0.5, 2.0, ["corrected"])]
    return [
        {"eps_r": eps_r, "alpha": alpha, "formula": formula}
        | floor_trial(torch.ones(3, 32, 32), eps_r, alpha, formula, pairs=4000)
        for eps_r, alpha, formulas in cases
        for formula in formulas
    ]


def ceilings(work):
    run = spikeproof.train(work, model="convnet", width=0.25, defense="ctrw", epochs=2, data="fashion-mini")
    model, data = run.load(), run.dataset()
    images = data.train.take(slice(32)), data.test.take(slice(64))
    cases = {"convnet": (model, model.layers.ctrw, *images)}
    for name, weights in {
        "equal": torch.full((64,), 0.5),
        "cancelling": torch.tensor([0.5, -0.499] * 32),
    }.items():
        linear, layer, x = linear_case(weights)
        cases[f"linear, {name} weights"] = (linear, layer, x, x)
    return [
        {"model": name, "eps_y": 1.0, "beta": 2.0, "formula": formula}
        | ceiling_trial(*case, eps_y=1.0, beta=2.0, formula=formula, pairs=100)
        for name, case in cases.items()
        for formula in FORMULAS
    ]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        results.write("ctrw/bounds", {"format": 1, "floor": floors(), "ceiling": ceilings(folder)})
    print(results.path("ctrw/bounds").read_text())
