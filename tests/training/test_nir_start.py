"""A NIR file as the weights to start from."""

from operator import itemgetter

import nir
import numpy as np
import pytest
import torch
from PIL import Image

import spikeproof
from spikeproof import InputError
from spikeproof.graph.nir.network import load_nir
from spikeproof.nn.modes import batch_norms
from spikeproof.runs.run import Run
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


@pytest.mark.parametrize("settings", CASES.values(), ids=CASES)
def test_other_neurons_alone_get_a_warning(tmp_path, settings, recwarn):
    file, settings = export_of(tmp_path, **settings), settings | {"epochs": 0}
    tiny.train(tmp_path / "same", **settings, init=file)
    assert not [each for each in recwarn if "neurons" in str(each.message)]
    with pytest.warns(UserWarning, match=r"differ in leak factor \([\d.]+ in the file, 0.75 here\)\."):
        tiny.train(
            tmp_path / "other", **settings | {"neuron": settings.get("neuron", {}) | {"tau": 4}}, init=file
        )


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"steps": 8}, r"steps \(4 in the file, 8 here\)"),
        ({"neuron": COUNTING | {"reset": "hard"}}, "hard reset"),
        ({"neuron": COUNTING | {"initial": 0}}, r"initial share \(0.5 in the file, 0 here\)"),
    ],
)
def test_the_warning_names_the_setting(tmp_path, change, named):
    file = export_of(tmp_path, **CASES["floats"], epochs=0)
    with pytest.warns(UserWarning, match=named):
        tiny.train(tmp_path / "run", **CASES["floats"] | change, init=file, epochs=0)


@pytest.fixture
def unsplit(tmp_path, monkeypatch, cli):
    """The run `source` and its export, on data that came without a split."""
    monkeypatch.chdir(tmp_path)
    np.savez("data.npz", x=tiny.images()["x_train"], y=tiny.images()["y_train"])
    tiny.train("source", **CASES["floats"], data="data.npz", dataset={"split_seed": 5}, epochs=0)
    cli("export", "source", "--out", "source.nir")
    return CASES["floats"] | {"data": "data.npz", "dataset": {"split_seed": 5}, "epochs": 0}


def test_a_split_that_would_test_on_the_files_training_samples_is_refused(unsplit):
    with pytest.raises(InputError, match="split_seed=5"):
        tiny.train("run", **unsplit | {"dataset": {}}, init="source.nir")
    assert tiny.train("run", **unsplit, init="source.nir").facts.hashes == Run("source").facts.hashes


def test_samples_of_another_shape_are_refused(unsplit):
    with pytest.raises(InputError, match=r"takes samples of \[1, 8, 8\]"):
        tiny.train("run", **CASES["floats"], data=tiny.images(12), init="source.nir")


def test_a_bias_that_differs_by_position_is_refused(unsplit, cli):
    cli("export", "source.nir", "--data", "data.npz", "--out", "again.nir")
    with pytest.raises(InputError, match="straight from its run"):
        tiny.train("run", **unsplit, init="again.nir")


@pytest.mark.parametrize("init", ["source", "source.nir"])
def test_classes_in_another_order_get_a_warning(tmp_path, monkeypatch, cli, init):
    monkeypatch.chdir(tmp_path)
    for number, (image, label) in enumerate(
        zip(*itemgetter("x_train", "y_train")(tiny.images()), strict=True)
    ):
        (folder := tmp_path / "data" / "abc"[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image[0].mul(255).byte().numpy()).save(folder / f"{number}.png")
    settings = CASES["floats"] | {"data": "data", "epochs": 0}
    tiny.train("source", **settings, dataset={"classes": ["c", "a", "b"]})
    cli("export", "source", "--out", "source.nir")
    with pytest.warns(UserWarning, match="another order"):
        tiny.train("run", **settings, init=init)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"model": "spiking-compact", "width": 0.25}, "Conv 2×1×4×4.*Conv 4×1×4×4"),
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


def test_a_bias_is_refused_only_where_the_file_has_one_and_the_model_none(tmp_path):
    spikes = {key: value[:, 0].round() if key[0] == "x" else value for key, value in tiny.images().items()}
    shared = {"data": spikes, "dataset": {"axes": "TF"}, "epochs": 0}
    fixed = shared | {"model": "spiking-fixed", "width": 1 / 32}
    tiny.train(tmp_path / "run", **fixed, init=export_of(tmp_path / "fixed", **fixed))
    with pytest.raises(InputError, match="a bias in a layer where the model has none"):
        tiny.train(tmp_path / "other", **fixed, init=export_of(tmp_path, **shared, model="spiking-mlp"))


def test_a_file_of_another_library_is_refused(tmp_path):
    graph = nir.read(export_of(tmp_path, **CASES["floats"], epochs=0))
    graph.metadata = {}
    nir.write(tmp_path / "foreign.nir", graph)
    with pytest.raises(InputError, match="how its neurons are stepped"):
        tiny.train(tmp_path / "run", **CASES["floats"], init=tmp_path / "foreign.nir")
