import json
import math
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch

import spikeproof
from spikeproof import InputError
from spikeproof.nn.backend import reference_kernels
from spikeproof.nn.kernels import processor
from spikeproof.records.folders import working_in
from spikeproof.runs.recipe import RECIPES, Recipe
from spikeproof.runs.resolve import resolve
from spikeproof.runs.run import Run
from spikeproof.training.optimizers import rate_factor
from tests.training import tiny

SMALL = ["--epochs", "1", "--set", "width=0.125", "--set", "batch_size=8"]


@pytest.fixture
def npz(tmp_path):
    np.savez(tmp_path / "garments.npz", **tiny.images())
    return tmp_path / "garments.npz"


def snapshot(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_run_folder_holds_what_the_manual_says(cli, npz, tmp_path):
    printed = cli("train", "--data", npz, *SMALL, "--out", tmp_path / "run", "--json").json
    (line,) = map(json.loads, (tmp_path / "run/metrics.jsonl").read_text().splitlines())
    assert line.keys() == {"format", "epoch", "loss", "accuracy", "gtc", "seconds"}
    assert printed["accuracy"] == line["accuracy"]
    assert (printed["train_samples"], printed["validation_samples"]) == (21, 3)
    assert snapshot(tmp_path / "run").keys() - {".lock"} == {
        "trained-on.safetensors",
        "recipe.toml",
        "run.json",
        "model.safetensors",
        "metrics.jsonl",
    }


def test_a_stored_recipe_reproduces_its_run(npz, tmp_path):
    first = tiny.train(tmp_path / "a", data=npz, defense="at,stod", seed=3)
    again = spikeproof.train(tmp_path / "b", first.folder / "recipe.toml", device="cpu")
    other = spikeproof.train(tmp_path / "c", first.folder / "recipe.toml", device="cpu", seed=4)
    assert tiny.weights(again) == tiny.weights(first) != tiny.weights(other)


def test_test_data_has_no_effect_on_training(tmp_path):
    scrambled = {**tiny.images(), "x_test": 1 - tiny.images()["x_test"]}
    assert tiny.weights(tiny.train(tmp_path / "a")) == tiny.weights(
        tiny.train(tmp_path / "b", data=scrambled)
    )


def test_the_callers_state_is_left_alone(tmp_path):
    state, threads = torch.get_rng_state(), torch.get_num_threads()
    with torch.no_grad():
        spikeproof.load(tiny.train(tmp_path, defense="at"))
        assert not torch.is_grad_enabled()
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.get_num_threads() == threads


def test_a_process_killed_outright_resumes_bit_for_bit(cli, npz, tmp_path):
    command = ["train", "--data", str(npz), *SMALL, "--defense", "stod,at", "--epochs", "25", "--out"]
    child = subprocess.Popen([sys.executable, "-m", "spikeproof", *command, tmp_path / "killed"])
    while not (tmp_path / "killed/metrics.jsonl").exists() and child.poll() is None:
        time.sleep(0.005)
    child.kill()
    child.wait()
    assert "Resuming" in cli(*command, tmp_path / "killed").err
    cli(*command, tmp_path / "whole")
    assert tiny.weights(Run(tmp_path / "killed")) == tiny.weights(Run(tmp_path / "whole"))


def test_a_kill_at_the_very_end_leaves_no_checkpoint_after_the_next_start(tmp_path):
    tiny.train(tmp_path, epochs=0)
    (tmp_path / "checkpoint.safetensors").touch()
    tiny.train(tmp_path, epochs=0)
    assert not (tmp_path / "checkpoint.safetensors").exists()


def test_running_out_of_memory_names_the_remedies(tmp_path):
    class Greedy(spikeproof.Defense):
        def craft(self, step):
            raise torch.OutOfMemoryError

    with pytest.raises(InputError, match=r"out of memory.*accumulate"):
        tiny.train(tmp_path, defense=Greedy)


def test_a_model_refuses_bytes_and_arrays():
    model = spikeproof.build("convnet", shape=(1, 8, 8), classes=3, width=0.125)
    for x in (torch.zeros(1, 1, 8, 8, dtype=torch.uint8), np.zeros((1, 1, 8, 8))):
        with pytest.raises(InputError, match="This model takes"):
            model(x)
    with pytest.raises(InputError, match="Expected shape"):
        spikeproof.build("convnet", shape=28, classes=3)


def test_a_finished_run_is_not_touched_and_another_is_refused(tmp_path):
    tiny.train(tmp_path)
    before = snapshot(tmp_path)
    tiny.train(tmp_path)
    with pytest.raises(InputError, match=r"another run: seed is 0 there and 1 here.*--overwrite"):
        tiny.train(tmp_path, seed=1)
    with pytest.raises(InputError, match="different samples"):
        tiny.train(tmp_path, data=tiny.images(count=30))
    with pytest.raises(InputError, match="Unknown defense"):
        tiny.train(tmp_path, defense="stodd", overwrite=True)
    assert snapshot(tmp_path) == before
    assert tiny.train(tmp_path, seed=1, overwrite=True).recipe.seed == 1


@pytest.mark.parametrize("name", ["recipe.toml", "model.safetensors", "run.json"])
def test_a_strangers_file_is_never_replaced(tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(InputError):
        tiny.train(tmp_path, overwrite=True)
    assert (tmp_path / name).read_text() == "mine"


def test_two_processes_cannot_share_a_folder(tmp_path):
    with working_in(tmp_path), pytest.raises(InputError, match="Another process"):
        tiny.train(tmp_path)


def test_a_non_finite_loss_stops_the_run_and_keeps_the_last_good_weights(tmp_path):
    class Poison(spikeproof.Defense):
        def loss(self, step, loss):
            return loss * math.nan if step.epoch == 2 else loss

    with pytest.raises(InputError, match=r"non-finite.*checkpoint is kept"):
        tiny.train(tmp_path, defense=Poison)
    with pytest.warns(UserWarning, match="1 of its 2 epochs"):
        model = spikeproof.load(tmp_path, code=Poison)
    assert all(parameter.isfinite().all() for parameter in model.parameters())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--model", "spiking-convnt"], "Did you mean 'spiking-convnet'"),
        (["--defense", "sotd"], "Did you mean 'stod'"),
        (["--defense", "at,at"], "listed twice"),
        (["--defense", "none,at"], "cannot be combined"),
        (["--set", "epoch=3"], "Did you mean 'epochs'"),
        (["--set", "neuron.tua=3"], "Did you mean 'tau'"),
        (["--set", "neuron.surrogate=sigmod"], "sigmoid"),
        (["--set", "eps=8"], "8/255"),
        (["--set", "learning_rate=nan"], "finite"),
        (["--model", "convnet", "--set", "model.width=0.5"], "as in width = 0.5"),
        (["--set", "data.size=16"], "as in dataset.size"),
        (["--defense", "at", "--set", "defense.steps=3"], "as in at.steps"),
        (["--set", "norm=l2"], "Under l2 give eps"),
        (["--set", "epochs"], "KEY=VALUE"),
        (["--set", "stod.patch=2"], "not among the defenses"),
        (["--set", "accumulate=8"], "Raise batch_size"),
        (["--defense", "at", "--set", "at.eps=8"], "8/255"),
        (["--defense", "stod", "--set", "stod.pach=2"], "Did you mean 'patch'"),
        (["--defense", "stod", "--model", "convnet"], "ReLU network has none"),
        (["--defense", "stod", "--set", "steps=5", "--set", "stod.patch=2"], "allows only 4"),
        (["--model", "spiking-vgg11"], "at least 32×32"),
        (["--init", "nowhere"], "neither a run folder nor"),
        (["--device", "abacus"], "Unknown device"),
        (["robsut"], "Unknown recipe"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(cli, npz, tmp_path, flags, message):
    outcome = cli("train", "--data", npz, *SMALL, *flags, "--out", tmp_path / "run")
    assert outcome.status == 2
    assert message in outcome.err
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_recipe_reads_the_same_however_it_was_saved(tmp_path, encoding):
    text = 'defense = "stod, at"\r\neps = "4/255"\r\n[at]\r\nsteps = 3\r\n'
    (tmp_path / "recipe.toml").write_bytes(text.encode(encoding))
    recipe = resolve(tmp_path / "recipe.toml", {"data": tiny.images()}).recipe
    assert (recipe.defense, recipe.eps, recipe.defense_settings["at"]["steps"]) == (
        ["stod", "at"],
        4 / 255,
        3,
    )


@pytest.mark.parametrize(("text", "message"), [("", "is empty"), ("epochs =\u00a03", r"epochs =\\xa03")])
def test_a_recipe_that_cannot_be_read_shows_the_cause(tmp_path, text, message):
    (tmp_path / "recipe.toml").write_text(text, encoding="utf-8")
    with pytest.raises(InputError, match=message):
        resolve(tmp_path / "recipe.toml", {})


def test_settings_after_training_take_effect_or_are_refused(tmp_path):
    run = tiny.train(tmp_path / "run", epochs=0)
    with pytest.raises(InputError, match=r"eps has no effect.*--eps"):
        run.load(eps=0.2)
    np.savez(tmp_path / "test.npz", x=tiny.images()["x_test"], y=tiny.images()["y_test"])
    assert run.recipe_with({"dataset.skip_bad": True}).dataset.skip_bad
    with pytest.raises(InputError, match="Did you mean 'skip_bad'"):
        run.dataset(tmp_path / "test.npz", {"dataset.skipbad": True})


def test_a_run_that_resumes_on_another_kernel_records_both(tmp_path):
    with reference_kernels(), tiny.killed_at(2):
        tiny.train(tmp_path, epochs=1)
    facts = tiny.train(tmp_path, epochs=1).facts
    assert (facts.kernel, facts.device) == ("reference, numba", "cpu")


def test_epsilon_defaults_to_the_data_sets():
    assert resolve(None, {"data": "fashion-mini"}).recipe.eps == 0.1
    assert resolve(None, {"data": tiny.images()}).recipe.eps == 8 / 255


@pytest.mark.parametrize("name", RECIPES)
def test_every_built_in_recipe_resolves(name):
    data = tiny.frames() if "dvs" in name or name == "speck" else tiny.images()
    spikes = {key: part.flatten(2) if key[0] == "x" else part for key, part in tiny.frames().items()}
    given = {"data": spikes, "dataset.axes": "TF"} if name == "touch" else {"data": data}
    assert resolve(name, given | {"steps": 3}).recipe.steps == 3


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [("cosine", [1, 0.8536, 0.5, 0.1464]), ("linear", [1, 0.75, 0.5, 0.25]), ("steps", [1, 1, 0.1, 0.01])],
)
def test_schedules(schedule, expected):
    recipe = Recipe(schedule=schedule, warmup=0)
    assert [rate_factor(recipe, step, 4) for step in range(4)] == pytest.approx(expected, abs=1e-4)


def test_init_starts_from_a_run_or_a_wrapped_checkpoint(tmp_path):
    source = tiny.train(tmp_path / "source")
    state = source.load().state_dict()
    torch.save({"net": {f"module.{key}": value for key, value in state.items()}}, tmp_path / "w.pt")
    for number, init in enumerate([source.folder, tmp_path / "w.pt"]):
        started = tiny.train(tmp_path / str(number), init=init, defense="stod", epochs=0, seed=9).load()
        assert all(torch.equal(started.state_dict()[key], value) for key, value in state.items())
    with pytest.raises(InputError, match=r"of another shape: layers\.head"):
        tiny.train(tmp_path / "wide", init=source.folder, width=0.25)


def test_a_pickle_is_never_executed(tmp_path):
    class Trap:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    torch.save({"state_dict": Trap()}, tmp_path / "w.pt")
    with pytest.raises(InputError):
        tiny.train(tmp_path / "run", init=tmp_path / "w.pt")
    assert not (tmp_path / "ran").exists()


def test_recomputing_activations_changes_nothing(tmp_path):
    settings = {"encoder": "rate", "defense": "stod"}
    kept, recomputed = (
        tiny.train(tmp_path / str(flag), recompute=flag, **settings) for flag in (False, True)
    )
    assert tiny.weights(kept) == tiny.weights(recomputed)


def linear():
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 3))


def test_accumulation_gives_the_whole_batchs_gradient(tmp_path):
    whole, pieces = (tiny.train(tmp_path / str(n), model=linear, accumulate=n).load(linear) for n in (1, 2))
    torch.testing.assert_close(whole.state_dict(), pieces.state_dict())


def test_a_processor_without_bfloat16_trains_in_float32_and_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(processor, "multiplies_bfloat16", lambda: False)
    with pytest.warns(UserWarning, match="trains in float32"):
        run = tiny.train(tmp_path / "asked", precision="bfloat16", epochs=1)
    assert run.facts.precision == "float32" and run.facts.products
    assert tiny.weights(run) == tiny.weights(tiny.train(tmp_path / "plain", epochs=1))


def test_bfloat16_trains_through_an_inner_attack(tmp_path, monkeypatch):
    monkeypatch.setattr(processor, "multiplies_bfloat16", lambda: True)
    start, end = (
        tiny.train(tmp_path / str(n), precision="bfloat16", defense="stod,at", weight_decay=0, epochs=n)
        for n in (0, 1)
    )
    assert end.facts.precision == "bfloat16"
    assert not any(map(torch.equal, start.load().parameters(), end.load().parameters()))


def test_tensorboard_gets_each_epoch(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    run = tiny.train(tmp_path, tensorboard=True)
    logged = events.EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("loss")
    assert [event.value for event in logged] == pytest.approx([line.loss for line in run.metrics])


def test_data_without_a_split_is_never_tested_on_its_training_part(tmp_path):
    np.savez(tmp_path / "all.npz", x=tiny.images()["x_train"], y=tiny.images()["y_train"])
    run = tiny.train(tmp_path / "run", data=tmp_path / "all.npz")
    moved = shutil.move(tmp_path / "all.npz", tmp_path / "moved.npz")
    assert len(run.dataset(moved).test) == 24 - run.facts.train_samples - run.facts.validation_samples


def test_predict_agrees_with_the_loaded_model(cli, tmp_path):
    run, x = tiny.train(tmp_path / "run"), tiny.images()["x_test"]
    np.save(tmp_path / "x.npy", x)
    printed = cli("predict", run.folder, tmp_path / "x.npy", "--json").json["predictions"]
    torch.testing.assert_close(torch.tensor([p["probabilities"] for p in printed]), run.load()(x).softmax(1))


def test_predict_is_seeded_and_averages_draws(cli, tmp_path):
    run = tiny.train(tmp_path / "run", encoder="rate", epochs=20)
    np.save(tmp_path / "x.npy", tiny.images()["x_test"])

    def probabilities(seed, draws):
        printed = cli(
            "predict", run.folder, tmp_path / "x.npy", "--seed", seed, "--draws", draws, "--json"
        ).json
        return torch.tensor([p["probabilities"] for p in printed["predictions"]])

    assert torch.equal(probabilities(0, 1), probabilities(0, 1))
    single, averaged = ((probabilities(0, draws) - probabilities(1, draws)).norm() for draws in (1, 64))
    assert averaged < single / 3


def test_smoothed_labels_move_the_loss_in_proportion(tmp_path):
    plain, some, twice = (
        tiny.train(tmp_path / str(share), epochs=1, learning_rate=0, label_smoothing=share).metrics[0].loss
        for share in (None, 0.25, 0.5)
    )
    assert some != pytest.approx(plain, abs=1e-4)
    assert twice - some == pytest.approx(some - plain, abs=1e-5)
