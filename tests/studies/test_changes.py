"""What a study does when its files have changed or moved since it last ran."""

import csv
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from spikeproof.records.audit import read_audit
from spikeproof.studies.definition import read_definition

STUDY = """
data = [{ name = "left", location = "left/data.npz" }, { name = "right", location = "right/data.npz" }]
columns = ["Clean", { name = "Mine", attack = "attack.py:attack" }]
audit = { eps = 1, level = "" }
rows = [{ name = "Theirs", target = "theirs.py:build" }]
"""
# Its class is the brightness of the image, in thirds.
MODEL = """
import torch, helper
class Net(torch.nn.Module):
    def forward(self, x):
        return -(x.flatten(1).mean(1, keepdim=True) - torch.tensor(helper.CENTRES)) ** 2
def build(): return Net()
"""


@pytest.fixture(autouse=True)
def _project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    y = np.arange(6) % 3
    for name in ("left", "right"):
        Path(name).mkdir()
        np.savez(f"{name}/data.npz", x=np.ones((6, 1, 4, 4), "f") * (y[:, None, None, None] + 0.5) / 3, y=y)
    Path("mine.toml").write_text(STUDY)
    Path("theirs.py").write_text(MODEL)
    write_helper([1 / 6, 3 / 6, 5 / 6])
    write_attack("x")
    yield
    write_helper([])


def write_helper(centres):
    Path("helper.py").write_text(f"CENTRES = {centres}")
    modules = sys.modules
    for name in [name for name in modules if name == "helper" or name.startswith("theirs_")]:
        del modules[name]  # As a new process would find them.


def write_attack(result):
    Path("attack.py").write_text(f"def attack(target, x, y, threat): return {result}")


def study(cli, file="mine.toml"):
    """The exit status, and the figures of each data set's only cell."""
    outcome = cli("study", file, "--out", "out", "--json")
    assert outcome.out, outcome.err
    cells = [table["rows"][0]["outcomes"][0] for table in json.loads(outcome.out)["tables"]]
    return outcome.status, [cell["measured"] and cell["measured"]["columns"] for cell in cells]


def table():
    with Path("out/mine-small.csv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_an_edited_attack_or_model_is_measured_again(cli):
    assert study(cli) == (0, [[1, 1], [1, 1]])
    assert [row["Data"] for row in table()] == ["left", "right"]
    write_attack("x * 0")
    assert study(cli) == (0, [[1, pytest.approx(1 / 3)]] * 2)
    write_helper([3 / 6, 5 / 6, 1 / 6])
    assert study(cli) == (0, [[0, 0], [0, 0]])


def test_a_cell_whose_data_has_gone_keeps_its_figures_and_fails_the_command(cli):
    study(cli)
    shutil.move("right", "elsewhere")
    assert study(cli) == (1, [[1, 1], [1, 1]])
    assert "failed; earlier figures" in table()[1]["Status"]
    Path("mine.toml").write_text(STUDY.replace("eps = 1", "eps = 0.5"))
    assert study(cli) == (1, [[1, 1], None])


def test_another_study_of_the_same_name_is_refused(cli):
    study(cli)
    before = Path("out/mine-small.json").read_text()
    Path("left/mine.toml").write_text(STUDY.replace("eps = 1", "eps = 0.5"))
    refused = cli("study", "left/mine.toml", "--out", "out")
    assert refused.status == 2 and "another study" in refused.err
    Path("out/mine-small.md").write_text("My own notes.")
    assert "would be lost" in cli("study", "mine.toml", "--out", "out").err
    assert Path("out/mine-small.json").read_text() == before
    assert Path("out/mine-small.md").read_text() == "My own notes."


@pytest.mark.parametrize("suffix", [".html", ".md", ".tex", ".csv"])
def test_an_edited_table_is_kept(cli, suffix):
    study(cli)
    path = Path(f"out/mine-small{suffix}")
    written = path.read_text(encoding="utf-8")
    path.write_text(f"{written}My remark.", encoding="utf-8")
    study(cli)
    assert [kept.read_text(encoding="utf-8") for kept in Path("out").glob("*.bak")] == [
        f"{written}My remark."
    ]
    assert path.read_text(encoding="utf-8") == written


def test_seeds_are_checkpoints_that_share_their_samples(cli):
    Path("linear.py").write_text(
        "from torch import nn\ndef build(): return nn.Sequential(nn.Flatten(), nn.Linear(16, 3))"
    )
    for seed in range(3):
        torch.save({"1.weight": torch.zeros(3, 16), "1.bias": torch.eye(3)[seed]}, f"seed{seed}.pt")
    Path("seeds.toml").write_text(
        'seeds = [0, 1, 2]\ndata = ["left/data.npz"]\naudit = { eps = 0.1, level = "quick", samples = 4 }\n'
        'rows = [{ name = "One", target = "linear.py:build", audit.weights = "seed0.pt" },'
        '{ name = "Three", target = "linear.py:build", audit.weights = "seed{seed}.pt" }]'
    )
    one, three = cli("study", "seeds.toml", "--out", "out", "--json").json["tables"][0]["rows"]
    assert len(one["outcomes"]) == 1
    text = Path("out/seeds-small.md").read_text(encoding="utf-8")
    assert "one checkpoint" in text and "Small scale" not in text
    assert (
        cli("report", "out/seeds-small.json", "--out", "curves.svg", "--json").json["audits"][-1]["label"]
        == "Three"
    )
    audits = [read_audit(Path("out", outcome["audit"])) for outcome in three["outcomes"]]
    assert len({tuple(audit.sample_ids) for audit in audits}) == 1
    # Each checkpoint always answers its own class, so on shared samples their accuracies add up to 1.
    assert sum(audit.clean.accuracy for audit in audits) == pytest.approx(1)
    assert "±" not in text.split("| One")[1].split("\n")[0]


def test_a_study_that_extends_a_built_in_one_has_its_own_captions():
    Path("more.toml").write_text('extends = "ctrw-table1"')
    ours, extended = (read_definition(name, "small") for name in ("ctrw-table1", "more.toml"))
    assert ours.title and ours.notes and not (extended.title or extended.notes)


def test_a_column_is_what_its_name_says():
    columns = '["Clean", "PGD-7", "FGSM", "APGD-CE", "Natural accuracy", { name = "A", attack = "none" }]'
    Path("columns.toml").write_text(f'extends = "mine.toml"\ncolumns = {columns}')
    attacks = [column.attack for column in read_definition("columns.toml", "small").columns]
    assert attacks == [None, "pgd7", "fgsm", "apgd-ce", None, None]


def test_a_row_finds_its_published_figure_however_its_accent_was_typed():
    text = 'extends = "mine.toml"\nsource = "s"\nrows = ["Cafe\u0301"]\npublished.left."Caf\u00e9" = [1, 2]'
    Path("accents.toml").write_text(text, encoding="utf-8")
    accented = read_definition("accents.toml", "small")
    assert accented.published["left"][accented.rows[0].name] == [1, 2]
