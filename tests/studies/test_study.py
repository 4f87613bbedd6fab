import csv
import json
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from spikeproof.data.options import DataOptions
from spikeproof.defenses.at import AdversarialTraining
from spikeproof.records.study import read_study
from spikeproof.studies.cost import load_or_stand_in
from spikeproof.studies.definition import STUDIES, read_definition
from spikeproof.studies.folder import StudyFolder
from spikeproof.studies.grid import cells
from spikeproof.studies.measure import check_audit
from tests.training import tiny

STUDY = """
title = "A <b>study</b> & more."
source = "Somebody's Table 1"
seeds = [0, 1]
data = [{ name = "garments", location = "garments.npz" }]
columns = ["Clean", { name = "FGSM", attack = "fgsm" }]
train = { model = "convnet", width = 0.125, batch_size = 8, epochs = 50 }
audit = { eps = 0.1, level = "" }
small.train.epochs = 2

[[rows]]
name = "Plain v1.0"
vary.audit.eps = [0.0, 0.2]

[[rows]]
name = "Broken"
train.defense = "stod"

[published.garments]
"Plain v1.0, eps = 0.2" = [91.25, "-"]
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("garments.npz", **tiny.images())
    Path("mine.toml").write_text(STUDY)
    return tmp_path


def rows(record):
    return {row["name"]: row["outcomes"] for row in record["tables"][0]["rows"]}


def test_a_study_shares_runs_survives_a_failed_cell_and_resumes(cli, folder):
    first = cli("study", "mine.toml", "--out", "out", "--json")
    assert first.status == 1
    assert first.err.index("Still to do: 2 runs") < first.err.index("epoch 1/2")
    assert len(list(Path("out/runs").iterdir())) == 2
    outcomes = rows(json.loads(first.out))
    assert all("ReLU network" in outcome["error"] for outcome in outcomes["Broken"])
    for outcome in outcomes["Plain v1.0, eps = 0.0"]:
        audit = json.loads(Path("out", outcome["audit"], "audit.json").read_text())
        assert outcome["measured"]["columns"] == [audit["clean"]["accuracy"]] * 2

    with Path("out/mine-small.csv").open(encoding="utf-8-sig") as file:
        table = {row["Method"]: row for row in csv.DictReader(file)}
    attacked = table["Plain v1.0, eps = 0.2"]
    assert (attacked["Clean, published"], attacked["FGSM, published"]) == ("91.25", "not available")
    assert attacked["Data"] == "garments.npz"
    assert (attacked["Scale"], table["Broken"]["Status"]) == ("small", "failed")
    assert "uninformative" in attacked["Status"]
    assert "<b>study" not in Path("out/mine-small.html").read_text()
    assert r"\toprule" in Path("out/mine-small.tex").read_text()

    again = cli("study", "mine.toml", "--out", "out", "--json")
    assert "epoch" not in again.err and again.out == first.out


def test_shards_add_up_to_the_whole_study(cli, folder):
    Path("mine.toml").write_text(STUDY.replace('"stod"', '"at"').replace("[0, 1]", "[0]"))
    half = cli("study", "mine.toml", "--out", "out", "--shard", "1/2", "--json").json
    assert [bool(outcomes[0]["measured"]) for outcomes in rows(half).values()] == [True, True, False]
    cli("study", "mine.toml", "--out", "out", "--shard", "2/2")
    assert all(outcome.measured for outcome in read_study(Path("out/mine-small.json")).outcomes)


def test_an_interrupted_job_keeps_the_others_cells_in_the_tables(cli, folder):
    Path("mine.toml").write_text(STUDY.replace('"stod"', '"at"'))
    cli("study", "mine.toml", "--out", "out", "--shard", "2/2")
    with pytest.MonkeyPatch.context() as patch, pytest.raises(tiny.Killed):
        patch.setattr(AdversarialTraining, "prepare", Mock(side_effect=tiny.Killed))
        cli("study", "mine.toml", "--out", "out", "--shard", "1/2")
    done = [bool(outcome.measured) for outcome in read_study(Path("out/mine-small.json")).outcomes]
    assert done == [True, True, True, True, False, True]


def test_a_strangers_table_is_refused_before_any_training(cli, folder):
    Path("mine-small.tex").write_text("mine")
    assert "would be lost" in cli("study", "mine.toml", "--out", ".").err
    assert Path("mine-small.tex").read_text() == "mine" and not Path("runs").exists()


def test_a_study_is_refused_under_torchrun(cli, folder, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "0")
    assert "torchrun" in cli("study", "mine.toml", "--out", "out").err


def test_a_skipped_column_takes_its_published_figure_along(folder):
    Path("mine.toml").write_text(STUDY.replace('["Clean",', '[{ name = "Clean", small.skip = true },'))
    small, paper = (read_definition("mine.toml", scale).published["garments"] for scale in ("small", "paper"))
    assert ([*small.values()], [*paper.values()]) == ([["-"]], [[91.25, "-"]])


def test_edited_code_gets_a_run_of_its_own(folder):
    home, cell = StudyFolder(folder), cells(read_definition("mine.toml", "small"))[0]

    def run_folder(line):
        Path("own.py").write_text(f"import spikeproof\nclass Own(spikeproof.Defense): pass\n{line}")
        return home.run_folder(home.request(cell, {"defense": "own.py:Own"}))

    assert run_folder("SCALE = 1") == run_folder("SCALE = 1  # same") != run_folder("SCALE = 2")


@pytest.mark.parametrize(("plot", "pictures"), [("accuracy", 1), ("gtc", 2), ("spikes", 1)])
def test_each_kind_of_plot_is_drawn(cli, folder, plot, pictures):
    Path("plot.toml").write_text(
        f'extends = "mine.toml"\nplot = "{plot}"\nseeds = [0]\nsmall.train.epochs = 1\n'
        'rows = [{ name = "SNN", train.model = "spiking-convnet", vary.audit.eps = [0.0, 0.1] }]'
    )
    assert cli("study", "plot.toml", "--out", "out").status == 0
    assert Path("out/plot-small.html").read_text().count("<img") == pictures


def test_a_substitute_drops_the_settings_of_the_rows_defense(folder):
    text = STUDY.replace('"stod"', '"at"\ntrain.at.steps = 2').replace('"fgsm"', '"fgsm(source=source)"')
    Path("mine.toml").write_text(text)
    cell = cells(read_definition("mine.toml", "small"))[-1]
    recipe = StudyFolder(folder).request(cell, cell.substitute).recipe
    assert (cell.train["at"], recipe.defense, recipe.seed) == ({"steps": 2}, [], 1001)


def test_a_checkpoint_is_a_row_and_a_substitute_is_trained(cli, folder):
    Path("theirs.py").write_text(
        "from torch import nn\ndef build(): return nn.Sequential(nn.Flatten(), nn.Linear(64, 3))"
    )
    torch.save({"1.weight": torch.zeros(3, 64), "1.bias": torch.tensor([0.0, 1, 0])}, "theirs.pt")
    Path("theirs.toml").write_text(
        'extends = "mine.toml"\nseeds = [0]\npublished = {}\n'
        'columns = [{ name = "Transfer", attack = "fgsm(source=source)" }]\n'
        'rows = [{ name = "Theirs", target = "theirs.py:build", audit.weights = "theirs.pt" }]'
    )
    (outcome,) = rows(cli("study", "theirs.toml", "--out", "out", "--json").json)["Theirs"]
    assert outcome["measured"]["columns"] == [pytest.approx(1 / 3)]
    assert "seed = 1000" in next(Path("out/runs").glob("*/recipe.toml")).read_text()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("seeds", "sedes", "Did you mean 'seeds'"),
        ('[91.25, "-"]', "[91.25]", "2 columns"),
        ("vary.audit.eps", "vary.eps", "vary.train.steps"),
        ("garments.npz", "absent.npz", "No cell of mine can run"),
        ('attack = "fgsm"', 'attack = "fgms"', "Did you mean 'fgsm'"),
        ("[0.0, 0.2]", "[0.2, 0.2]", "twice"),
        ('level = ""', 'attacks = "pgd7"', "Use columns"),
        ('level = ""', "set.neuron.tua = 2", "Did you mean 'tau'"),
        ("source =", "# source =", "no source"),
        ('train.defense = "stod"', "train.seed = 3", "Use seeds"),
        ('train.defense = "stod"', 'data = ["garmnets"]', "Did you mean 'garments'"),
        ('train.defense = "stod"', 'data = ["garments", "garmnets"]', "Did you mean 'garments'"),
        ("published.garments", "published.garmnets", "Did you mean 'garments'"),
        ('"Plain v1.0, eps = 0.2" =', '"Plain v1.0, eps=0.2" =', "Did you mean 'Plain v1.0, eps = 0.2'"),
        ('["Clean",', '["Robust accuracy",', "neither an attack nor the clean"),
        ('["Clean",', '["PGD-50",', "neither an attack nor the clean"),
        ('attack = "fgsm"', 'attack = "fgsm,pgd7"', "several attacks"),
        ("title =", 'extends = "mine.toml"\ntitle =', "circle"),
    ],
)
def test_a_bad_study_is_refused_before_any_training(cli, folder, old, new, message):
    Path("mine.toml").write_text(STUDY.replace(old, new))
    outcome = cli("study", "mine.toml", "--out", "out")
    assert outcome.status == 2 and message in outcome.err
    assert not Path("out").exists()


@pytest.mark.parametrize("name", STUDIES)
def test_every_published_figure_of_a_built_in_study_has_its_row(name):
    study = read_definition(name, "paper")
    present = {(cell.data.name, cell.row) for cell in cells(study)}
    assert {(data, row) for data, figures in study.published.items() for row in figures} <= present


@pytest.mark.parametrize("name", STUDIES)
def test_every_small_cell_has_a_valid_recipe_and_audit(name, tmp_path):
    data = "moving-bars" if name == "timing" else "cifar10"
    home = StudyFolder(tmp_path, lambda _, options: load_or_stand_in(data, DataOptions(binning="time")))
    found = cells(read_definition(name, "small"))
    assert found
    for cell in found:
        check_audit(cell, home)


def test_tables_about_the_same_models_share_their_runs(tmp_path):
    home = StudyFolder(tmp_path, load_or_stand_in)

    def runs(name):
        study = read_definition(name, "small")
        return {home.run_folder(home.request(cell, cell.train)) for cell in cells(study)}

    assert len(runs("stod-table1")) == 7
    assert runs("stod-table2") | runs("stod-table3") | runs("stod-table9") | runs("stod-table11") < runs(
        "stod-table1"
    )


def test_a_dry_run_takes_a_step_without_the_data(cli, tmp_path):
    printed = cli("study", "ctrw-table3", "--dry-run", "--out", tmp_path / "out", "--json").json
    assert (printed["runs"], printed["audits"]) == (2, 2) and printed["training_seconds"] > 0
    assert not (tmp_path / "out").exists()


def test_a_dry_run_counts_only_its_shard_and_finds_a_missing_target(cli, folder):
    Path("mine.toml").write_text(STUDY.replace('train.defense = "stod"', 'target = "absent"'))
    Path("one.toml").write_text('extends = "mine.toml"\nseeds = [0]')
    assert (
        cli("study", "one.toml", "--dry-run", "--shard", "1/2", "--out", "out", "--json").json["audits"] == 2
    )
    assert "neither a run folder" in cli("study", "one.toml", "--dry-run", "--out", "out").err
