"""Small networks in the styles of today's papers. With the reference spike, each gives the expected gradient."""

import pytest
import torch
from torch import nn

from spikeproof import seeds
from spikeproof.nn.gradients import GradientRun
from tests.adapters.hand_made import SPIKES
from tests.adapters.kit import (
    LEAK,
    STEPS,
    Unrolled,
    adapted,
    assert_copied,
    assert_same_gradient,
    counts,
    gradient_of,
    images,
    through,
)

X = images(5, seed=6)
TOKENS, WIDTH = 6, 8


class Neurons(nn.Module):
    """[T, N, ...], written into a tensor step by step."""

    def __init__(self, fire):
        super().__init__()
        self.fire = fire

    def forward(self, currents):
        membrane, spikes = 0, torch.zeros_like(currents)
        for step, current in enumerate(currents):
            membrane = LEAK * membrane + 3 * current
            spikes[step] = fired = self.fire(membrane)
            membrane = membrane * (1 - fired.detach())
        return spikes


class Tokens(nn.Module):
    """Each row of the image is a token."""

    def __init__(self, fire, layers):
        super().__init__()
        with seeds.global_seed(2):
            self.embed, self.head = nn.Linear(6, WIDTH), nn.Linear(TOKENS * WIDTH, 5)
            self.maps = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))
            self.mixes = nn.ParameterList(torch.randn(STEPS, STEPS) for _ in range(2))
        self.fire, self.neurons = fire, nn.ModuleList(Neurons(fire) for _ in range(layers))

    def forward(self, x):
        return self.head(self.block(self.embed(x[:, 0]).repeat(STEPS, 1, 1, 1)).flatten(2)).mean(0)


class SpikingAttention(Tokens):
    """Products of spikes, and spikes added to spikes."""

    def block(self, currents):
        x = self.neurons[0](currents)
        q, k, v = (neurons(linear(x)) for neurons, linear in zip(self.neurons[1:], self.maps, strict=False))
        return x + self.neurons[4](q @ k.transpose(-1, -2) @ v / 4)


class MaskingAttention(Tokens):
    """A neuron counts spikes, with no weights between, and its own spikes mask others."""

    def block(self, currents):
        x = self.neurons[0](currents)
        q, k = (neurons(linear(x)) for neurons, linear in zip(self.neurons[1:3], self.maps, strict=False))
        return currents + self.neurons[3](0.15 * q.sum(-1, keepdim=True)) * k


class Gating(Tokens):
    def block(self, currents):
        return currents * self.neurons[0](self.maps[0](currents))


class MembraneShortcut(Tokens):
    def block(self, currents):
        for neurons, linear in zip(self.neurons, self.maps, strict=True):
            currents = currents + linear(neurons(currents))
        return currents


class Parallel(Tokens):
    """All steps at once, with the samples and the neurons flattened into one axis."""

    def block(self, currents):
        for mix, linear in zip(self.mixes, self.maps, strict=False):
            currents = linear(self.fire(mix @ currents.flatten(1) * 3).view_as(currents))
        return currents


class Recurrent(Tokens):
    """The threshold rises with each spike."""

    def block(self, currents):
        membrane, rise, spikes = 0, 0, [torch.zeros_like(currents[0])]
        for current in currents:
            membrane = LEAK * membrane + 3 * current + self.maps[0](spikes[-1]) - spikes[-1]
            spikes.append(self.fire(membrane - (rise := 0.9 * rise + 0.2 * spikes[-1])))
        return torch.stack(spikes[1:])


STYLES = {SpikingAttention: 5, MaskingAttention: 4, Gating: 1, MembraneShortcut: 3, Parallel: 2, Recurrent: 1}


@pytest.mark.parametrize("spike", ["bound at import", "idiom", "comparison"])
@pytest.mark.parametrize("style", STYLES)
def test_every_layer_is_reached(style, spike):
    layers = STYLES[style]
    with adapted(style(SPIKES[spike], layers)) as adapter:
        assert counts(adapter) == (layers, layers, 0)
        gradient = through(adapter, X, "arctan:3")[1]
        if spike == "idiom" and style is not Parallel:
            assert_copied(adapter, X)
    assert_same_gradient(gradient, gradient_of(style(Unrolled().fire, layers), X)[1])


def test_statistics_follow_their_samples_through_a_flattened_batch():
    def last_gradient(first, kept):
        run = GradientRun("assg")
        with adapted(Parallel(SPIKES["idiom"], 0)) as adapter:
            through(adapter, X[first], run)
            run.keep(torch.tensor(kept))
            return through(adapter, X[[3, 1]], run)[1]

    assert_same_gradient(last_gradient([0, 1, 2, 3], [3, 1]), last_gradient([3, 1], [0, 1]))


def test_a_neuron_that_takes_the_samples_for_time_is_out_of_reach():
    class Folded(Tokens):
        def block(self, currents):
            return self.neurons[0](currents.flatten(0, 1)).view_as(currents)

    with adapted(Folded(SPIKES["bound at import"], 1)) as adapter:
        assert "as if the samples were time steps" in adapter.spiking_layers().unreached[0]
