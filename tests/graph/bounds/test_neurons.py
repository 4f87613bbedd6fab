"""Every setting of a neuron, against every sequence of currents on a grid."""

import contextlib
import itertools
import math

import pytest
import torch

from spikeproof.graph import NotUnderstood, layers
from spikeproof.graph.bounds import steady
from spikeproof.graph.bounds.arithmetic import EXACT
from spikeproof.graph.bounds.firing import Firing
from spikeproof.graph.bounds.interval import Interval
from spikeproof.graph.bounds.rules import bound
from spikeproof.nn.backend import reference_kernels
from spikeproof.nn.kernels import counts
from spikeproof.nn.step import Neuron, integrator, spike_train

STEPS, COUNT = 5, 120
EACH = torch.linspace(0.3, 1, COUNT, dtype=torch.float64)
NEURONS = {
    "counting": Neuron(initial=0.5),
    "soft": Neuron(0.8, 0.7),
    "late": Neuron(0.9, timing="late", strict=True),
    "hard": Neuron(0.5, hard_reset=True, gain=0.5),
    "several": Neuron(most_spikes=math.inf, threshold=0.4),
    "several-leaky": Neuron(0.7, 0.4, most_spikes=math.inf),
    "synapse": Neuron(0.9, 0.3, hard_reset=True, gain=0.1, synapse=integrator(0.8)),
    "synapse-soft": Neuron(0.8, timing="late", synapse=integrator(0.5, gain=0.5)),
    "to-a-value": Neuron(0.8, hard_reset=True, reset_value=-0.4, initial=0.2, drift=0.1),
    "to-above": Neuron(0.5, hard_reset=True, reset_value=1.5),
    "late-hard": Neuron(0.9, hard_reset=True, timing="late"),
    "withheld": Neuron(0.9, 0.4, timing="withheld", strict=True),
    "no-reset": Neuron(0.7, reset_value=0.0),
    "subtracting-less": Neuron(0.9, 0.5, reset_value=0.2, most_spikes=math.inf),
    "subtracting-more": Neuron(0.9, 0.5, reset_value=1.2),
    "capped": Neuron(threshold=0.3, most_spikes=2),
    "several-hard": Neuron(threshold=0.4, hard_reset=True, most_spikes=math.inf),
    "floor": Neuron(threshold=0.5, most_spikes=math.inf, floor=-0.5),
    "floor-leaky": Neuron(0.8, floor=0.0),
    "negative": Neuron(0.0, -0.2, hard_reset=True, strict=True, gain=-1.0),
    "each-its-own": Neuron(EACH, EACH.flip(0), initial=EACH / 4, gain=2 * EACH - 1),
    "integrator": integrator(0.8, 0.5, 0.1, 0.3)._replace(synapse=integrator(0.6, initial=0.2)),
}


def box(kind, dtype=torch.float64, seed=0):
    generator, size = torch.Generator().manual_seed(seed), (1 if kind == "constant" else STEPS, 1, COUNT)
    centre = torch.randn(size, generator=generator, dtype=dtype) + 0.4
    radius = 0.5 * torch.rand(size, generator=generator, dtype=dtype) ** 2
    return Interval(centre.cumsum(0) if kind == "sums" else centre, radius, kind == "sums")


@pytest.mark.parametrize("name", NEURONS)
def test_spikes_and_membranes_stay_within_their_bounds(name):
    for kind, layer in itertools.product(["steps", "sums", "constant"], [layers.Fire, layers.Integrate]):
        x, layer = box(kind), layer(NEURONS[name], STEPS)
        grid = torch.linspace(-1, 1, 99 if kind == "constant" else 3, dtype=torch.float64)
        values = (
            x.centre
            + x.radius * torch.cartesian_prod(*[grid] * len(x.centre)).view(-1, len(x.centre)).T[..., None]
        )
        outputs = layer(values.diff(dim=0, prepend=0 * values[:1]) if x.cumulative else values)
        found = bound(layer, EXACT, x)
        for interval, value in ((found.per_step(), outputs), (found.running(STEPS), outputs.cumsum(0))):
            assert (interval.lower <= value + 1e-9).all() and (value <= interval.upper + 1e-9).all(), kind
        point = bound(layer, EXACT, Interval(x.centre, 0 * x.radius, x.cumulative)).per_step()
        assert point.radius.max() < 1e-9


def test_counts_of_the_layer_before_tighten_a_leaky_membrane():
    """One spike comes at some step, so the single steps alone would allow one at each."""
    counts = Interval.between(torch.tensor([0.0] * 7 + [1]).view(8, 1, 1), torch.ones(8, 1, 1), True, (0, 1))
    layer = layers.Fire(Neuron(0.95, 1.5), 8)
    assert not bound(layer, EXACT, counts).upper.any() and bound(layer, EXACT, counts.per_step()).upper.any()


@pytest.mark.parametrize(
    "neuron", [Neuron(1.5), Neuron(threshold=-1.0), Neuron(reset_value=2.0, most_spikes=3)]
)
def test_what_no_argument_covers_is_refused(neuron):
    with pytest.raises(NotUnderstood):
        bound(layers.Fire(neuron, STEPS), EXACT, box("steps"))


@pytest.mark.parametrize("name", ["late", "hard", "synapse"])
def test_a_band_lies_between_never_and_always(name):
    first, last = steady.band(NEURONS[name], STEPS, torch.zeros(1))
    currents = torch.tensor([first - 1e-3, first + 1e-3, last - 1e-3, last + 1e-3]).expand(STEPS, -1)
    below, above, nearly, always = spike_train(currents, NEURONS[name]).sum(0)
    assert (below, above, always) == (0, 1, STEPS) and nearly < STEPS


@pytest.mark.parametrize("name", list(NEURONS)[:8])
def test_the_kernels_match_the_references(name, monkeypatch):
    calls, fused = [], counts.bound_spikes
    monkeypatch.setattr(counts, "bound_spikes", lambda *a, **k: calls.append(1) or fused(*a, **k))
    cases = [
        *itertools.product(["steps", "sums", "constant"], [False, True]),
        ("rates", False),
        ("rates", True),
    ]
    for kind, timed in cases:
        neuron, x = NEURONS[name], box("constant" if kind == "rates" else kind, torch.float32)
        given, results = [x.centre.requires_grad_(), x.radius.requires_grad_()], []
        if neuron.leak < 1 and (kind != "rates" or neuron.most_spikes == 1):
            given.append(torch.tensor(neuron.leak, requires_grad=True))
            neuron = neuron._replace(leak=given[-1])
        firing = Firing(neuron, STEPS, timed, last=not timed)
        for path in (contextlib.nullcontext, reference_kernels):
            with path():
                found = (firing.on_rates if kind == "rates" else firing.in_time)(x, None)
            weights = torch.randn(2, *found.centre.shape, generator=torch.Generator().manual_seed(1))
            loss = (weights * torch.stack([found.centre, found.radius])).sum()
            results.append((found.centre, found.radius, *torch.autograd.grad(loss, given)))
        torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4, msg=lambda text: f"{kind} {timed}: {text}")  # noqa: B023
    assert len(calls) == len(cases)
