"""Training with the rounding in place."""

import pytest
import torch

from spikeproof.errors import InputError
from spikeproof.exchange.fine_tuning import WeightRounding
from spikeproof.exchange.integer_network import integer_network
from tests.exchange.networks import SOFT, images, lively


def test_the_rounded_float_network_is_the_integer_network():
    model, x = lively(neuron=SOFT), images(32)
    whole = integer_network(model, model.shape, 3)
    before = (model(x) - whole(x)).abs().mean()
    WeightRounding(model, 3)(x, {})
    again = integer_network(model, model.shape, 3)
    weights = [(a, b) for a, b in zip(whole.numbers, again.numbers, strict=True) if a.ndim in (2, 4)]
    assert len(weights) == 4 and all(torch.equal(a, b) for a, b in weights)
    assert (model(x) - again(x)).abs().mean() < before / 4


def test_changes_too_small_to_round_add_up():
    model, memory = lively(neuron=SOFT), {}
    weight, rounding = model.layers.head[1].weight.data, WeightRounding(model, 3)
    weight[0, :2] = torch.tensor([30.0, 0.0])  # One step is then 10.
    seen = []
    for _ in range(4):
        weight[0, 1] += 2
        rounding(images(), memory)
        seen.append(round(weight[0, 1].item(), 4))
    assert seen == [0, 0, 10, 10]


def test_weights_that_fold_into_two_layers_are_refused():
    with pytest.raises(InputError, match="cannot be trained with bits"):
        WeightRounding(lively("spiking-wrn16", width=1 / 32, steps=2), 4)(images(), {})
