"""An integer network's bounds, against every input that they speak of."""

import itertools

import pytest
import torch

import spikeproof
from spikeproof.attacks.threat import Threat
from spikeproof.graph.bounds.arithmetic import EXACT
from spikeproof.graph.bounds.inputs import allowed_inputs
from spikeproof.graph.bounds.interval import Interval
from spikeproof.graph.bounds.margins import bound_margins
from spikeproof.graph.bounds.rules import bound
from spikeproof.graph.integer.network import integer_network
from spikeproof.graph.layers import Fire
from spikeproof.nn.step import Neuron, spike_train
from tests.graph.exchange.networks import HARD, SOFT, images, lively

STEPS = 5


@pytest.mark.parametrize("kind", ["steps", "sums", "constant"])
@pytest.mark.parametrize(
    "neuron",
    [
        Neuron(1.0, 4096, False, 2048),
        Neuron(1.0, 16383, False, 8191),
        Neuron(1.0, 30000, False, -500),
        Neuron(1.0, 16383, True, 0),
        Neuron(3001 / 4096, 9000, False, 3),
        Neuron(3001 / 4096, 9000, timing="late"),
        Neuron(0.5, 9000, True, reset_value=-2000),
    ],
)
def test_bounds_hold_the_spikes_with_saturation_and_without(neuron, kind):
    generator = torch.Generator().manual_seed(0)
    size = (1 if kind == "constant" else STEPS, 1, 500)
    centre = torch.randint(-60_000, 60_000, size, generator=generator).double()
    radius = torch.randint(0, 9000, size, generator=generator).double()
    corners = torch.tensor(list(itertools.product([-1, 0, 1], repeat=len(centre)))).T[..., None]
    values = centre + radius * corners
    currents = values.diff(dim=0, prepend=0 * values[:1]) if kind == "sums" else values.expand(STEPS, -1, -1)
    layer = Fire(neuron._replace(integer=True, saturates=True), STEPS)
    bounds = bound(layer, EXACT, Interval(centre, radius, kind == "sums"))
    saturating, wide = layer(currents), spike_train(currents, neuron._replace(integer=True))
    assert kind == "constant" or neuron.hard_reset or not torch.equal(saturating, wide)
    for spikes in (saturating, wide):
        found = spikes.cumsum(0) if bounds.cumulative else spikes
        assert (bounds.lower <= found).all() and (found <= bounds.upper).all()
    assert (bounds.radius == 0).double().mean() > 0.3


@pytest.mark.parametrize(
    "settings", [{}, {"hard_reset": True}, {"timing": "late"}, {"most_spikes": 3, "floor": -2}]
)
def test_counts_hold_where_truncation_is_as_large_as_the_threshold(settings):
    generator = torch.Generator().manual_seed(0)
    leak = torch.randint(0, 4096, (400,), generator=generator).double() / 4096
    centre = torch.randint(-3, 6, (STEPS, 1, 400), generator=generator).double()
    corners = torch.tensor(list(itertools.product([-1, 0, 1], repeat=STEPS))).T[..., None]
    layer = Fire(Neuron(leak, 3, integer=True, **settings), STEPS)
    bounds, counts = bound(layer, EXACT, Interval(centre, 1 + 0 * centre)), layer(centre + corners).cumsum(0)
    assert bounds.lower.equal(counts.amin(1, keepdim=True)) and bounds.upper.equal(
        counts.amax(1, keepdim=True)
    )


@pytest.mark.parametrize("neuron", [SOFT, HARD, {"tau": 3}])
def test_without_a_budget_the_bounds_are_the_margins_themselves(neuron):
    network, x = integer_network(lively(neuron=neuron), (1, 8, 8), 8), images(16)
    logits, graph = network(x), network.graph().map(torch.Tensor.double)
    y = logits.argmax(1)
    lowest = bound_margins(graph, allowed_inputs(graph, x.double(), Threat("linf", 0.0)), y, EXACT).lowest
    torch.testing.assert_close(lowest, logits.amax(1, keepdim=True) - logits, rtol=0, atol=1e-12)
    # Less than half a level changes no input of the network.
    assert torch.equal(spikeproof.certify(network, x, y, 0.4 / 255), (lowest > 0).sum(1) == 3)


class Tiny(torch.nn.Module):
    """Frames [N, 4, 1, 1, 3], so that all 4,096 binary inputs can be tried."""

    def __init__(self):
        super().__init__()
        self.first, self.last = torch.nn.Linear(3, 6), torch.nn.Linear(6, 2)
        self.neurons = spikeproof.nn.LIF(tau=None, initial=0.5)
        generator = torch.Generator().manual_seed(2)
        for parameter in self.parameters():
            parameter.data.normal_(0, 0.5, generator=generator)

    def forward(self, x):
        return self.last(self.neurons(self.first(x.flatten(2).transpose(0, 1)))).mean(0)


@pytest.mark.parametrize("norm", ["l0", "shift"])
def test_no_allowed_recording_changes_a_certified_class(norm):
    everything = torch.tensor(list(itertools.product([0.0, 1.0], repeat=12))).view(-1, 4, 1, 1, 3)
    model = Tiny()
    model.last.bias.data[0] -= model(everything).diff().neg().median().item()
    network = integer_network(model, (4, 1, 1, 3), 8)
    predicted, threat = network(everything).argmax(1), Threat(norm, 1)
    x, y = everything[::67], predicted[::67]
    certified = spikeproof.certify(network, x, y, 1, norm=norm, range=(0, 1))
    robust = torch.stack(
        [
            (predicted[threat.contains(everything, a.expand_as(everything))] == b).all()
            for a, b in zip(x, y, strict=True)
        ]
    )
    assert certified.any() and not robust.all() and not (certified & ~robust).any()
