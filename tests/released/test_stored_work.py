"""What a release stored opens, resumes and is recognized in every later one.

Each folder beside this file is a user's project as the release of that commit left it, with its commands
killed halfway where the name says "unfinished". Only the data's path was changed, to a relative one.
Never regenerate these folders.
"""

import json
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import spikeproof
from spikeproof.records.audit import read_audit
from spikeproof.records.run import read_facts

TRAIN = "train --data garments.npz --set batch_size=8 --set gtc_batches=1"
TRAINED = {
    "finished": "--defense at --set width=0.125 --epochs 12",
    "robust": "robust --defense at,dither --set steps=8 --set width=0.125 --set twin.epochs=8 --epochs 1",
    "own-code": "--model network.py:Network --defense network.py:SmallLogits --epochs 20",
}
OF_A_RUN = "runs/finished --eps 0.05,0.1 --level quick"
OF_A_FACTORY = (
    "network.py:Network --weights runs/own-code/model.safetensors --data garments.npz --eps 0.1 --level quick"
)
AUDITED = {
    "finished": OF_A_RUN,
    "foreign": OF_A_FACTORY,
    "randomized": "runs/robust --eps 0.1 --attacks pgd --draws 2",
}

# These audits hold no logits, and know their model by the text that PyTorch prints for it.
same_torch = pytest.mark.skipif(
    "bias" not in repr(torch.nn.BatchNorm2d(1)),
    reason="This torch prints batch norm otherwise than 2.13 did.",
)


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "694bbad", tmp_path / "project"))


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("[!.]*") if path.is_file()}


@pytest.mark.filterwarnings("ignore:.*is unfinished")
@pytest.mark.parametrize("name", ["finished", "unfinished", "robust"])
def test_a_run_gives_the_logits_that_it_gave(name):
    logits = spikeproof.load(f"runs/{name}", seed=0)(torch.tensor(np.load("garments.npz")["x_test"]))
    torch.testing.assert_close(logits, torch.tensor(np.load("logits.npz")[name]), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", TRAINED)
def test_a_finished_run_is_recognized(cli, name):
    before = contents("runs")
    done = cli(*f"{TRAIN} {TRAINED[name]} --out runs/{name}".split())
    assert done.status == 0, done.err
    assert contents("runs") == before


def test_an_unfinished_run_resumes(cli):
    metrics = Path("runs/unfinished/metrics.jsonl")
    first_epoch = metrics.read_text()
    done = cli(*f"{TRAIN} --defense at --set width=0.125 --epochs 3 --out runs/unfinished".split())
    assert done.status == 0, done.err
    assert metrics.read_text().startswith(first_epoch) and len(metrics.read_text().splitlines()) == 3


def test_the_run_and_the_audit_of_a_module_in_memory_are_recognized():
    before, data = contents("."), np.load("garments.npz")
    model = runpy.run_path("network.py")["stock_layers"]()
    spikeproof.train("runs/own-module", data="garments.npz", model=model, epochs=20, batch_size=8)
    spikeproof.audit(
        model, data["x_test"], data["y_test"], eps=0.1, attacks="fgsm,pgd(steps=3)", out="audits/in-memory"
    )
    assert contents(".") == before


@pytest.mark.parametrize(
    "name", ["foreign", *(pytest.param(n, marks=same_torch) for n in ("finished", "randomized"))]
)
def test_a_finished_audit_is_recognized(cli, name):
    stored = json.loads(Path("audits", name, "audit.json").read_text())
    again = cli(*f"audit {AUDITED[name]} --out audits/{name} --json".split()).json
    assert (again["clean"], again["robust"]) == (stored["clean"], stored["robust"])


@pytest.mark.parametrize(
    ("name", "finished"),
    [pytest.param("unfinished", "finished", marks=same_torch), ("foreign-unfinished", "foreign")],
)
def test_an_unfinished_audit_starts_again(cli, name, finished):
    done = cli(*f"audit {AUDITED[finished]} --out audits/{name} --json".split())
    resumed = done.json
    assert "starts again" in done.err
    whole = read_audit(Path("audits", finished))
    assert resumed["clean"]["accuracy"] == whole.clean.accuracy
    assert resumed["robust"]["accuracy"] <= whole.robust.accuracy
    assert not Path("audits", name, "progress.safetensors").exists()


def test_stored_audits_go_into_a_report(cli):
    done = cli("report", *(f"audits/{name}" for name in [*AUDITED, "in-memory"]), "--out", "table.md")
    assert done.status == 0, done.err
    assert "83.3" in Path("table.md").read_text() and "at+dither" in Path("table.md").read_text()


@pytest.mark.parametrize("name", ["finished", "unfinished"])
def test_a_study_keeps_its_runs_and_is_completed(cli, name):
    runs = Path("studies", name, "runs")
    stored, plain = sorted(runs.iterdir()), contents(runs / "spiking-convnet-5621733aff5b")
    (table,) = cli("study", "mine.toml", "--out", f"studies/{name}", "--json").json["tables"]
    assert sorted(runs.iterdir()) == stored and contents(stored[0]) == plain
    for row in table["rows"]:
        assert row["outcomes"][0]["measured"]["columns"] == pytest.approx([1 / 3, 1 / 3])


def test_a_study_of_data_that_is_now_read_otherwise_goes_on_with_the_samples_that_it_had(cli):
    runs = Path("studies/counts/runs")
    before = contents(runs)
    done = cli("study", "counts.toml", "--out", "studies/counts", "--seeds", 2, "--json")
    (row,) = done.json["tables"][0]["rows"]
    assert row["outcomes"][0]["measured"]["columns"] == [1, 1] and "0.1.0 read it" in done.err
    assert before.items() <= contents(runs).items()
    assert [read_facts(run).readers for run in runs.iterdir()] == [1, 1]
    assert "do not look like 8-bit pictures" in cli("study", "counts.toml", "--out", "studies/new").err
