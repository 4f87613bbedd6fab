import math

import torch
from torch import nn

import spikeproof
from spikeproof.attacks.threat import Threat
from spikeproof.graph import layers, walk
from spikeproof.graph.bounds.proof import prove
from spikeproof.graph.run import run
from spikeproof.models.classifier import PerStep
from spikeproof.nn import LIF
from spikeproof.nn.step import Neuron
from tests.graph.exchange.built import STEPS, Builder

COUNTS = Threat("shift", 1, 0, math.inf)


class OnFrames(nn.Sequential):
    def forward(self, x):
        return super().forward(x.transpose(0, 1)).sum(0)


def test_the_work_of_a_small_network_by_hand():
    first, head = nn.Linear(2, 3, bias=False), nn.Linear(3, 2)
    first.weight.data = torch.tensor([[1.5, 0], [0, 1.5], [0, 0]])
    head.weight.data, head.bias.data = torch.zeros(2, 3), torch.tensor([1.0, 0])
    model = OnFrames(PerStep(first), LIF(tau=None), PerStep(head))
    x = torch.tensor([[[1.0, 0], [0, 0], [0, 1], [0, 0]]])
    activity = prove(model, x, torch.tensor([0]), COUNTS).activity
    # Two events reach three neurons each, and both may come in the second frame. Two spikes reach two classes.
    assert tuple(dict(activity).values()) == (2, 2 * 3 + 2 * 2, 2 * 3)


@torch.no_grad()
def test_no_allowed_input_fires_more_spikes():
    model = spikeproof.build("spiking-convnet", shape=(5, 2, 8, 8), classes=2, width=0.125).eval()
    *_, head = (layer for layer in model.modules() if isinstance(layer, nn.Linear))
    head.bias[0] = 1e3
    generator = torch.Generator().manual_seed(0)
    x = torch.poisson(torch.ones(1, 5, 2, 8, 8), generator)
    graph, moved = walk(model, x), COUNTS.random_start(x.expand(20, -1, -1, -1, -1), generator)

    def spikes(inputs):
        outputs = zip(graph.nodes, run(graph, inputs), strict=True)
        return sum(out.flatten(2).sum((0, 2)) for node, out in outputs if hasattr(node.layer, "neuron")).max()

    assert 0 < spikes(moved) <= prove(model, x, torch.tensor([0]), COUNTS).activity.spikes
    assert spikes(x) == prove(model, x, torch.tensor([0]), Threat("shift", 0, 0, math.inf)).activity.spikes


def work(threat, x, *middle):
    """Of two inputs, three neurons that always fire, the `middle` layers, and two classes."""
    add = Builder(frames=x.ndim == 3, shape=(2,))
    add(layers.Linear(torch.zeros(3, 2), torch.ones(3)))
    add.fire(Neuron())
    for layer in middle:
        add(layer)
    add(layers.Linear(torch.zeros(2, 3), torch.tensor([1.0, 0])))
    return tuple(dict(prove(add.done(), x, torch.tensor([0]), threat).activity).values())


def test_events_count_as_work_under_any_threat_and_pixels_do_not():
    x, by_spikes = torch.ones(1, STEPS, 2), 3 * STEPS * 2
    assert work(Threat("linf", 1, 0, math.inf), x) == (3 * STEPS, 2 * 2 * STEPS * 3 + by_spikes, 2 * 2 * 3)
    assert work(Threat("linf", 0.1), x / 2) == (3 * STEPS, by_spikes, 3 * 2)


def test_events_that_are_shown_at_every_step_count_at_each():
    assert work(Threat("l0", 1), torch.ones(1, 2))[1] == 2 * STEPS * 3 + 3 * STEPS * 2


def test_clipped_spikes_are_still_spikes():
    x = torch.ones(1, STEPS, 2)
    assert work(COUNTS, x, layers.Clip(0, 1)) == work(COUNTS, x)


def test_neurons_that_are_read_by_their_membrane_fire_too():
    assert work(COUNTS, torch.ones(1, STEPS, 2), layers.Integrate(Neuron(), STEPS))[0] == 2 * 3 * STEPS
