"""Starting from other weights."""

import pytest
import torch

import spikeproof
from spikeproof import InputError
from spikeproof.runs.resolve import resolve
from tests.training import tiny


def test_a_run_of_the_same_model_hands_on_its_settings(tmp_path):
    source = tiny.train(tmp_path / "source", epochs=1, steps=2, neuron={"tau": "none", "initial": 0.5})
    copy = spikeproof.train(tmp_path / "copy", data=tiny.images(), init=source, epochs=0)
    x = tiny.images()["x_test"]
    assert torch.equal(copy.load()(x), source.load()(x))
    changed = resolve(None, {"data": tiny.images(), "init": source, "steps": 3}).recipe
    assert (changed.steps, changed.neuron.tau) == (3, "none")


def test_a_twin_named_by_its_recipe_is_converted_like_one_named_by_its_run():
    request = resolve(None, {"data": tiny.images(32), "model": "spiking-vgg11", "init": "robust-twin"})
    assert (request.recipe.neuron.tau, request.recipe.neuron.initial) == ("none", 0.5)
    assert request.twin().recipe.model == "vgg11"


@pytest.mark.parametrize("settings", [{"model": "sew-resnet18"}, {"twin": {"width": 0.5}}])
def test_a_twin_that_cannot_fit_is_refused_before_it_is_trained(tmp_path, settings):
    with pytest.raises(InputError, match="cannot start"):
        tiny.train(tmp_path / "run", recipe="robust", **settings)
    assert not (tmp_path / "run").exists()


def test_a_twin_with_random_weights_is_refused(tmp_path):
    twin = tiny.train(tmp_path / "twin", model="convnet", defense="pni", epochs=0)
    with pytest.raises(InputError, match="random"):
        tiny.train(tmp_path / "run", init=twin)


def test_a_run_named_after_a_recipe_is_used_and_not_trained_again(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.train("robust-twin", recipe="robust-twin", epochs=0)
    run = tiny.train("run", recipe="robust", init="robust-twin", epochs=0)
    assert not (run.folder / "references").exists()


def test_a_kill_while_the_twin_trains_resumes_bit_for_bit(tmp_path):
    settings = {"recipe": "robust", "twin": {"epochs": 2, "batch_size": 8}, "epochs": 1, "steps": 2}
    for step in (4, 5):  # In the twin's second epoch, and then in the fine-tuning.
        with tiny.killed_at(step):
            tiny.train(tmp_path / "killed", **settings)
    resumed, whole = (tiny.train(tmp_path / name, **settings) for name in ("killed", "whole"))
    assert tiny.weights(resumed) == tiny.weights(whole)


def test_a_run_is_not_taken_for_one_that_starts_from_newer_weights(tmp_path):
    tiny.train(tmp_path / "run", init=tiny.train(tmp_path / "source", epochs=0), epochs=0)
    source = tiny.train(tmp_path / "source", epochs=0, seed=1, overwrite=True)
    with pytest.raises(InputError, match="init is other weights"):
        tiny.train(tmp_path / "run", init=source, epochs=0)


def test_overwrite_never_removes_the_weights_that_the_run_starts_from(tmp_path):
    before = tiny.weights(run := tiny.train(tmp_path, epochs=0))
    with pytest.raises(InputError, match="starts from"):
        tiny.train(tmp_path, init=run, overwrite=True)
    assert tiny.weights(run) == before


def test_a_twin_may_start_from_its_own_recipe():
    data = {"data": tiny.images(32)}
    third = resolve("cifar10-robust-4", data).twin()
    second = third.twin()
    first = second.twin()
    assert second.recipe.deciding_keys() == resolve("cifar10-twin", data).recipe.deciding_keys()
    assert first.recipe.deciding_keys() == resolve("cifar10-pretrain", data).recipe.deciding_keys()
    assert first.twin() is None and third.recipe.deciding_keys() != second.recipe.deciding_keys()
