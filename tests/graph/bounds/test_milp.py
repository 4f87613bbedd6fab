"""The bounds against the exact optimum of a mixed-integer program, which shares no code with them."""

import numpy as np
import pytest
import torch
from scipy.optimize import Bounds, LinearConstraint, milp

from spikeproof.attacks.threat import Threat
from spikeproof.nn import LIF
from tests.graph.bounds.networks import bounds, dense, margins

INPUTS, STEPS, EPS, BIG = 8, 3, 0.06, 30.0
# The solver takes a membrane just below the threshold for one that fires. So none may lie this close, and
# each witness is replayed on the model.
GAP = 1e-3


def worst_case(model, x, label, other):
    """The least margin of `label` over `other`, and an input that has it. Soft resets only."""
    *hidden, head = (layer for layer in model.modules() if isinstance(layer, torch.nn.Linear))
    neuron = next(layer for layer in model.modules() if isinstance(layer, LIF))
    spikes = STEPS * sum(layer.out_features for layer in hidden)
    # An expression is a row of coefficients: one for each input and spike, and last a constant.
    unknowns = np.eye(INPUTS + spikes + 1)
    one, free, rows = unknowns[-1], INPUTS, []
    signal = [unknowns[:INPUTS]] * STEPS

    def linear(layer, values):
        return layer.weight.detach().numpy() @ values + layer.bias.detach().numpy()[:, None] * one

    for layer in hidden:
        carried = neuron.initial * one
        for step in range(STEPS):
            membrane = neuron.leak * carried + linear(layer, signal[step])
            signal[step], free = unknowns[free : free + len(membrane)], free + len(membrane)
            rows.append(membrane - neuron.threshold * one - BIG * signal[step])
            carried = membrane - neuron.threshold * signal[step]
    logits, rows = linear(head, sum(signal) / STEPS), np.concatenate(rows)
    margin = logits[label] - logits[other]
    found = milp(
        margin[:-1],
        constraints=LinearConstraint(rows[:, :-1], GAP - BIG - rows[:, -1], -GAP - rows[:, -1]),
        integrality=np.arange(INPUTS + spikes) >= INPUTS,
        bounds=Bounds(
            np.r_[(x - EPS).clamp(min=0), [0] * spikes], np.r_[(x + EPS).clamp(max=1), [1] * spikes]
        ),
    )
    return found.fun + margin[-1], torch.tensor(found.x[:INPUTS]).float()


@pytest.mark.parametrize("neuron", ["counting", "counting-scaled", "leaky"])
def test_no_optimum_lies_below_its_bound(neuron):
    moved = False
    for seed in range(3):
        model, x, y = dense(INPUTS, neuron, seed, STEPS, hidden=(5, 4)), torch.rand(INPUTS), torch.tensor([0])
        lowest = bounds(model, x[None], y, Threat("linf", EPS + 1e-6))[0]
        for other in (1, 2):
            optimum, witness = worst_case(model, x, 0, other)
            clean, replayed = margins(model, torch.stack([x, witness]), y)[:, other]
            assert replayed == pytest.approx(optimum, abs=1e-4)
            assert lowest[other] <= replayed
            moved |= replayed < clean
    assert moved
