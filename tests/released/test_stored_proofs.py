"""Stored certified runs, integer runs, audits and exports open whole, and prove what they proved.

The folder holds them as the release of that commit wrote them, but for paths that were made relative.
`answers.npz` has that release's logits for each network, and its certificate for each sample at three ε.
Never regenerate it.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import spikeproof
from spikeproof.graph.nir.network import load_nir

RELEASE = Path(__file__).parent / "c2630bb"
# Each network's run, and the keys that it is loaded with.
NETWORKS = {
    "certified": ("certified", {}),
    "8-bit": ("certified", {"bits": 8}),
    "4-bit": ("4-bit", {}),
    "hard": ("hard", {}),
    "frames": ("frames", {}),
    "frames-8-bit": ("frames", {"bits": 8}),
}
EXPORTS = ["certified", "8-bit", "4-bit", "hard", "frames-8-bit"]
AUDITED = {
    "certified": "runs/certified",
    "8-bit": "runs/certified --set bits=8",
    "export": "exports/8-bit.nir --data garments.npz",
}
TRAIN = "train certified --data garments.npz --set width=0.125 --set batch_size=16 --set eps=0.05"
TRAINED = {
    "certified": "--epochs 20",
    "4-bit": "--init runs/certified --epochs 2 --set bits=4 --set learning_rate=0.001 --set ibp.warmup=0 "
    "--set ibp.rates=0",
}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASE, tmp_path / "project"))


def answer(name, kind):
    return torch.tensor(np.load(RELEASE / "answers.npz")[f"{name}/{kind}"])


def task(name):
    """The data's file, its test samples as the network takes them, the norm, and the three ε."""
    file, scale, norm, budgets = (
        ("frames.npz", 1, "shift", (1, 2, 3))
        if name.startswith("frames")
        else ("garments.npz", 255, "linf", (0.01, 0.1, 0.2))
    )
    data = np.load(RELEASE / file)
    return file, torch.tensor(data["x_test"]) / scale, torch.tensor(data["y_test"]), norm, budgets


@pytest.mark.parametrize("name", NETWORKS)
def test_a_run_gives_the_logits_and_the_certificates_that_it_gave(name):
    (run, keys), (_, x, y, norm, budgets) = NETWORKS[name], task(name)
    model = spikeproof.load(f"runs/{run}", **keys)
    torch.testing.assert_close(model(x), answer(name, "logits"), atol=1e-4, rtol=0, check_dtype=False)
    proved = torch.stack([spikeproof.certify(model, x, y, eps, norm=norm) for eps in budgets])
    # Tighter bounds may prove more.
    assert (proved >= answer(name, "proved")).all()


@pytest.mark.parametrize("name", TRAINED)
def test_a_finished_run_is_recognized(cli, name):
    before = Path("runs", name, "model.safetensors").read_bytes()
    # These garments have no names, so the recipe no longer takes it upon itself to mirror them.
    mirrored = "--set augment.flip=true" if name in ("certified", "4-bit") else ""
    done = cli(*f"{TRAIN} {TRAINED[name]} {mirrored} --out runs/{name}".split())
    assert done.status == 0, done.err
    assert Path("runs", name, "model.safetensors").read_bytes() == before


@pytest.mark.parametrize("name", EXPORTS)
def test_an_export_gives_the_answers_of_its_run(cli, name):
    pytest.importorskip("nir")
    file, _, _, norm, budgets = task(name)
    threat = f"--norm {norm} --eps {budgets[0]} --attacks {'retime(steps=1)' if norm == 'shift' else 'fgsm'}"
    done = cli(*f"audit exports/{name}.nir --data {file} {threat} --out new".split())
    assert done.status == 0, done.err
    found = np.load("new/adversarial.npz")
    assert found["prediction_clean"].tolist() == answer(name, "logits").argmax(1)[found["index"]].tolist()


@pytest.mark.parametrize("name", EXPORTS)
def test_an_export_gets_the_certificate_of_its_run(name):
    pytest.importorskip("nir")
    (run, keys), (_, x, y, norm, budgets) = NETWORKS[name], task(name)
    model, read = spikeproof.load(f"runs/{run}", **keys), load_nir(f"exports/{name}.nir")
    for eps, proved in zip(budgets, answer(name, "proved"), strict=True):
        ours, theirs = (spikeproof.certify(each, x, y, eps, norm=norm) for each in (model, read))
        assert ours.equal(theirs) and (theirs >= proved).all()


@pytest.mark.parametrize("name", AUDITED)
def test_a_finished_audit_is_recognized(cli, name):
    if name == "export":
        pytest.importorskip("nir")
    stored = json.loads(Path("audits", name, "audit.json").read_text())
    again = cli(*f"audit {AUDITED[name]} --eps 0.1 --level quick --out audits/{name} --json".split()).json
    for key in ("clean", "robust", "certified", "seconds"):
        assert again[key] == stored[key]


def test_stored_certificates_go_into_a_report(cli):
    done = cli("report", *(f"audits/{name}" for name in AUDITED), "--out", "table.md")
    assert done.status == 0, done.err
    assert "91.7" in Path("table.md").read_text()
    assert np.load("audits/certified/adversarial.npz")["certified"].sum() == 22
