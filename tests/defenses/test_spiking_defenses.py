"""The spiking defenses inside real networks and real runs."""

import pytest
import torch
from torch.testing import assert_close

import spikeproof
from spikeproof.defenses.base import Step
from spikeproof.defenses.catalog import DEFENSES
from spikeproof.defenses.hosnn import mean_membranes
from spikeproof.nn import swap_gradient
from spikeproof.nn.backend import kernel_name, reference_kernels
from spikeproof.nn.gradients import RULES
from spikeproof.nn.random import seeded_draws
from spikeproof.runs.resolve import resolve
from spikeproof.runs.run import Run
from spikeproof.training.api import training_splits
from tests.defenses.garments import accuracy_after_training
from tests.training import tiny

RIVALS = ["hire", "rat", "dlif", "hosnn", "feel", "stog", "sr"]
VARIANTS = {"dlif": {}, "hosnn": {}, "feel": {}, "stog": {"start": 0.7}, "hire": {"learn_neurons": True}}


def with_variant(name):
    model = spikeproof.build("spiking-convnet", shape=(1, 8, 8), classes=3, width=0.25, neuron={"tau": 2})
    DEFENSES[name](**VARIANTS[name]).modify(model)
    return model


def logits_and_gradient(model):
    x = tiny.images()["x_train"].clone().requires_grad_()
    with seeded_draws(model, 0):
        logits = model(x)
    return logits.detach(), torch.autograd.grad(logits[:, 0].sum(), x)[0]


def four_frames():
    return {key: torch.cat([x, x[:, :1]], 1) if key[0] == "x" else x for key, x in tiny.frames().items()}


@pytest.mark.parametrize("name", RIVALS)
def test_it_learns_real_images(name, tmp_path):
    """Chance is a tenth."""
    assert accuracy_after_training(tmp_path, defense=name) > 0.3


@pytest.mark.parametrize("name", VARIANTS)
def test_every_gradient_rule_reaches_every_variant_and_leaves_the_logits(name):
    model, sizes = with_variant(name), set()
    expected, _ = logits_and_gradient(model)
    for rule in RULES:
        with swap_gradient(model, rule):
            logits, gradient = logits_and_gradient(model)
        assert torch.equal(logits, expected) and gradient.isfinite().all() and gradient.any()
        sizes.add(float(gradient.norm()))
    assert len(sizes) == len(RULES)


@pytest.mark.parametrize("name", VARIANTS)
def test_the_backward_pass_is_the_derivative_of_the_forward_pass(name, monkeypatch):
    """With the surrogate's integral for a spike, finite differences must give the gradient: nothing is cut."""
    neuron = with_variant(name).layers.stage2[0].activation.double()
    currents = torch.randn(4, 1, 32, 2, 2, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    monkeypatch.setattr("spikeproof.nn.neuron.spike", lambda distance, _: torch.sigmoid(4 * distance))
    with seeded_draws(neuron, 0, hold=True):
        assert torch.autograd.gradcheck(neuron, currents.requires_grad_(), fast_mode=True)


@pytest.mark.parametrize("name", ["dlif", "stog"])
def test_gains_and_gates_keep_the_fused_kernel(name, monkeypatch):
    model = with_variant(name)
    with reference_kernels():
        expected = logits_and_gradient(model)
    monkeypatch.setattr(spikeproof.nn.LIF, "_integrate", None)
    assert kernel_name(model, "cpu") == "numba"
    assert_close(logits_and_gradient(model), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["hosnn", "feel"])
def test_moving_thresholds_and_leaks_say_that_they_run_the_plain_loop(name):
    assert kernel_name(with_variant(name), "cpu") == "reference"


@pytest.mark.parametrize("name", RIVALS)
def test_recomputing_changes_nothing_with_accumulation_on_event_frames(name, tmp_path):
    settings = {"data": four_frames(), "eps": 8 / 255, "defense": f"{name},at", "accumulate": 2, "epochs": 1}
    kept, recomputed = (tiny.train(tmp_path / str(on), **settings, recompute=on) for on in (False, True))
    assert_close(recomputed.load().state_dict(), kept.load().state_dict())


@pytest.mark.parametrize("defense", ["stod,dlif,rat,sr", "stog,hire,sr,at", "stod,hosnn", "stod,feel"])
def test_combinations_train_a_residual_network_in_bfloat16(defense, tmp_path):
    run = tiny.train(
        tmp_path, model="spiking-wrn16", width=0.0625, defense=defense, epochs=1, precision="bfloat16"
    )
    assert 0 < run.metrics[0].loss < 20


def test_table_8s_attack_is_the_default_beside_a_rival_and_follows_epsilon():
    def reach(**settings):
        request = resolve(None, {"data": tiny.images(), "defense": "stog,at", **settings})
        x, model = torch.full((1, 2), 0.5), torch.nn.Linear(2, 2)
        step = Step(model, x, x, torch.tensor([0]), request.threat, torch.Generator())
        return (DEFENSES["at"](**request.recipe.defense_settings["at"]).craft(step) - x).abs().min().item()

    assert [reach(eps="8/255"), reach(eps=0.1), reach(at={"eps": 0.2})] == pytest.approx(
        [2 / 255, 0.025, 0.2], 1e-4
    )


def test_hosnn_trains_its_reference_unless_it_is_given_one(tmp_path):
    own = tiny.train(tmp_path / "own", defense="hosnn", hosnn={"reference_epochs": 1})
    folder = own.folder / "references" / "reference"
    assert len(Run(folder).metrics) == 1
    training, _ = training_splits(resolve(None, {"data": tiny.images()}))
    expected = mean_membranes(spikeproof.load(folder), training.batches([torch.arange(len(training))]))
    assert_close({name: own.load().get_submodule(name).signature for name in expected}, expected)

    given = tiny.train(tmp_path / "given", defense="hosnn", hosnn={"reference": str(folder)})
    assert tiny.weights(given) == tiny.weights(own) and not (given.folder / "references").exists()


@pytest.mark.parametrize(
    "other", [{"steps": 2}, {"width": 0.25}, {"model": "convnet"}, {"data": tiny.images(9)}]
)
def test_hosnn_refuses_a_reference_of_another_layout(other, tmp_path):
    reference = tiny.train(tmp_path / "reference", epochs=0, **other)
    with pytest.raises(spikeproof.InputError, match="not laid out as this model's"):
        tiny.train(tmp_path / "run", defense="hosnn", hosnn={"reference": str(reference.folder)})


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        *[({"defense": name, "model": "convnet"}, "ReLU network has none") for name in VARIANTS],
        ({"defense": "dlif,feel"}, "a neuron of its own"),
        ({"defense": "hire,stog", "hire": {"learn_neurons": True}}, "one kind of neuron"),
        ({"defense": "hire,stod"}, "part of the time steps"),
        ({"defense": "hire", "steps": 3}, "2 equal periods, and T is 3"),
        ({"defense": "feel", "encoder": "rate"}, "an encoder itself"),
        ({"defense": "feel", "feel": {"radii": [4, 2]}}, "2 values, and T is 4"),
    ],
)
def test_what_makes_no_sense_is_refused_before_training(settings, reason, tmp_path):
    with pytest.raises(spikeproof.InputError, match=reason):
        tiny.train(tmp_path / "run", **settings)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("name", "shape"),
    [("dlif", (3, 2, 8, 8)), ("feel", (1, 2, 8, 8)), ("hosnn", (3, 2, 8, 8)), ("stog", (4, 2, 9, 9))],
)
def test_inputs_that_the_parameters_do_not_cover_are_refused(name, shape):
    model = spikeproof.build("spiking-convnet", shape=(4, 2, 8, 8), classes=3, width=0.125)
    DEFENSES[name]().modify(model)
    with pytest.raises(spikeproof.InputError, match="number of frames"):
        model(torch.rand(2, *shape))
