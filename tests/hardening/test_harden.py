import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import spikeproof
from spikeproof.adapters.driving import drive
from spikeproof.attacks.threat import Threat
from spikeproof.errors import InputError
from spikeproof.hardening.method import choose
from spikeproof.nn import LIF
from spikeproof.opening import open_driven
from spikeproof.records.hardening import read_hardening
from tests.adapters.hand_made import Stateful
from tests.adapters.kit import library
from tests.graph.bounds.networks import Stack
from tests.hardening import networks
from tests.hardening.networks import BY_STEP, WithOurNeurons, hand_made, seeded
from tests.training import tiny

pytestmark = pytest.mark.filterwarnings("ignore:Clean accuracy is no better")

SMALL = {"batch_size": 8, "validation": 0.25}
QUICK = {"attacks": "fgsm", "samples": 6}


@pytest.fixture(autouse=True)
def _pages_only_from_the_command(request):
    if "cli" not in request.fixturenames:
        request.getfixturevalue("blank_pages")


def harden(model, out, **changes):
    arguments = {"data": tiny.images(), "eps": 0.05, "epochs": 2, "settings": SMALL, **QUICK}
    return spikeproof.harden(model, out=out, **arguments | changes)


def test_the_command_gives_back_the_checkpoints_own_keys(cli, tmp_path):
    weights = {f"module.{key}": value for key, value in seeded(lambda: hand_made(12)).state_dict().items()}
    averaged = {key: 2 * value for key, value in weights.items()}
    torch.save({"epoch": 7, "net": weights, "ema": averaged}, original := tmp_path / "best.pt")
    before = original.read_bytes()
    np.savez(tmp_path / "data.npz", **tiny.images())
    model = f"{networks.__file__}:hand_made", "--arg", "hidden=12", "--loop", "audit", "--steps", 3
    done = cli(
        *(
            "harden",
            *model,
            "--weights",
            original,
            "--data",
            tmp_path / "data.npz",
            "--eps",
            0.05,
            "--epochs",
            2,
        ),
        *("--level", "quick", "--samples", 3, "--set", "batch_size=8", "--out", out := tmp_path / "out"),
    )
    assert done.status == 0, done.err
    stored = torch.load(out / "weights.pt", weights_only=True)
    assert (list(stored), list(stored["net"]), stored["epoch"]) == (["epoch", "net"], list(weights), 7)
    assert not stored["net"]["module.1.weight"].equal(weights["module.1.weight"])
    assert stored["net"]["module.2.num_batches_tracked"] > 0 and original.read_bytes() == before
    best = json.loads((out / "before" / "audit.json").read_text())["gradient"]
    assert re.search(r"Trained adversarially \(at\), which (cost|gained) \d", done.out) and best in done.out
    assert f'surrogate = "{best.partition(",")[0]}"' in (out / "run" / "recipe.toml").read_text()
    assert "leaves out what would be out of date or needs pickled code: ema" in done.out
    assert all(word in (out / "report.html").read_text() for word in ("Before", "After", "of clean accuracy"))


def test_bounds_are_the_default_where_they_cover_the_model_and_a_module_is_left_as_it_was(tmp_path):
    model = seeded(WithOurNeurons).train()
    state, attributes = {key: value.clone() for key, value in model.state_dict().items()}, set(vars(model))
    result = harden(model, tmp_path, epochs=25, eps=0.02)
    assert (result.outcome.method, result.outcome.defense) == ("bounds", ["ibp"])
    assert (
        result.after.certified.accuracy >= 0.5
        and result.after.robust.accuracy > result.before.robust.accuracy
    )
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert model.training and set(vars(model)) == attributes and model.head.weight.grad is None
    model.load_state_dict(torch.load(result.weights, weights_only=True))
    x, y = (torch.from_numpy(each) for each in (result.after.adversarial.x_clean, result.after.adversarial.y))
    assert spikeproof.certify(model, x, y, 0.02).tolist() == result.after.adversarial.certified.tolist()


@pytest.mark.parametrize(("norm", "method"), [("shift", "bounds"), ("l0", "adversarial")])
def test_a_network_is_hardened_on_event_frames(tmp_path, norm, method):
    model = seeded(lambda: Stack(torch.nn.Flatten(), torch.nn.Linear(128, 8), LIF(), torch.nn.Linear(8, 3)))
    attack = {"shift": "retime(steps=1)", "l0": "sda(queries=10)"}[norm]
    result = harden(model, tmp_path, data=tiny.frames(), eps=1, norm=norm, attacks=attack)
    assert (result.outcome.method, result.outcome.threat.norm) == (method, norm)
    hardened = torch.load(result.weights, weights_only=True)
    assert not any(hardened[key].equal(value) for key, value in model.state_dict().items())


def test_a_killed_hardening_resumes_to_the_same_weights_and_another_is_refused(tmp_path):
    model = seeded(hand_made)
    whole = harden(model, tmp_path / "whole", **BY_STEP)
    with tiny.killed_at(4):
        harden(model, out := tmp_path / "killed", **BY_STEP)
    with tiny.counted_steps() as steps:
        resumed = harden(model, out, **BY_STEP)
        harden(model, out, **BY_STEP)
    assert len(steps) == 3  # There are six, and three were checkpointed.
    torch.testing.assert_close(torch.load(resumed.weights), torch.load(whole.weights), rtol=0, atol=0)
    model[1].bias.data += 1
    for _ in range(2):  # Without its first audit, the folder still knows where it started.
        with pytest.raises(InputError, match="--overwrite"):
            harden(model, out, **BY_STEP)
        shutil.rmtree(out / "before")
    replaced = torch.load(harden(model, out, overwrite=True, **BY_STEP).weights)
    assert not replaced["1.bias"].equal(torch.load(whole.weights)["1.bias"])


def test_so_does_one_through_bounds_whose_leak_is_learnt(tmp_path):
    neuron = library("spikingjelly.activation_based.neuron").ParametricLIFNode()
    model = seeded(lambda: nn.Sequential(nn.Flatten(), nn.Linear(64, 16), neuron, nn.Linear(16, 3)))
    whole = harden(model, tmp_path / "whole", **BY_STEP)
    with tiny.killed_at(4):
        harden(model, tmp_path / "killed", **BY_STEP)
    resumed = harden(model, tmp_path / "killed", **BY_STEP)
    torch.testing.assert_close(torch.load(resumed.weights), torch.load(whole.weights), rtol=0, atol=0)


def test_neither_the_checkpoint_nor_its_hardened_form_is_tested_on_its_training_data(tmp_path):
    torch.save(seeded(hand_made).state_dict(), original := tmp_path / "best.pt")
    factory, data = f"{networks.__file__}:hand_made", (tiny.images()["x_train"], tiny.images()["y_train"])
    result = harden(factory, tmp_path / "out", weights=original, data=data, epochs=1, **BY_STEP)
    assert not result.before.trusted and not result.after.trusted
    assert any("has no test set" in note for note in result.outcome.notes)
    assert (
        "copies of training"
        in open_driven(factory, weights=result.weights, data=data, **BY_STEP)[1].dataset.leak
    )


def test_a_buffer_that_training_replaces_is_put_back(tmp_path):
    class Counting(WithOurNeurons):
        def forward(self, x):
            if self.training:
                self.passes = self.passes + 1
            return super().forward(x)

    (model := Counting()).register_buffer("passes", torch.zeros(()))
    result = harden(model, tmp_path, defense="at", epochs=1)
    assert torch.load(result.weights)["passes"] > 0 == model.passes


def test_a_run_keeps_its_neurons_and_its_held_out_samples(tmp_path):
    run = tiny.train(tmp_path / "plain", model="spiking-compact", neuron={"reset": "hard"}, epochs=1)
    result = harden(run, tmp_path / "out", settings={"batch_size": 8}, eps=None)
    hardened = type(run)(result.folder / "run")
    assert hardened.recipe.defense == ["ibp"] and result.outcome.threat.eps == run.recipe.eps
    assert (hardened.recipe.neuron, hardened.recipe.validation) == (run.recipe.neuron, run.recipe.validation)
    assert torch.load(result.weights).keys() == run.load().state_dict().keys()


def test_outputs_that_are_spikes_are_scaled_up_in_the_loss():
    def scale(model, **flags):
        driven = drive(model, tiny.images()["x_train"], **BY_STEP, **flags)
        return choose(driven, Threat("linf", 0.1), "at").settings["logit_scale"]

    spiking = seeded(hand_made).append(Stateful())
    spiking[4].bias.data[0] = 5
    assert (scale(spiking), scale(spiking, reduce="sum"), scale(seeded(hand_made))) == (8, 2.7, None)


def test_no_file_of_the_users_is_replaced(tmp_path):
    torch.save(seeded(hand_made).state_dict(), original := tmp_path / "weights.pt")
    before = original.read_bytes()
    with pytest.raises(InputError, match="which it starts from"):
        harden(f"{networks.__file__}:hand_made", tmp_path, weights=original, overwrite=True, **BY_STEP)
    with pytest.raises(InputError, match="would be lost"):
        harden(hand_made(), tmp_path, overwrite=True, **BY_STEP)
    assert original.read_bytes() == before and list(tmp_path.iterdir()) == [original]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data": None}, "needs data"),
        ({"data": {key: tiny.images()[key] for key in ("x_test", "y_test")}}, "only test samples"),
        ({"settings": {"learning_rat": 1}}, "learning_rate"),
        ({"defense": "ibp"}, "no bounds"),
        ({"layout": "TN"}, "Give one of the two"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(tmp_path, changes, message):
    model = hand_made()
    with pytest.raises(InputError, match=message):
        harden(model, tmp_path / "out", **BY_STEP | changes)
    assert not (tmp_path / "out").exists()


def test_a_stored_record_opens():
    outcome = read_hardening(Path(__file__).parent / "format-1").outcome
    assert (outcome.method, outcome.before.robust.accuracy, outcome.after.robust.accuracy) == (
        "adversarial",
        0,
        0.68,
    )
    assert "cost 4.7 points of clean accuracy" in outcome.sentences[0]
