"""Each condition against what its definition says."""

import numpy as np
import pytest
import torch
from torch import nn

import spikeproof
from spikeproof import seeds
from spikeproof.conditions.catalog import CONDITIONS, disturbed, faults_of
from spikeproof.conditions.faults import Faults, whole_width
from spikeproof.conditions.graphs import faulty_graph
from spikeproof.conditions.modules import with_faults
from spikeproof.conditions.sensor import Sensor
from spikeproof.defenses.conditions import Conditions
from spikeproof.graph.layers import Fire, Graph, Input, Node
from spikeproof.graph.run import run
from spikeproof.nn import LIF
from spikeproof.records.input import InputSpec
from tests.training import tiny


def noisy(x, name, strength, axes="TCHW", seed=0, **fields):
    fields = {"range": (0, float("inf")), "units": "events"} | fields
    spec = InputSpec(shape=x.shape[1:], axes=axes, given=axes, taken=axes, **fields)
    return disturbed(x, {name: strength}, Sensor.of(spec, x), seed, seeds.generator(0))


@pytest.fixture
def events():
    return torch.poisson(torch.full((20, 5, 2, 16, 16), 0.3), seeds.generator(1))


def test_background_adds_as_many_events_as_asked(events):
    added = noisy(events, "background", 1.0) - events
    assert added.min() == 0 and added.equal(added.round())
    assert float(added.sum() / events.sum()) == pytest.approx(1, abs=0.03)
    assert noisy(events.clamp(max=1), "background", 3.0, range=(0, 1)).max() == 1


def test_each_event_is_dropped_on_its_own():
    left = noisy(torch.full((10, 5, 2, 16, 16), 8.0), "dropped-events", 0.25)
    assert (float(left.mean()), float(left.var())) == pytest.approx((6, 1.5), rel=0.04)


def test_the_same_pixels_are_hot_in_every_frame_of_one_sensor(events):
    def hot(seed):
        return (noisy(events, "hot-pixels", 0.1, seed=seed) == events.max()).flatten(0, 1).all(0)

    assert 30 < hot(0).sum() < 75 and not hot(0).equal(hot(1))
    assert noisy(events, "hot-pixels", 0.1)[..., ~hot(0)].equal(events[..., ~hot(0)])


def test_gaussian_noise_follows_each_channels_range():
    ranges = {"range": (-50, 50), "channel_ranges": ((-1, 1), (-50, 50)), "units": "values"}
    noise = noisy(torch.zeros(50, 2, 100), "gaussian-noise", 0.1, "CL", **ranges)
    assert noise.std((0, 2)).tolist() == pytest.approx([0.2, 10], rel=0.04)
    assert noisy(torch.zeros(50, 2, 100), "gaussian-noise", 1.0, "CL", **ranges)[:, 0].abs().max() == 1


@pytest.mark.parametrize("bits", [4, 8])
def test_bits_flip_in_twos_complement(bits):
    weights = torch.arange(-(2 ** (bits - 1)), 2 ** (bits - 1)).float().repeat(100, 1)
    assert whole_width([weights]) == bits and whole_width([weights / 2]) is None
    assert Faults(0, bits=1).weight("w", weights, bits).equal(-weights - 1)
    flipped = (Faults(0, bits=0.1).weight("w", weights, bits).long() ^ weights.long()) & (2**bits - 1)
    assert np.bitwise_count(flipped.numpy()).mean() / bits == pytest.approx(0.1, rel=0.12)


def test_float_weights_flip_as_eight_bits_and_keep_their_value_otherwise():
    weights = torch.randn(100, 100, generator=seeds.generator(0))
    steps = (Faults(0, bits=0.001).weight("w", weights, None) - weights) / (weights.abs().max() / 127)
    assert 50 < steps.count_nonzero() < 110 and {1, 128} <= set(steps.abs().round().flatten().tolist())


def through_the_module(neuron, currents, faults):
    with with_faults(neuron, faults):
        return neuron(currents)


def through_a_graph(neuron, currents, faults):
    layers = [(Input(frames=True), ()), (Fire(neuron.neuron, len(currents)), (0,))]
    graph = Graph(tuple(Node("", *each, len(currents), currents.shape[2:]) for each in layers))
    return run(faulty_graph(graph, faults, currents), currents.transpose(0, 1))[-1]


@pytest.mark.parametrize("spikes", [through_the_module, through_a_graph])
def test_neurons_have_frozen_faults_of_the_stated_size(spikes):
    def shares(current, steps=1, tau=None, **sizes):
        fired = spikes(LIF(tau), torch.full((steps, 2, 4000), current), Faults(0, **sizes))
        assert fired[:, 0].equal(fired[:, 1])
        return float(fired[-1].mean())

    # One deviation above the mean lies above 84%.
    assert shares(1.1, thresholds=0.1) == pytest.approx(0.841, abs=0.02)
    assert shares(2.0, 3, dead=0.3) == pytest.approx(0.7, abs=0.02)
    assert shares(0.0, 3, stuck=0.3) == pytest.approx(0.3, abs=0.02)
    # The second step reaches the threshold just where τ is 2.2 or more.
    assert shares(1 / (2 - 1 / 2.2), 2, tau=2, time_constants=0.1) == pytest.approx(0.159, abs=0.02)


def test_weights_are_faulty_only_within_the_block_and_keep_their_gradient():
    model = nn.Sequential(nn.Linear(1, 4000, bias=False), LIF())
    weight, attributes = nn.init.constant_(model[0].weight, 2.0), set(vars(model[1]))
    with with_faults(model, faults_of({"mismatch": 0.1, "dead-neurons": 0.1}, 0)):
        out = model[0](torch.ones(1))
    out.sum().backward()
    assert float(out.detach().std()) == pytest.approx(0.2, rel=0.05) and weight.grad[:, 0].allclose(out / 2)
    assert model[0].weight is weight and (weight == 2).all() and set(vars(model[1])) == attributes


def test_training_has_every_condition():
    assert {name.replace("_", "-") for name in Conditions.model_fields} == set(CONDITIONS)


def test_events_need_no_eps_to_train_under_noise(tmp_path):
    x, y = torch.poisson(torch.full((4, 2, 2, 8, 8), 0.5), seeds.generator(0)), torch.arange(4) % 2
    data = {"x_train": x, "y_train": y, "x_test": x + 1, "y_test": y}
    assert spikeproof.train(tmp_path, data=data, defense="conditions", epochs=1, width=0.0625).finished


def test_each_kind_of_condition_reaches_training(tmp_path):
    def trained(name, **settings):
        return tiny.weights(tiny.train(tmp_path / name, epochs=1, defense="conditions", conditions=settings))

    results = [
        trained(name, **{name: 0.3}) for name in ("gaussian_noise", "bit_flips", "mismatch", "dead_neurons")
    ]
    plain = tiny.weights(tiny.train(tmp_path / "plain", epochs=1))
    assert plain not in results


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"conditions": {"background": 1}}, "not counts of events"),
        ({"conditions": {"dead_neurons": 0.1}, "model": "convnet"}, "own neurons"),
        ({"conditions": {"mismatch": 0.1}, "recompute": True}, "without its faults"),
        ({"defense": ["conditions", "ibp"], "model": "convnet"}, "do not reach it"),
    ],
)
def test_training_refuses_a_condition_that_would_have_no_effect(tmp_path, settings, message):
    with pytest.raises(spikeproof.InputError, match=message):
        tiny.train(tmp_path, **{"defense": "conditions", "epochs": 1, **settings})
