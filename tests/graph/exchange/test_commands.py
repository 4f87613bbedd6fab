"""A run's way to a NIR file and back into an audit, on the command line."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch

import spikeproof
from spikeproof.graph.nir.network import load_nir
from tests.graph.exchange.graphs import chain, full, integrate_and_fire, nir

QUICKLY = ("--samples", 20, "--eps", 0.002, "--attacks", "fgsm", "--json")
TINY = {"epochs": 1, "width": 0.125, "train_samples": 200, "batch_size": 16, "gtc_batches": 1}


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_file_of_a_run_trained_with_bits_audits_as_that_run_does(cli):
    run = spikeproof.train("run", "certified", bits=6, eps=0.002, **TINY)
    assert run.load().bits == 6 and not hasattr(run.load(bits="none"), "bits")
    export = cli("export", "run", "--out", "net.nir", "--samples", 8, "--json").json
    assert export["bits"] == 6 and export["comparison"]["other_spikes"] == 0
    assert "--overwrite" in cli("export", "run", "--out", "net.nir").err
    whole = cli("audit", "run", *QUICKLY).json
    read = cli("audit", "net.nir", "--data", "fashion-mini", *QUICKLY).json
    assert whole["subject"]["bits"] == 6
    assert 0 < whole["certified"]["accuracy"] <= whole["robust"]["accuracy"]
    assert read["clean"] == whole["clean"] and read["robust"]["accuracy"] >= whole["certified"]["accuracy"]
    assert read["subject"]["settings"] == {"reading": "nir", "dt": "0.0001"}
    assert read["spiking_layers"]["swapped"] == 3
    assert read["certified"] == whole["certified"] and load_nir("net.nir").inputs == run.input
    diagnosed = cli("diagnose", "net.nir", "--data", "fashion-mini", "--samples", 10, "--json").json
    assert len(diagnosed["firing"]) == 3 and all(0 < layer["rate"] < 1 for layer in diagnosed["firing"])
    assert diagnosed["operations"]["acs"] > 0 < diagnosed["operations"]["macs"]


def test_a_run_predicts_as_its_integer_network(cli):
    run, x = spikeproof.train("run", "certified", **TINY | {"epochs": 0}), torch.rand(3, 1, 28, 28)
    np.save("x.npy", x.numpy())
    found = cli("predict", "run", "x.npy", "--set", "bits=4", "--json").json["predictions"]
    assert np.allclose([each["probabilities"] for each in found], run.load(bits=4)(x).softmax(1))


@pytest.fixture
def counter():
    """Two neurons that each count one of two features. The class is the larger feature."""
    nir.write("counter.nir", chain([2], nir.Affine(np.eye(2), full(0, 2)), integrate_and_fire(2)))
    x = np.array([[0.9, 0.1], [0.1, 0.9], [0.52, 0.45], [0.45, 0.52]], dtype=np.float32)
    np.savez("test.npz", x=np.tile(x, (2, 1)), y=np.array([0, 1] * 4))
    return "audit", "counter.nir", "--data", "test.npz", "--eps", 0.1, "--attacks", "pgd"


@pytest.mark.parametrize("flags", [("--dt", 1), ("--reading", "norse"), ("--reading", "sinabs")])
def test_an_audit_breaks_the_samples_that_can_be_broken(cli, counter, flags):
    record = cli(*counter, "--steps", 12, *flags, "--json").json
    assert (record["clean"]["accuracy"], record["robust"]["accuracy"]) == (1, 0.5)
    assert record["subject"]["model"].endswith(flags[1] if flags[0] == "--reading" else "nir")


def test_a_silent_graph_is_named_and_not_trusted(cli, counter):
    record = cli(*counter, "--steps", 12, "--json").json
    assert any("'n1' never fires" in note for note in record["notes"]) and not record["trusted"]


def test_an_encoder_may_come_before_the_graph(cli, counter):
    record = cli(*counter, "--steps", 8, "--dt", 1, "--encoder", "poisson", "--draws", 1, "--json").json
    assert record["randomized"] and record["spiking_layers"]["swapped"] == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ((), "Give --steps"),
        (("--set", "width=1"), "is for a run folder"),
        (("--loop", "audit"), "Leave --loop out"),
        (("--weights", "counter.nir"), "has its weights"),
    ],
)
def test_flags_that_cannot_work_are_refused(cli, counter, flags, message):
    outcome = cli(*counter, *flags)
    assert outcome.status == 2 and message in outcome.err


def test_a_reading_needs_a_nir_file(cli):
    assert "is for a NIR file" in cli("audit", "model.py:build", "--reading", "norse").err


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"defense": "dither,at"}, r"\(DitheredLIF\) is a neuron with dynamics of its own"),
        ({"encoder": "rate", "defense": "dlif"}, r"\(RateEncoder\) is random"),
        ({"model": "convnet"}, "is a ReLU.* Use a spiking model"),
    ],
)
def test_a_refusal_names_the_layer(cli, settings, reason):
    untrained = settings | {"epochs": 0, "width": 1 / 16, "train_samples": 40, "gtc_batches": 1}
    spikeproof.train("run", **untrained)
    for flags in ((), ("--set", "bits=8")):
        assert re.search(reason, cli("export", "run", "--out", "net.nir", *flags).err)
    with pytest.raises(spikeproof.InputError, match=reason):
        spikeproof.train("rounded", bits=8, **untrained)
    assert [path.name for path in Path().iterdir()] == ["run"]


def test_a_foreign_file_is_certified_rounded_and_exported_again(cli, counter):
    flags = *counter[1:4], "--steps", 12, "--reading", "sinabs"
    assert cli(*counter, *flags[3:], "--json").json["certified"]["accuracy"] == 0.5
    export = cli("export", *flags, "--set", "bits=8", "--out", "again.nir", "--json").json
    assert export["bits"] == 8 and export["cost"]["accuracy"] == 1 and export["libraries"]["sinabs"] is None
    assert cli("audit", "again.nir", *counter[2:], "--json").json["certified"]["accuracy"] == 0.5
    assert cli("diagnose", *flags, "--json").json["operations"]["macs"] == 4


USERS_MODEL = """
import snntorch, torch
from torch import nn

def build():
    print("building")
    return nn.Sequential(nn.Linear(2, 2), snntorch.Leaky(0.9, init_hidden=True, output=True))
"""


def test_a_users_model_is_rounded_with_its_flags(cli, counter):
    pytest.importorskip("snntorch")
    Path("model.py").write_text(USERS_MODEL)
    weights = runpy.run_path("model.py")["build"]().state_dict()
    torch.save(weights | {"0.weight": torch.eye(2), "0.bias": torch.zeros(2)}, "weights.pt")
    # Only with its mean does the second neuron fall silent, so that half of the samples are wrong.
    flags = "model.py:build --weights weights.pt --data test.npz --loop audit --steps 6 --output 0 --mean 0,1"
    for out in ("net.c", "net.nir"):
        export = cli("export", *flags.split(), "--set", "bits=8", "--out", out, "--json").json
        assert export["cost"] == {
            "samples": 8,
            "float_accuracy": 0.5,
            "accuracy": 0.5,
            "other_predictions": 0,
        }
        assert export["keeps_proof"] == (out == "net.c")
    record = cli("audit", *flags.split(), "--set", "bits=8", *counter[4:], "--json").json
    assert record["subject"]["bits"] == 8 and record["certified"]["accuracy"] == 0.5
    assert "--set bits=8" in cli("export", *flags.split(), "--out", "float.c").err
