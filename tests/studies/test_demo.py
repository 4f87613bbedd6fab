import shutil
from functools import partial

import numpy as np
import pytest

from spikeproof.studies import demo
from tests.defenses.garments import DISTINCT, garments
from tests.training import tiny


@pytest.fixture(autouse=True)
def _smaller(monkeypatch):
    monkeypatch.setitem(demo.SHARED, "train_samples", 600)
    monkeypatch.setitem(demo.SHARED, "width", 0.5)
    monkeypatch.setattr(demo, "HARDENING_EPOCHS", 10)
    monkeypatch.setattr(demo, "SAMPLES", 4)


def test_the_demo_trains_audits_and_ends_with_a_proof(cli, tmp_path, monkeypatch):
    # On three classes that look unlike each other, a short hardening is sure to prove some samples.
    np.savez(data := tmp_path / "garments.npz", **garments(8, DISTINCT))
    for key, value in {"data": str(data), "eps": 0.03, "batch_size": 16, "width": 0.25}.items():
        monkeypatch.setitem(demo.SHARED, key, value)
    monkeypatch.setattr(demo, "SAMPLES", 6)
    audits = cli("demo", "--out", tmp_path, "--json").json["audits"]
    labels = ["Plain", "STOD", "Adversarial training", "Plain, hardened"]
    assert [audit["label"] for audit in audits] == labels
    assert all(audit["robust"]["accuracy"] <= audit["literature"]["pgd7"] for audit in audits)
    assert 0 < audits[-1]["certified"]["accuracy"] <= audits[-1]["robust"]["accuracy"]
    again = cli("demo", "--out", tmp_path)
    assert "epoch" not in again.err
    assert all(label in again.out and label in (tmp_path / "report.html").read_text() for label in labels)


def test_an_interrupted_overwrite_keeps_the_networks_that_it_has_trained(cli, tmp_path, monkeypatch):
    small = {"model": "convnet", "epochs": 1, "train_samples": 100, "batch_size": 30, "eps": 0}
    monkeypatch.setattr(demo, "NETWORKS", {"a": ("A", small), "b": ("B", small | {"seed": 1})})
    copy_audit = partial(
        shutil.copytree, tmp_path / "audits/a", tmp_path / "hardened/after", dirs_exist_ok=True
    )
    monkeypatch.setattr(demo, "harden", lambda *_, **__: copy_audit())  # It has tests of its own.
    assert cli("demo", "--out", tmp_path).status == 0
    with tiny.killed_at(5):
        cli("demo", "--out", tmp_path, "--overwrite")
    with tiny.counted_steps() as steps:
        assert cli("demo", "--out", tmp_path, "--overwrite").status == 0
    assert len(steps) == 2  # Each network has three, and four were checkpointed.
