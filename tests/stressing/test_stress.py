import csv
import json
import runpy
from pathlib import Path
from statistics import NormalDist

import numpy as np
import pytest
import torch
from torch import nn

import spikeproof
from spikeproof import seeds
from tests.reporting.audits import make_audit, plot_titles

STORED = Path(__file__).parents[1] / "released/c2630bb"
# Class 1 where the first pixel is above 0.5.
MODEL = """
import torch
def build():
    layer = torch.nn.Linear(4, 2)
    layer.load_state_dict({"weight": torch.tensor([[0.0] * 4, [1, 0, 0, 0]]), "bias": torch.tensor([0.5, 0])})
    return torch.nn.Sequential(torch.nn.Flatten(), layer)
"""
COMMAND = ("stress", "pixel.py:build", "--data", "pixels.npz", "--out", "out")
NEURONS = ["threshold-mismatch=0.9", "mismatch=0.9", "dead-neurons=1", "stuck-neurons=1"]


@pytest.fixture(autouse=True)
def _project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("pixel.py").write_text(MODEL)
    y = np.arange(400) % 2
    np.savez(
        "pixels.npz", x=np.ones((400, 1, 2, 2), "f") * (0.4 + 0.2 * y.astype("f"))[:, None, None, None], y=y
    )


def test_a_known_accuracy_lies_in_the_interval_and_the_rest_is_explained(cli):
    record = cli(*COMMAND, "--repeats", 3, "--json").json
    assert set(record["conditions"]) == {"gaussian-noise", "weight-noise", "bit-flips"}
    assert "not counts" in record["left_out"]["background"] and "No spiking" in record["left_out"]["mismatch"]
    for point in record["conditions"]["gaussian-noise"]["points"]:
        truth = NormalDist().cdf(0.1 / point["strength"])
        assert point["low"] <= truth <= point["high"] < point["low"] + 0.13 and len(point["devices"]) == 30
    page = Path("out/report.html").read_text(encoding="utf-8")
    assert plot_titles(page) == list(record["conditions"]) and "Left out" in page and "worst" not in page
    assert json.loads(Path("out/stress.json").read_text())["conditions"] == record["conditions"]


@pytest.mark.parametrize(
    ("required", "status"),
    [
        ("0.7", 0),
        ("0.84", 1),
        ("gaussian-noise=0.03:0.97", 0),
        ("gaussian-noise=0.3:0.7", 1),
        ("mismatch:0", 1),
    ],
)
def test_a_requirement_is_of_the_intervals_lower_end(cli, required, status, blank_pages):
    outcome = cli(*COMMAND, "--condition", "gaussian-noise=0.1", "--require", required)
    assert outcome.status == status and ("not met" in outcome.out) == bool(status)


def test_a_bare_requirement_is_of_the_highest_strength_that_was_named(cli):
    outcome = cli(*COMMAND, "--condition", "gaussian-noise=0.1,0.3", "--require", "0.7")
    assert outcome.status == 1 and "under gaussian-noise=0.3" in outcome.out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--condition gausian-noise", "Did you mean 'gaussian-noise'"),
        ("--condition bit-flips=2", "up to 1"),
        ("--condition bit-flips=nan", "Expected a number"),
        ("--condition background", "not counts of events"),
        ("--require 80", "fraction from 0 to 1"),
        ("--require bit-flips=0.8", "background=1:0.8"),
    ],
)
def test_bad_input_is_explained_and_writes_nothing(cli, arguments, message):
    outcome = cli(*COMMAND, *arguments.split())
    assert outcome.status == 2 and message in outcome.err and not Path("out").exists()


def test_no_other_work_is_replaced(cli):
    assert cli(*COMMAND, "--condition", "bit-flips=0.1").status == 0
    assert "--overwrite" in cli(*COMMAND).err
    Path("audit").mkdir()
    Path("audit/report.html").write_text("mine")
    assert "would be lost" in cli(*COMMAND, "--out", "audit", "--overwrite").err


def test_in_python_it_repeats_and_leaves_the_caller_alone():
    model, data = runpy.run_path("pixel.py")["build"](), np.load("pixels.npz")
    state, weight = torch.get_rng_state(), model[1].weight.clone()
    first, again = (spikeproof.stress(model, data["x"], data["y"], samples=40) for _ in range(2))
    assert (
        first.conditions == again.conditions and "left_out" in dir(first) and "<table>" in first._repr_html_()
    )
    assert torch.get_rng_state().equal(state) and model[1].weight.equal(weight) and model.training


def test_stress_tests_are_columns_of_their_models_rows():
    model, data = runpy.run_path("pixel.py")["build"](), np.load("pixels.npz")
    result = spikeproof.stress(model, data["x"], data["y"], conditions="gaussian-noise=0.01,0.1")
    audits = [
        make_audit(Path("other")),
        make_audit(Path("same"), subject={"model_hash": result.subject.model_hash}),
    ]
    table = spikeproof.report([*audits, result], conditions="gaussian-noise=0.01").table
    assert table.columns[-1] == "gaussian-noise=0.01"
    assert [row[-1] and row[-1].value for row in table.rows] == [None, 1]
    spikeproof.report([*audits, result], "all.csv")
    assert [
        row["stress_gaussian-noise=0.01"] for row in csv.DictReader(Path("all.csv").read_text().splitlines())
    ] == ["", "1.0"]
    for suffix in (".tex", ".csv", ".svg"):
        spikeproof.report(result, f"alone{suffix}")
        assert "gaussian-noise" in Path(f"alone{suffix}").read_text(encoding="utf-8")


def test_a_condition_is_a_column_of_a_study(cli):
    Path("mine.toml").write_text(
        'data = ["pixels.npz"]\naudit = { eps = 0.05, level = "" }\n'
        'rows = [{ name = "A", target = "pixel.py:build" }]\n'
        'columns = ["FGSM", { name = "Noise", condition = "gaussian-noise=0.1" },'
        '{ name = "M", condition = "mismatch" }]'
    )
    (cell,) = cli("study", "mine.toml", "--out", "out", "--json").json["tables"][0]["rows"][0]["outcomes"]
    assert cell["measured"]["columns"] == pytest.approx([1, 0.841, None], abs=0.05)
    (stored,) = Path("out").glob("audits/*/stress-*/stress.json")
    written = stored.stat().st_mtime_ns
    assert cli("study", "mine.toml", "--out", "out").status == 0 and stored.stat().st_mtime_ns == written


@pytest.mark.parametrize("target", ["runs/certified", "runs/certified --set bits=8", "exports/8-bit.nir"])
def test_every_fault_reaches_a_run_an_integer_network_and_a_nir_file(cli, target, monkeypatch, blank_pages):
    if "nir" in target:
        pytest.importorskip("nir")
    monkeypatch.setattr("spikeproof.stressing.measure.DEVICES", 4)
    path, *flags = target.split()
    flags += [
        f"--condition={each}" for each in [*NEURONS, "bit-flips=0.000001,0.5", "weight-noise=0.000001,1"]
    ]
    record = cli(
        "stress", STORED / path, "--data", STORED / "garments.npz", *flags, "--out", "out", "--json"
    ).json
    found = {
        name: [point["accuracy"] for point in sweep["points"]] for name, sweep in record["conditions"].items()
    }
    assert found["bit-flips"][0] == found["weight-noise"][0] == record["clean"]["accuracy"] > 0.9
    assert max(found["dead-neurons"] + found["stuck-neurons"]) == pytest.approx(1 / 3)
    assert found["bit-flips"][1] < 0.7


def library_neuron(library):
    if library == "snntorch":
        return pytest.importorskip("snntorch").Leaky(beta=0.5, init_hidden=True)
    return pytest.importorskip("spikingjelly.activation_based.neuron").IFNode()


@pytest.mark.parametrize("library", ["snntorch", "spikingjelly"])
def test_faults_reach_a_librarys_neurons(library):
    """Each class has one neuron. Dead or stuck, the two tie, and the first class is answered."""
    model = nn.Sequential(nn.Flatten(), nn.Linear(4, 2, bias=False), library_neuron(library))
    model[1].weight.data = torch.eye(2, 4) * 1.2
    y = torch.arange(40) % 2
    x = nn.functional.one_hot(y, 4).float().view(-1, 1, 2, 2)
    result = spikeproof.stress(
        model, x, y, conditions=[*NEURONS, "threshold-mismatch=0.01"], loop="audit", steps=2, repeats=3
    )
    found = {name: [point.accuracy for point in sweep.points] for name, sweep in result.conditions.items()}
    assert found["dead-neurons"] == found["stuck-neurons"] == [0.5]
    assert found["threshold-mismatch"][0] == 1 > found["mismatch"][0]


class HandMade(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.randn(4, 2, generator=seeds.generator(0)))

    def forward(self, x):
        current = x.flatten(1) @ self.w
        return (current > 0).float() + current.sigmoid() - current.sigmoid().detach()


def test_neurons_out_of_reach_are_named_and_the_weights_are_still_tested():
    result = spikeproof.stress(
        HandMade(), torch.rand(10, 1, 2, 2, generator=seeds.generator(0)), torch.arange(10) % 2
    )
    assert "cannot be reached" in result.left_out["dead-neurons"] and "weight-noise" in result.conditions


def test_training_samples_are_refused(cli):
    x, y = np.load("pixels.npz").values()
    np.savez("pixels.npz", x_train=x, y_train=y, x_test=x, y_test=y)
    done = cli(*COMMAND)
    assert done.status == 2 and "exact copies of training samples" in done.err
    assert not Path("out/stress.json").exists()
