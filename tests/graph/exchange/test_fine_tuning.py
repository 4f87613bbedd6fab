"""Training with the rounding in place."""

from dataclasses import replace

import pytest
import torch

from spikeproof.attacks.threat import Threat
from spikeproof.defenses.base import Step
from spikeproof.defenses.ibp import IntervalTraining
from spikeproof.errors import InputError
from spikeproof.graph.integer.fine_tuning import WeightRounding
from spikeproof.graph.integer.network import integer_network
from spikeproof.runs.recipe import Recipe
from spikeproof.training.update import Updater
from tests.graph.exchange.networks import SOFT, images, lively


def test_the_rounded_float_network_is_the_integer_network():
    model, x = lively(neuron=SOFT), images(32)
    whole = integer_network(model, model.shape, 3)
    before = (model(x) - whole(x)).abs().mean()
    WeightRounding(model, 3)(x, {})
    again = integer_network(model, model.shape, 3)
    weights = [(a, b) for a, b in zip(whole.buffers(), again.buffers(), strict=True) if a.ndim in (2, 4)]
    assert len(weights) == 4 and all(torch.equal(a, b) for a, b in weights)
    assert (model(x) - again(x)).abs().mean() < before / 4


def test_changes_too_small_to_round_add_up():
    model, memory = lively(neuron=SOFT), {}
    weight, rounding = model.layers.head[1].weight.data, WeightRounding(model, 3)
    weight.fill_(24.0)  # One step is then 8.
    weight[0, 1] = 0
    seen = []
    for _ in range(4):
        weight[0, 1] += 1.5
        rounding(images(), memory)
        seen.append(round(weight[0, 1].item(), 4))
    assert seen == [0, 0, 8, 8]


def test_weights_that_fold_into_two_layers_are_refused():
    with pytest.raises(InputError, match="cannot be trained with bits"):
        WeightRounding(lively("spiking-wrn16", width=1 / 32, steps=2), 4)(images(), {})


def test_batch_norm_keeps_its_statistics_from_the_first_rounded_step_on():
    model = lively(neuron=SOFT).train()
    norm, defense = model.layers.stem[0].norm, IntervalTraining(warmup=0)
    update, x, memory = Updater(Recipe(bits=4), model, [defense]), images(), {}
    for progress, rounded in [(0.5, False), (0.8, True)]:
        before = norm.running_var.clone()
        step = Step(model, x, x, torch.arange(8) % 4, Threat("linf", 0.01), torch.Generator(), memory=memory)
        update(replace(step, progress=progress))
        assert torch.equal(norm.running_var, before) == rounded == bool(memory)
        assert (len(model.layers.head[1].weight.unique()) <= 15) == rounded
