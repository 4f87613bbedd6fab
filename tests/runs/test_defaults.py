"""Defaults that would give a wrong figure or an unsafe model, from training to the audit of an export."""

from pathlib import Path

import numpy as np
import pytest
import torch

import spikeproof
from spikeproof import InputError
from spikeproof.opening import open_driven
from spikeproof.runs.resolve import resolve
from tests.data.writers import random_events
from tests.training import tiny

pytestmark = pytest.mark.filterwarnings("ignore:Clean accuracy")
BRIEF = ("--attacks", "fgsm", "--eps", "0.001", "--json")
EXPORTABLE = {"model": "spiking-compact", "neuron": {"reset": "hard"}, "epochs": 0}


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def pool(count=40):
    return np.random.default_rng(0).random((count, 1, 8, 8), np.float32), np.arange(count) % 2


def doubts(record):
    return [check["name"] for check in record["checks"] if not check["passed"]]


@pytest.fixture
def recordings(tmp_path):
    for number in range(12):
        events, path = random_events(number, side=8), tmp_path / f"recordings/{number % 2}/{number}.npz"
        path.parent.mkdir(parents=True, exist_ok=True)
        np.savez(path, x=events.x, y=events.y, t=events.t, p=events.p, sensor=(8, 8))
    return str(tmp_path / "recordings")


def test_events_have_no_default_eps(cli):
    np.savez("frames.npz", **tiny.frames())
    run = tiny.train("run", data="frames.npz", epochs=0)
    again = spikeproof.train("again", run.folder / "recipe.toml")
    for folder in (run.folder, again.folder):
        assert "count events" in cli("audit", folder, "--set", "bits=8", "--require-certified", "0.1").err
    for defense in ("at", "ibp", "trades"):
        with pytest.raises(InputError, match="count events"):
            resolve(None, {"data": "frames.npz", "defense": defense})
    tiny.train("given", data="frames.npz", epochs=0, eps="8/255")
    assert cli("audit", "given", "--attacks", "fgsm", "--json").json["threat"]["eps"] == 8 / 255


def test_a_run_keeps_an_eps_for_each_channel(cli):
    np.savez("frames.npz", **tiny.frames())
    tiny.train("run", data="frames.npz", epochs=1, eps="0.5:0.25", defense="trades", trades={"steps": 1})
    assert cli("audit", "run", "--attacks", "fgsm", "--json").json["threat"]["channel_eps"] == [0.5, 0.25]


def test_a_built_in_recipe_mirrors_only_what_is_known_to_allow_it(tmp_path):
    def flips(recipe, **flags):
        request = resolve(recipe, flags)
        return (request.twin() or request).recipe.augment.flip

    assert flips("certified") and flips("certified", data=tiny.images() | {"classes": ["cat", "dog", "ship"]})
    for recipe in ("certified", "certified-portable", "robust", "stod-cifar10"):
        assert not flips(recipe, data=tiny.images())
    assert not flips("certified", data=tiny.frames(), eps=1)
    (mine := tmp_path / "mine.toml").write_text("[augment]\nflip = true")
    assert flips(mine, data=tiny.images()) and flips("certified", data=tiny.images(), augment={"flip": True})


def test_a_recipe_may_depend_on_the_kind_of_data(tmp_path, recordings):
    (mine := tmp_path / "mine.toml").write_text(
        "[for.frames]\nepochs = 3\n[for.recordings]\ndataset.frames = 5"
    )
    found = [resolve(mine, {"data": data}).recipe for data in (tiny.images(), tiny.frames(), recordings)]
    assert [(recipe.epochs, recipe.dataset.frames) for recipe in found] == [(10, 4), (3, 4), (3, 5)]
    mine.write_text("[for.frame]\nepochs = 3")
    with pytest.raises(InputError, match="frames"):
        resolve(mine, {})


def test_certified_crops_recordings_only_if_they_are_pictures(recordings):
    sound = np.array([(0, 1, 1), (10, 1, 1), (90, 5, 1)], [("t", int), ("x", int), ("p", int)])
    sounds = [(sound, number % 2) for number in range(6)]
    found = [resolve("certified", {"data": data, "norm": "shift", "eps": 1}) for data in (recordings, sounds)]
    assert [(each.dataset.shape[0], each.recipe.augment.crop) for each in found] == [(32, 2), (32, 0)]


def test_shift_is_about_frames_of_equal_length(cli, recordings):
    threat = {"data": recordings, "norm": "shift", "eps": 1}
    assert resolve(None, threat).dataset.spec.binning.by == "time"
    with pytest.raises(InputError, match="binning=time"):
        resolve(None, threat | {"dataset.binning": "count"})
    tiny.train("run", data=recordings, epochs=0)
    assert "binning=time" in cli("audit", "run", "--norm", "shift", "--eps", "1").err


def test_an_export_is_audited_on_the_frames_and_the_test_samples_of_its_run(cli, recordings):
    pytest.importorskip("nir")
    dataset = {"binning": "time", "frames": 3, "split_seed": 5}
    tiny.train("run", data=recordings, dataset=dataset, **EXPORTABLE)
    assert cli("export", "run", "--out", "net.nir").status == 0
    run, export = (cli("audit", target, "--data", recordings, *BRIEF).json for target in ("run", "net.nir"))
    assert export["samples"] == 2 and export["subject"]["data_hash"] == run["subject"]["data_hash"]
    in_python = spikeproof.audit(spikeproof.load("run"), recordings, eps=0.001, attacks="fgsm").record
    assert in_python.subject.data_hash == run["subject"]["data_hash"]
    other = cli("audit", "net.nir", "--data", recordings, "--set", "dataset.binning=count", *BRIEF).json
    assert "training-samples" in doubts(other)


def test_frames_of_unknown_making_are_not_guessed_at(cli, recordings):
    frames = spikeproof.load_data(recordings, binning="time").train
    tiny.train("run", data=(frames.take(slice(None)), frames.labels), epochs=0)
    assert "dataset.binning" in cli("audit", "run", "--data", recordings, *BRIEF).err


def test_training_samples_never_pass_for_test_samples(cli):
    x, y = pool(61)
    np.savez("all.npz", x=x[:40], y=y[:40])
    tiny.train("run", data="all.npz", **EXPORTABLE)
    np.savez("all.npz", x=x[:41], y=y[:41])
    np.savez("copied.npz", x_test=x[:40], y_test=y[:40])
    for data in ("all.npz", "copied.npz"):
        assert "training-samples" in doubts(cli("audit", "run", "--data", data, *BRIEF).json)
    gated = cli(
        "audit", "run", "--data", "all.npz", "--eps", "0", "--level", "quick", "--require-certified", "0"
    )
    assert gated.status == 1 and "other samples" in gated.out

    np.savez("mixed.npz", x=np.concatenate([x[:10], x[40:]]), y=np.concatenate([y[:10], y[40:]]))
    mixed = cli("audit", "run", "--data", "mixed.npz", *BRIEF).json
    assert "training-samples" not in doubts(mixed) and mixed["sample_ids"][-21:] == list(range(10, 31))
    assert mixed["samples"] < 26 and any("left out" in note for note in mixed["notes"])


def test_a_model_in_memory_is_not_tested_on_what_its_run_trained_on():
    (x, y), module = pool(), torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 2))
    loaded = tiny.train("run", data=(x, y), epochs=0).load()
    tiny.train("own", data=(x, y), model=module, epochs=0)
    for model in (loaded, torch.nn.Sequential(loaded), module):
        with pytest.raises(InputError, match="copies of training samples"):
            spikeproof.stress(model, x, y)
    assert "training-samples" in doubts(spikeproof.audit(module, x, y, attacks="fgsm").record.model_dump())


def test_an_export_without_a_run_does_not_take_its_training_data_for_a_test_set(cli):
    pytest.importorskip("nir")
    stored = Path(__file__).parents[1] / "released/c2630bb"
    old, data = stored / "exports/hard.nir", np.load(stored / "garments.npz")
    np.savez("all.npz", x=data["x_train"], y=data["y_train"])
    np.savez("test.npz", x=data["x_test"], y=data["y_test"])
    assert cli("export", old, "--data", stored / "garments.npz", "--out", "new.nir").status == 0
    cases = [
        (old, "all.npz"),
        ("new.nir", "all.npz"),
        (old, stored / "garments.npz"),
        ("new.nir", "test.npz"),
    ]
    leaks = [bool(open_driven(target, data=data)[1].dataset.leak) for target, data in cases]
    assert leaks == [True, True, False, False]


def test_copies_of_the_datas_own_training_samples_are_left_out_for_any_model():
    (x, y), model = pool(), torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 2))
    result = spikeproof.audit(model, ((x[:22], y[:22]), (x[20:], y[20:])), attacks="fgsm")
    assert result.adversarial.index.tolist() == list(range(2, 20))


def test_a_loaded_randomized_run_draws_from_the_system_unless_it_gets_a_seed(tmp_path):
    run, data = tiny.train("run", encoder="rate", epochs=0), tiny.images()
    x = data["x_test"]

    def spikes(**seed):
        return spikeproof.load(run, **seed).layers.encoder(x)

    assert not torch.equal(spikes(), spikes()) and torch.equal(spikes(seed=1), spikes(seed=1))
    first, second = (
        spikeproof.audit(run.load(), x, data["y_test"], attacks="fgsm", draws=1) for _ in range(2)
    )
    assert first.record.fingerprint == second.record.fingerprint
    assert np.array_equal(first.adversarial.x, second.adversarial.x)


def test_predict_reads_arrays_as_training_did(cli):
    last = {key: value.movedim(1, -1) if key[0] == "x" else value for key, value in tiny.frames().items()}
    dark = {key: (value * 255).byte() if key[0] == "x" else value for key, value in tiny.images().items()}
    cases = {
        "last": (last, {"axes": "CHWT"}, last["x_test"][0], tiny.frames()["x_test"][:1]),
        "dark": (dark, {}, torch.ones(8, 8, dtype=torch.uint8), torch.full((1, 1, 8, 8), 1 / 255)),
    }
    for name, (data, dataset, stored, meant) in cases.items():
        run = tiny.train(name, data=data, dataset=dataset, epochs=1)
        np.save("sample.npy", stored)
        (found,) = cli("predict", name, "sample.npy", "--json").json["predictions"]
        torch.testing.assert_close(torch.tensor([found["probabilities"]]), run.load()(meant).softmax(1))


def test_renamed_classes_reach_the_stored_run_and_audit():
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 3))
    for names in (["ant", "bee", "cat"], ["fly", "gnat", "hen"]):
        data = tiny.images() | {"classes": names}
        assert tiny.train("run", data=data, epochs=0).facts.classes == names
        result = spikeproof.audit(model, data, attacks="fgsm", out="audit")
        assert result.record.subject.classes == spikeproof.load_audit("audit").record.subject.classes == names
