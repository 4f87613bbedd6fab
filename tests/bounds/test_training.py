import contextlib

import pytest
import torch

import spikeproof
from spikeproof.attacks.threat import Threat
from spikeproof.bounds.arithmetic import EXACT
from spikeproof.bounds.training import training_margins
from spikeproof.models.graph import walk
from spikeproof.nn.backend import reference_kernels
from spikeproof.nn.kernels import cpu
from tests.bounds.networks import NEURONS, bounds
from tests.training import tiny

THREAT = Threat("linf", 0.003)


def setting(name, frames, neuron):
    shape = (*frames, 2, 8, 12)
    model = spikeproof.build(name, shape=shape, classes=3, width=0.3, steps=3, neuron=NEURONS[neuron])
    generator = torch.Generator().manual_seed(0)
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm1d | torch.nn.BatchNorm2d):
            torch.nn.init.uniform_(layer.weight, -0.5, 0.5, generator=generator)
    return model, torch.rand(5, *shape, generator=generator), torch.arange(5) % 3


@pytest.mark.parametrize("rates", [False, True])
@pytest.mark.parametrize(("frames", "neuron"), [((), "counting"), ((3,), "counting-scaled")])
def test_the_kernel_matches_the_reference(frames, neuron, rates, monkeypatch):
    model, x, y = setting("spiking-compact", frames, neuron)
    graph, results = walk(model, x), []
    for path in (contextlib.nullcontext, reference_kernels):
        with path():
            found = training_margins(graph.current(), x, y, THREAT, rates)
        results.append((found, torch.autograd.grad(found.sin().sum(), [*model.parameters()])))
        monkeypatch.setattr(cpu, "count", None)
    assert all(gradient.any() for gradient in results[0][1])
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("neuron", ["counting", "leaky"])
def test_training_sees_the_bounds_of_the_model_that_it_leaves(neuron, monkeypatch):
    monkeypatch.setattr("spikeproof.bounds.training.MOMENTUM", 1.0)
    model, x, y = setting("spiking-convnet", (), neuron)
    trained_on = training_margins(walk(model, x).current(), x, y, THREAT)
    torch.testing.assert_close(trained_on, bounds(model.eval(), x, y, THREAT, EXACT).float())


def test_a_model_without_bounds_is_refused(tmp_path):
    with pytest.raises(spikeproof.InputError, match=r"ibp needs bounds for every layer.*random at inference"):
        tiny.train(tmp_path, defense="ibp", encoder="rate")


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"defense": "ibp", "norm": "l2"}, "and not l2"),
        ({"defense": "ibp", "norm": "l0"}, "may take any count"),
        ({"defense": "at", "norm": "l0"}, "no attack to train with"),
        ({"defense": "hire", "norm": "shift"}, "adds noise"),
        ({"defense": "ibp", "norm": "shift", "data": tiny.images()}, "holds none"),
    ],
)
def test_a_threat_that_cannot_be_trained_against_is_refused(settings, reason, tmp_path):
    with pytest.raises(spikeproof.InputError, match=reason):
        tiny.train(tmp_path / "run", **{"data": tiny.frames(), "eps": 1, **settings})
    assert not (tmp_path / "run").exists()
