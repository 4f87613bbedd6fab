"""A run that is kept as a baseline serves on a machine that has neither its data nor the runs before it."""

import numpy as np
import pytest
import torch

import spikeproof
from benchmarks import results
from benchmarks.baselines.store import logits_on_noise, store
from spikeproof.runs.run import Run
from tests.training import tiny


@pytest.fixture
def kept(tmp_path, monkeypatch):
    monkeypatch.setattr(results, "FOLDER", tmp_path / "results")
    np.savez(data := tmp_path / "garments.npz", **tiny.images())
    store(tiny.train(tmp_path / "robust", recipe="robust", data=data, epochs=0, twin={"epochs": 2}).folder)
    monkeypatch.chdir(results.FOLDER)
    return Run(results.FOLDER / "runs/robust")


def test_it_is_the_same_network_without_any_path(kept, tmp_path):
    x, record = tiny.images()["x_test"], results.read("baselines/robust")
    assert torch.equal(kept.load()(x), spikeproof.load(tmp_path / "robust")(x))
    assert (record["training"]["epochs"], record["logits_on_noise"]) == (2, logits_on_noise(kept))
    assert not any(str(tmp_path).encode() in path.read_bytes() for path in kept.folder.iterdir())


def test_an_audit_asks_for_its_data(kept, tmp_path, cli):
    audit = "audit", kept.folder, "--attacks", "fgsm"
    assert "garments.npz, which does not exist here. Give the test data with --data" in " ".join(
        cli(*audit).err.split()
    )
    assert cli(*audit, "--data", tmp_path / "garments.npz", "--json").json["samples"] == 6
