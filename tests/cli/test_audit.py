"""`spikeproof audit` on a run folder and on a user's factory."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import spikeproof
from tests.auditing.toys import Tricked, blobs, exactly_robust, linear, trained
from tests.training import tiny

FACTORY = "tests.auditing.toys:trained"
USER_ATTACKS = """
import torch

def corner(target, x, y, threat, *, reach: float = 1.0):
    print("attacking")
    slope = target.gradient(x, lambda logits: -logits.gather(1, y[:, None])[:, 0] + logits.sum(1) / 2)
    return (x + reach * threat.eps * slope.gradient.sign()).clamp(0, 1)

def forgets_to_return(target, x, y, threat):
    pass

def crashes(target, x, y, threat):
    return x[9999]

def takes_too_little(x):
    return x
"""


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    (x, y), (x_test, y_test) = blobs(400, 0), blobs(40, 1)
    grown = [images.repeat_interleave(2, 2).repeat_interleave(2, 3) for images in (x, x_test)]
    np.savez(folder / "data.npz", x_train=grown[0], y_train=y, x_test=grown[1], y_test=y_test)
    recipe = {"data": str(folder / "data.npz"), "width": 0.25, "epochs": 4, "eps": 0.05, "batch_size": 32}
    spikeproof.train(folder / "stod", model="spiking-convnet", defense="stod", **recipe)
    spikeproof.train(folder / "twin", model="convnet", norm="l2", **{**recipe, "eps": 0.5})
    return folder


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    x, y = blobs(40, 1)
    np.savez("test.npz", x=x, y=y)
    (tmp_path / "mine.py").write_text(USER_ATTACKS)
    if "page" not in request.node.name:
        request.getfixturevalue("blank_pages")


def test_a_run_gets_a_record_a_page_and_inputs_that_score_the_headline(runs, cli, tmp_path):
    printed = cli("audit", runs / "stod", "--level", "quick", "--samples", 20, "--out", "a", "--json").json
    record, saved = json.loads((tmp_path / "a/audit.json").read_text()), np.load("a/adversarial.npz")
    assert printed == {**record, "folder": "a"} and "<html" in (tmp_path / "a/report.html").read_text()
    assert record["threat"] == {"norm": "linf", "eps": 0.05} and set(record["literature"]) == {"fgsm", "pgd7"}
    assert record["trusted"] and record["spiking_layers"]["swapped"] == 3 and record["kernel"] == "numba"
    assert (tmp_path / "a" / record["subject"]["run"]).resolve() == (runs / "stod").resolve()
    clean = np.load(runs / "data.npz")["x_test"][saved["index"]]
    assert np.bincount(saved["y"]).tolist() == [5] * 4 and np.abs(saved["x"] - clean).max() <= 0.05 + 1e-6
    right = spikeproof.load(runs / "stod")(torch.from_numpy(saved["x"])).argmax(1).numpy() == saved["y"]
    assert right.mean() == record["robust"]["accuracy"] < record["clean"]["accuracy"]


def test_named_attacks_each_see_every_sample_and_unbounded_ones_stay_apart(runs, cli):
    named = ["pgd(steps=3,step_size=4/255)", "fgsm(gradient=model)", "pgd(source=source)", "pgd(source=twin)"]
    options = ["--gradient", "rga", "--source", runs / "twin", "--set", "stod.kernels=false", "--json"]
    record = cli("audit", runs / "stod", "--attacks", ",".join([*named, "deepfool(steps=5)"]), *options).json
    attacks, right = record["attacks"], round(40 * record["clean"]["accuracy"])
    assert [attack["name"] for attack in attacks] == named and {attack["attacked"] for attack in attacks} == {
        right
    }
    assert [attack["gradient"] for attack in attacks[:2]] == ["rga", None] and attacks[0][
        "backward"
    ] == 3 * right
    assert record["robust"]["accuracy"] == (right - sum(attack["added"] for attack in attacks)) / 40
    assert record["unbounded"][0]["broken"] > 0 and record["folder"].startswith("audits")
    assert record["subject"]["settings"] == {"stod.kernels": "False"}


def test_a_runs_eps_is_the_default_only_under_its_own_norm(runs, cli):
    audit = ["audit", runs / "twin", "--attacks", "fgsm", "--samples", 4, "--json"]
    assert cli(*audit).json["threat"] == {"norm": "l2", "eps": 0.5}
    assert cli(*audit, "--norm", "linf").json["threat"] == {"norm": "linf", "eps": 8 / 255}


def test_require_gates_on_the_interval_and_on_trust(cli):
    audit = ["audit", FACTORY, "--data", "test.npz", "--eps", "0.04", "--out", "a", "--level", "quick"]
    robust = cli(*audit, "--json").json["robust"]
    assert cli(*audit, "--require", robust["low"] - 0.01).status == 0
    assert cli(*audit, "--require", robust["low"] + 0.01).status == 1
    weak = ["audit", FACTORY, "--data", "test.npz", "--eps", "0.1", "--attacks", "random(queries=1)"]
    gated = cli(*weak, "--require", 0)
    assert cli(*weak).status == 0 and gated.status == 1 and "NOT TRUSTED" in gated.out


def binary_linear():
    return linear(2)[0]


def test_a_users_attack_counts_only_within_the_budget(cli):
    model, x, y = linear(2)
    np.savez("linear.npz", x=x, y=y)
    audit = ["audit", "tests.cli.test_audit:binary_linear", "--data", "linear.npz", "--eps", 0.03, "--json"]
    record = cli(*audit, "--attacks", "mine.py:corner,mine.py:corner(reach=3)").json
    fair, cheating = record["attacks"]
    assert (
        record["robust"]["accuracy"] == fair["accuracy"] == int(exactly_robust(model, x, y, 0.03).sum()) / 60
    )
    assert (cheating["rejected"], cheating["broken"]) == (60, 0)


def test_a_users_own_inputs_are_checked_and_counted(cli):
    audit = ["audit", FACTORY, "--data", "test.npz", "--eps", 0.08, "--json"]
    strong = cli(*audit, "--attacks", "pgd", "--out", "a").json
    saved = np.load("a/adversarial.npz")
    x, fooled = (
        saved["x"].copy(),
        np.flatnonzero((saved["prediction"] != saved["y"]) & (saved["prediction_clean"] == saved["y"])),
    )
    x[fooled[0]] = 1 - x[fooled[0]]
    np.savez("own.npz", x=x[::-1], index=saved["index"][::-1])
    supplied = cli(*audit, "--attacks", "random(queries=1)", "--adversarial", "own.npz").json["attacks"][-1]
    assert (supplied["rejected"], supplied["broken"]) == (1, strong["attacks"][0]["broken"] - 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nowhere"], "neither a run folder, a .nir file nor a factory"),
        ([FACTORY], "--data"),
        ([FACTORY, "--data", "test.npz", "--eps", 8], "8/255"),
        ([FACTORY, "--data", "test.npz", "--require", 30], "0.3"),
        ([FACTORY, "--data", "test.npz", "--out", "mine.py"], "is a file"),
        ([FACTORY, "--data", "test.npz", "--set", "stod.kernels=false"], "run folder"),
        ([FACTORY, "--data", "test.npz", "--adversarial", "mine.py"], "mine.py is truncated or corrupt"),
        ([FACTORY, "--data", "test.npz", "--adversarial", "gone.npy"], "Cannot read"),
        ([FACTORY, "--data", "test.npz", "--norm", "l2", "--eps", "1e39"], "limit is 1e+12"),
        ([FACTORY, "--data", "test.npz", "--batch-size", 10**21], "batch_size"),
        ([FACTORY, "--data", "test.npz", "--minutes", 0], "minutes"),
        ([FACTORY, "--data", "test.npz", "--range", "0,0.5"], "outside the range"),
        ([FACTORY, "--data", "test.npz", "--samples", 10**21], "samples"),
        ([FACTORY, "--data", "test.npz", "--attacks", "pgd(steps=1000000000)"], "at most 1,000,000"),
        ([FACTORY, "--data", "test.npz", "--attacks", "square(queries=1000000000)"], "at most 1,000,000"),
        ([FACTORY, "--data", "test.npz", "--attacks", "pgd(step_size=1e39)"], "at most"),
        ([FACTORY, "--data", "test.npz", "--attacks", "pgd(gradient=triangle:1e200)"], "below 1e+12"),
        ([FACTORY, "--data", "test.npz", "--attacks", "mine.py:forgets_to_return"], "NoneType"),
        (
            [FACTORY, "--data", "test.npz", "--attacks", "mine.py:takes_too_little"],
            "attack(target, x, y, threat)",
        ),
        ([FACTORY, "--data", "test.npz", "--attacks", "mine.py:crashes"], "line 13 with IndexError"),
        (["RUN", "--data", "test.npz"], "Use data that matches"),
        (["RUN", "--out", "RUN"], "holds a training run"),
        (["RUN", "--weights", "mine.py"], "has its weights"),
    ],
)
def test_bad_input_exits_with_2(arguments, message, runs, cli):
    outcome = cli("audit", *(runs / "stod" if argument == "RUN" else argument for argument in arguments))
    assert outcome.status == 2 and message in outcome.err and not outcome.out


def test_the_validation_split_is_what_training_held_out(cli, tmp_path):
    np.savez(data := tmp_path / "data.npz", **tiny.images(count=60))
    run = tiny.train(tmp_path / "run", data=str(data), validation=0.3)
    command = ["audit", run.folder, "--attacks", "fgsm", "--out", tmp_path / "audit", "--split"]
    found = cli(*command, "validation", "--json").json
    assert found["samples"] == run.facts.validation_samples == 18
    assert found["clean"]["accuracy"] == pytest.approx(run.metrics[-1].accuracy)
    assert found["subject"]["data"].endswith("(validation)")
    assert "not what" in cli(*command, "validation", "--data", "fashion-mini").err
    assert cli(*command, "train").status == 2
    assert "dataset.size" in cli(*command, "validation", "--set", "dataset.size=8").err


def test_a_run_holds_out_what_the_run_that_it_starts_from_did(cli, tmp_path):
    np.savez(data := tmp_path / "data.npz", **tiny.images(count=60))
    first = tiny.train(tmp_path / "first", data=str(data), validation=0.2, train_samples=30)
    same = tiny.train(tmp_path / "same", data=str(data), init=first.folder, epochs=0)
    assert torch.equal(same.validation().test.rows, first.validation().test.rows)
    other = tiny.train(tmp_path / "other", data=str(data), init=first.folder, epochs=0, validation=0.5)
    assert "trained on some" in cli("audit", other.folder, "--split", "validation").err


@pytest.mark.parametrize("with_data", [False, True])
def test_a_setting_that_would_audit_training_samples_is_refused(cli, tmp_path, with_data):
    pool = tiny.images(count=60)
    np.savez(data := tmp_path / "pool.npz", x=pool["x_train"], y=pool["y_train"])
    run = tiny.train(tmp_path / "run", data=str(data), epochs=0)
    command = ["audit", run.folder, "--attacks", "fgsm", *(["--data", data] if with_data else []), "--set"]
    refused = cli(*command, "dataset.split_seed=1")
    assert refused.status == 2 and "trained on" in refused.err and "dataset.split_seed" in refused.err
    assert cli(*command, "dataset.workers=0", "--json").json["samples"] == 6


def test_test_samples_that_the_weights_may_have_seen_need_data_and_cost_the_trust(cli, tmp_path):
    pool = tiny.images(count=60)
    np.savez(data := tmp_path / "pool.npz", x=pool["x_train"], y=pool["y_train"])
    first = tiny.train(tmp_path / "first", data=str(data), epochs=0)
    run = first
    for name in ("second", "third"):
        run = tiny.train(
            tmp_path / name, data=str(data), epochs=0, init=run.folder, dataset={"split_seed": 1}
        )
    refused = cli("audit", run.folder)
    assert refused.status == 2 and "first, which split pool.npz otherwise" in refused.err
    assert "trained on some of its test samples" in run.dataset(data).leak
    np.savez(data, x=pool["x_train"][1:], y=pool["y_train"][1:])
    assert "has changed since" in cli("audit", first.folder).err
    assert "may hold training samples" in first.dataset(data).leak


def test_the_summary_counts_the_spiking_layers_and_gives_the_notes_of_every_eps(cli):
    audit = ["audit", FACTORY, "--arg", "spiking=true", "--data", "test.npz", "--eps", "0.01,0.5"]
    printed = cli(*audit, "--attacks", "mine.py:corner(reach=30)").out
    assert "Spiking layers: 1 found, 1 reached." in printed and "broke the budget" in printed


def test_an_adversarial_file_past_the_size_limit_is_refused_unread(cli):
    with Path("huge.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(
            file, {"descr": "<f4", "fortran_order": False, "shape": (10**12, 1, 6, 6)}
        )
    outcome = cli("audit", FACTORY, "--data", "test.npz", "--adversarial", "huge.npy")
    assert outcome.status == 2 and "limit" in outcome.err


def greedy():
    """A model that asks for more memory than there is, but only for a gradient on a whole batch."""
    return Tricked(trained(), lambda x: x + torch.empty(1 << 60)[0] if x.requires_grad and len(x) > 20 else x)


def test_running_out_of_memory_on_a_cpu_advises_a_smaller_batch(cli):
    outcome = cli("audit", "tests.cli.test_audit:greedy", "--data", "test.npz", "--attacks", "fgsm")
    assert outcome.status == 2 and "smaller --batch-size" in outcome.err


@pytest.mark.parametrize("room", [100, 9_000, 12_000])
def test_a_full_disk_stops_the_audit_which_goes_on_once_there_is_room(cli, room):
    resource = pytest.importorskip("resource")
    audit = ["audit", FACTORY, "--data", "test.npz", "--eps", 0.08, "--attacks", "fgsm", "--json", "--out"]
    expected, limits = cli(*audit, "roomy").json, resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        outcome = cli(*audit, "tight")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert outcome.status == 2 and "too large" in outcome.err
    assert cli(*audit, "tight").json["robust"] == expected["robust"]
