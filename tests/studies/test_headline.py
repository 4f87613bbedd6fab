"""The studies of the papers' headline claims: their scales, their time limit and the authors' clipping."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from spikeproof.auditing.from_disk import audit_run
from spikeproof.models.classifier import Classifier, Normalize, PerStep
from spikeproof.nn.encoders import DirectEncoder
from spikeproof.records.audit import Accuracy
from spikeproof.records.study import CellRecord, Measured, RowRecord, StudyRecord, TableRecord
from spikeproof.reporting.document.tables import Percent
from spikeproof.reporting.study import study_table
from spikeproof.studies import measure
from spikeproof.studies.clipping import clipped_accuracies, clipped_attack
from spikeproof.studies.cost import load_or_stand_in
from spikeproof.studies.definition import read_definition
from spikeproof.studies.folder import StudyFolder
from spikeproof.studies.grid import cells
from tests.training import tiny

STUDY = """
source = "Table 1"
authors_clipping = true
data = [{ name = "garments", location = "garments.npz" }]
columns = ["Clean", "FGSM"]
train = { model = "convnet", width = 0.125, batch_size = 8, epochs = 1 }
audit = { eps = 0.1, level = "" }
medium.train.epochs = 2
rows = ["Plain"]
published.garments.Plain = [91.25, "-"]
"""


@pytest.fixture
def study(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("garments.npz", **tiny.images())
    Path("mine.toml").write_text(STUDY)
    return lambda *flags: cli("study", "mine.toml", "--json", *flags).json["tables"][0]["rows"][0][
        "outcomes"
    ][0]


def weights(folder):
    return next(Path(folder).glob("runs/*/model.safetensors")).read_bytes()


def test_a_study_stops_on_time_and_goes_on_to_the_same_weights(study):
    for _ in range(2):
        outcome = study("--out", "stopped", "--minutes", 0)
        assert (outcome["measured"], outcome["error"]) == (None, None)
    assert "not run" in Path("stopped/mine-small.md").read_text() and not Path("stopped/audits").exists()
    with tiny.counted_steps() as resumed:
        finished = study("--out", "stopped")
    with tiny.counted_steps() as whole:
        study("--out", "whole")
    assert len(resumed) == len(whole) - 2 and weights("stopped") == weights("whole")
    assert study("--out", "stopped", "--minutes", 0) == finished


def test_an_audit_that_the_time_cuts_short_gives_no_figure_until_it_is_finished(study, monkeypatch):
    whole = study("--out", "out")["measured"]
    shutil.rmtree("out/audits")
    with monkeypatch.context() as patch:
        patch.setattr(
            measure, "audit_run", lambda *places, **options: audit_run(*places, **options | {"minutes": 1e-9})
        )
        cut = study("--out", "out", "--minutes", 60)
    assert (cut["measured"], cut["error"]) == (None, None)
    assert study("--out", "out")["measured"]["columns"] == whole["columns"]


def test_the_scales_stand_side_by_side_with_the_published_figure(study):
    small = study("--out", "out")["measured"]
    assert not Path("out/mine-scales.csv").exists()
    medium = study("--out", "out", "--scale", "medium")["measured"]
    with Path("out/mine-scales.csv").open(encoding="utf-8") as file:
        rows = {row["Scale"]: row for row in csv.DictReader(file)}
    assert {scale: float(row["Clean"]) for scale, row in rows.items()} == pytest.approx(
        {"small": small["columns"][0], "medium": medium["columns"][0], "published": 0.9125}
    )
    assert float(rows["medium"]["ε = 0, clipped"]) == medium["clipped"]["ε = 0"]
    assert "2 epochs" in medium["model"] and "no valid attack" in Path("out/mine-scales.md").read_text()
    audits = [path.read_text() for path in Path("out").glob("audits/*/audit.json")]
    assert len(audits) == 2 and not any("clipped" in audit for audit in audits)


def test_a_study_without_a_medium_scale_is_not_run_at_full_size(cli, tmp_path):
    assert "no medium scale" in cli("study", "stod-table3", "--scale", "medium", "--out", tmp_path).err


def test_the_headline_is_tables_1_and_2_on_cifar10_and_shares_their_runs(tmp_path):
    home = StudyFolder(tmp_path, load_or_stand_in)

    def audits(name, scale):
        found = [cell for cell in cells(read_definition(name, scale)) if cell.data.name == "cifar10"]
        return {cell.row: home.audit_folder(cell) for cell in found}

    for scale in ("medium", "paper"):
        tables, headline = (
            audits("stod-table1", scale) | audits("stod-table2", scale),
            audits("stod-headline", scale),
        )
        assert [*headline] == ["SNN", "STOD w.o. OK", "STOD"] and headline.items() <= tables.items()
        assert len(tables) == (3 if scale == "medium" else 8)


@pytest.mark.parametrize(("name", "rows"), [("stod-headline", 3), ("stod-authors", 2), ("ctrw-table1", 2)])
def test_the_medium_scale_has_all_the_data_and_a_standard_audit(tmp_path, name, rows):
    home, found = StudyFolder(tmp_path, load_or_stand_in), cells(read_definition(name, "medium"))
    assert len(found) == rows
    for cell in found:
        recipe = home.request(cell, cell.train).recipe
        assert (recipe.data, recipe.train_samples) == ("cifar10", None)
        assert (cell.audit["level"], cell.audit["samples"]) == ("standard", 500)
        assert recipe.neuron.detach_membrane == (name == "stod-authors")


def brighter_than(level):
    """Class 1 where the one pixel, normalized by a mean of 0.5 and a deviation of 0.25, exceeds `level`."""
    normalize, head = Normalize(1), nn.Linear(1, 2)
    normalize.mean.fill_(0.5)
    normalize.std.fill_(0.25)
    head.load_state_dict({"weight": torch.tensor([[0.0], [1.0]]), "bias": torch.tensor([level, 0.0])})
    layers = {"encoder": DirectEncoder(1), "normalize": normalize, "head": PerStep(nn.Flatten(), head)}
    return Classifier(layers, (1, 1, 1), 2).eval()


@pytest.mark.parametrize(("steps", "size"), [(1, 0.2), (7, 0.1)])
def test_the_clipped_attack_loses_all_but_one_deviation_above_the_mean(steps, size):
    x, y = torch.tensor([0.1, 0.6, 0.7, 1.0]).view(4, 1, 1, 1), torch.tensor([0, 0, 1, 1])
    attacked = clipped_attack(brighter_than(0.5), x, y, 0.2, steps, size)
    # In deviations: −1.6, 0.4, 0.8 and 2 move by 0.2 toward the other class, and are clipped to [0, 1].
    assert attacked.flatten().tolist() == pytest.approx([0.5, 0.65, 0.65, 0.75])


def test_the_clipping_costs_accuracy_without_any_attack():
    x, y = torch.tensor([0.1, 0.45, 0.55, 0.9]).view(4, 1, 1, 1), torch.tensor([0, 1, 1, 1])
    model = brighter_than(-0.5)
    assert torch.equal(model(x).argmax(1), y)
    assert clipped_accuracies(model, x, y, 8 / 255, seed=0) == {"ε = 0": 0.75, "FGSM": 0.75, "PGD": 0.75}


def test_a_certified_figure_stands_beside_the_audited_one_with_the_spikes():
    def row(name, certified):
        audited = Accuracy(accuracy=0.7, low=0.6, high=0.8)
        facts = {"columns": [], "trusted": True, "samples": 100, "classes": 10, "data": "d", "spikes": 1234.4}
        measured = Measured(clean=audited, audited=audited, certified=certified, **facts)
        return RowRecord(name=name, series=name, outcomes=[CellRecord(seed=0, measured=measured)])

    rows = [row("Proved", Accuracy(accuracy=0.65, low=0.55, high=0.75)), row("Noisy", None)]
    table = TableRecord(data="d", rows=rows)
    shown = study_table(
        StudyRecord(version="", name="", title="", scale="small", columns=[], tables=[table]), table
    )
    assert [*shown.columns] == ["Method", "Audited", "Certified", "Spikes per image"]
    assert [[*cells[2:]] for cells in shown.rows] == [[Percent(0.65, (0.55, 0.75)), 1234], [None, 1234]]
