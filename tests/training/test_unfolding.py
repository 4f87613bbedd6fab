"""A NIR file as the weights to start from."""

import nir
import pytest
import torch

import spikeproof
from spikeproof import InputError
from spikeproof.graph.nir.network import load_nir
from spikeproof.nn.modes import batch_norms
from tests.graph.exchange.networks import exported
from tests.training import tiny

COUNTING = {"tau": "none", "initial": 0.5}
CASES = {
    "floats": {"model": "spiking-compact", "neuron": COUNTING},
    "whole numbers": {"model": "spiking-compact", "neuron": COUNTING, "bits": 8},
    "a leak and pooling": {"model": "spiking-convnet", "neuron": {"threshold": 0.5}},
    "events": {"model": "spiking-convnet", "neuron": COUNTING, "bits": 8, "data": tiny.frames()},
    "no bias": {"model": "spiking-speck", "data": tiny.frames(), "width": 1.0, "epochs": 0},
}


def export_of(folder, **settings):
    network = tiny.train(folder / "source", **settings).load()
    exported(network, settings.get("data", tiny.images())["x_test"], folder / "source.nir")
    return folder / "source.nir"


@pytest.mark.parametrize("settings", CASES.values(), ids=CASES)
def test_the_model_gives_the_logits_of_the_file(tmp_path, settings):
    file = export_of(tmp_path, **settings)
    run = tiny.train(tmp_path / "run", **settings | {"bits": "none", "epochs": 0}, init=file, seed=1)
    x = settings.get("data", tiny.images())["x_train"].mul(255).round().div(255)
    x[::2, ..., 2:] = 0  # A barely trained network gives similar inputs the same answer.
    expected = load_nir(file)(x).float()
    assert expected.std(0).max() > 0.01
    torch.testing.assert_close(run.load()(x), expected, atol=1e-3, rtol=0)


def test_batch_norm_starts_with_the_statistics_that_training_will_find(tmp_path):
    file = export_of(tmp_path, **CASES["floats"])
    run = tiny.train(tmp_path / "run", **CASES["floats"], init=file, epochs=0, validation=0.01)
    model, x = run.load(), tiny.images()["x_train"]
    stem = batch_norms(model)[0]
    variance, stem.momentum = stem.running_var.clone(), 1.0
    model.train()(x)
    torch.testing.assert_close(stem.running_var, variance, atol=0, rtol=0.3)


def test_other_neurons_get_a_warning(tmp_path):
    file = export_of(tmp_path, **CASES["floats"], epochs=6)
    with pytest.warns(UserWarning, match="gives the file's class for only"):
        tiny.train(tmp_path / "run", model="spiking-compact", neuron={"tau": 1.1}, init=file, epochs=0)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"model": "spiking-compact", "width": 0.25}, r"Its weights are \[\[2, 1, 4, 4\].*\[\[4, 1, 4, 4\]"),
        ({"model": "sew-resnet18"}, "no branches"),
        ({"model": "convnet"}, "cannot start this model"),
        ({"model": torch.nn.Flatten()}, "only a built-in model"),
    ],
)
def test_a_model_that_does_not_fit_is_refused(tmp_path, settings, reason):
    file = export_of(tmp_path, **CASES["floats"], epochs=0)
    with pytest.raises(InputError, match=reason):
        spikeproof.train(tmp_path / "run", data=tiny.images(), init=file, **settings)
    assert not (tmp_path / "run").exists()


def test_a_file_of_another_library_is_refused(tmp_path):
    graph = nir.read(export_of(tmp_path, **CASES["floats"], epochs=0))
    graph.metadata = {}
    nir.write(tmp_path / "foreign.nir", graph)
    with pytest.raises(InputError, match="how its neurons are stepped"):
        tiny.train(tmp_path / "run", **CASES["floats"], init=tmp_path / "foreign.nir")
