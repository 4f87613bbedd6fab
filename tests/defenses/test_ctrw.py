import pytest
import torch
from torch import nn

import spikeproof
from spikeproof.defenses.ctrw import Ctrw
from spikeproof.errors import InputError
from spikeproof.nn import RandomWeight
from spikeproof.nn.random import seeded_draws
from spikeproof.runs.resolve import resolve
from tests.training import tiny
from tests.training.cases import ON_IMAGES

# An untrained spiking network can be too quiet for the default surrogate to pass any gradient.
WIDE_SURROGATE = {"surrogate": "arctan:2"}
DERIVED = {"eps_r": 0.9, "alpha": 1.0, "eps_y": 0.3, "beta": 1.0, "formula": "corrected"}


@pytest.mark.parametrize("name", ON_IMAGES)
def test_it_fits_every_model_at_the_input_and_further_in(name):
    x = tiny.images(32)["x_train"][:2]
    for position in ("input", "stem", "stage2"):
        model = spikeproof.build(
            name, shape=(1, 32, 32), classes=3, width=1 / 32, steps=2, neuron=WIDE_SURROGATE
        )
        *_, readout = (layer for layer in model.modules() if isinstance(layer, nn.Linear))
        nn.init.eye_(readout.weight)  # one model starts it at zero
        Ctrw(position=position).modify(model)
        before = model.positions[model.positions.index("ctrw") - 1]
        assert before == ("normalize" if position == "input" else position)
        assert not torch.equal(model.output_of("ctrw", x), model.output_of("ctrw", x))
        model(x)[0, 0].backward()
        assert model.layers.ctrw.deviation.grad.any() and model.layers.ctrw.mean.grad.any()


def test_both_bounds_hold_after_updates_that_would_break_them(tmp_path):
    def deviation(name, **bounds):
        run = tiny.train(tmp_path / name, model="convnet", defense="ctrw", learning_rate=0.5, ctrw=bounds)
        return run.load().layers.ctrw.deviation.detach()

    assert deviation("free", floor=0).min() < 0.99
    held = deviation("held", floor=0.99, ceiling=1.0)
    assert held.min() == pytest.approx(0.99) and held.mean() <= 1 + 1e-6 and held.max() > 1


def test_with_stod_the_regularizer_sees_no_noise_and_steps_can_differ(tmp_path):
    model = tiny.train(tmp_path, defense="ctrw,stod", ctrw={"per_step": True}).load()
    assert model.positions[2:5] == ["stod", "ctrw", "stem"]
    x = tiny.images()["x_test"] + 0.001
    weights = model.output_of("ctrw", x) / model.output_of("stod", x)
    assert not torch.allclose(weights[0], weights[1], atol=0.1)


@pytest.mark.parametrize(("draws", "in_attack"), [("fixed", 1), ("fresh", 10)])
def test_ten_attack_steps_come_before_an_update_on_another_draw(tmp_path, monkeypatch, draws, in_attack):
    seen, real = [], RandomWeight.sample

    def sample(layer, *count):
        weight = real(layer, *count)
        if torch.is_grad_enabled():
            seen.append(float(weight.detach().sum()))
        return weight

    monkeypatch.setattr(RandomWeight, "sample", sample)
    tiny.train(tmp_path, model="convnet", defense="ctrw,at", epochs=1, batch_size=64, at={"draws": draws})
    assert len(seen) == 11 and len(set(seen[:10])) == in_attack and seen[10] not in seen[:10]


def test_derived_bounds_follow_training_are_stored_and_resume_exactly(tmp_path):
    settings = {"model": "convnet", "defense": "ctrw", "ctrw": DERIVED, "learning_rate": 0.05}
    start = tiny.train(tmp_path / "start", **settings, epochs=0).load().layers.ctrw
    run = tiny.train(tmp_path / "whole", **settings)
    layer = run.load().layers.ctrw
    assert layer.floor != start.floor and layer.ceiling != start.ceiling
    assert layer.floor <= layer.deviation.min() and layer.deviation.mean() <= layer.ceiling + 1e-6
    with tiny.killed_at(5):
        tiny.train(tmp_path / "killed", **settings)
    assert tiny.weights(tiny.train(tmp_path / "killed", **settings)) == tiny.weights(run)


def test_bounds_that_cross_during_training_warn_and_keep_the_floor(tmp_path, monkeypatch):
    ceilings = iter([5.0, 0.1])
    monkeypatch.setattr("spikeproof.defenses.ctrw.derived_ceiling", lambda *_: next(ceilings))
    with pytest.warns(UserWarning, match=r"crossed.*0\.6667.*0\.1 "):
        run = tiny.train(tmp_path, defense="ctrw", ctrw={"eps_y": 1, "beta": 1, "formula": "corrected"})
    assert run.finished and run.load().layers.ctrw.deviation.unique().tolist() == pytest.approx(
        [2 / 3], abs=1e-5
    )


def test_the_printed_formulas_come_with_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="As printed"):
        run = tiny.train(tmp_path, defense="ctrw", epochs=0, ctrw={"eps_r": 0.5, "alpha": -1})
    assert run.load().layers.ctrw.floor == pytest.approx(0.5 / 64, rel=1e-3)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        (["floor=2.5"], ["cross", "floor of 2.5", "at most 2 "]),
        (["ceiling=0.5"], ["cross", "0.6667", "0.5"]),
        (["eps_r=0.1", "alpha=0", "formula=corrected"], ["floor of 3 (eps_r = 0.1", "at most 2 "]),
        (["eps_y=1e-6", "beta=2"], ["cross", "0.6667", "eps_y = 1e-06, beta = 2"]),
        (["position=stage3"], ["'stage3'", "input, stem, stage1, stage2"]),
        (["position=head"], ["'head'"]),
        (["per_step=true"], ["per_step", "only one"]),
        (["eps_r=0.5"], ["both eps_r and alpha"]),
        (["ceiling=3", "eps_y=1", "beta=1"], ["Found ceiling, eps_y, beta"]),
        (["eps_r=0.5", "alpha=1"], ["alpha is 1", "corrected"]),
    ],
)
def test_bad_settings_are_refused_before_training(cli, tmp_path, settings, named):
    flags = [flag for setting in settings for flag in ("--set", f"ctrw.{setting}")]
    small = ["--model", "convnet", "--set", "width=0.125", "--set", "train_samples=40"]
    outcome = cli("train", "--defense", "ctrw", *small, *flags, "--out", tmp_path)
    assert outcome.status == 2 and all(part in " ".join(outcome.err.split()) for part in named), outcome.err
    assert {path.stem for path in tmp_path.glob("*.safetensors")} <= {"trained-on"}


def test_a_users_own_layer_is_kept_within_its_own_bounds(tmp_path):
    def network(*front):
        return nn.Sequential(*front, nn.Flatten(), nn.Linear(64, 3))

    model = network(RandomWeight((1, 8, 8), floor=1.0))
    spikeproof.train(tmp_path / "a", data=tiny.images(), model=model, defense="ctrw", epochs=1)
    assert model[0].deviation.min() == 1 < model[0].deviation.max()
    with pytest.raises(InputError, match="constructor"):
        spikeproof.train(tmp_path / "b", data=tiny.images(), model=model, defense=Ctrw(floor=0.1))
    with pytest.raises(InputError, match=r"Put a spikeproof\.nn\.RandomWeight"):
        spikeproof.train(tmp_path / "c", data=tiny.images(), model=network(), defense="ctrw")


def test_recomputed_activations_see_the_same_draw():
    model, x = spikeproof.build("resnet20", shape=(1, 8, 8), classes=3, width=0.25), tiny.images()["x_test"]
    Ctrw(position="stage1").modify(model)
    gradients = []
    for model.recompute in (False, True):
        with seeded_draws(model, 1):
            gradients.append(torch.autograd.grad(model(x).square().sum(), model.layers.ctrw.deviation))
    torch.testing.assert_close(*gradients)


def test_the_papers_recipe():
    recipe = resolve("ctrw-cifar10", {"data": tiny.images()}).recipe
    assert (recipe.model, recipe.defense, recipe.eps) == ("resnet18", ["ctrw", "at"], 8 / 255)
    assert [recipe.epochs * milestone for milestone in recipe.milestones] == [100, 150]
    assert recipe.defense_settings["ctrw"]["floor"] * 3072 == pytest.approx(2048)
    assert resolve("ctrw-cifar10", {"data": tiny.images(), "defense": "ctrw"}).recipe.defense == ["ctrw"]
