"""Nothing is lost: not another program's files, and not the epochs of an interrupted run."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from spikeproof import InputError
from spikeproof.runs.run import Run
from tests.training import tiny

THEIRS = {
    "run.json": '{"format": 1, "tool": "another"}',
    "model.safetensors": "weights",
    "metrics.jsonl": "{}",
    "references/paper.bib": "@article{}",
    "tensorboard/events.out.tfevents.1.host": "events",
    ".draft.partial": "half",
}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def contents(folder):
    return {p.relative_to(folder).as_posix(): p.read_text() for p in folder.rglob("*") if p.is_file()}


@pytest.mark.parametrize("files", [THEIRS, {"metrics.jsonl": "{}"}, {".lock": "pid 7"}])
def test_overwrite_leaves_another_tools_folder_as_it_is(tmp_path, files):
    write(tmp_path, files)
    with pytest.raises(InputError, match="would be lost"):
        tiny.train(tmp_path, overwrite=True)
    assert contents(tmp_path) == files


def test_overwrite_removes_a_runs_own_twin_and_nothing_beside_it(tmp_path):
    tiny.train(tmp_path, recipe="robust", twin={"epochs": 0}, epochs=0)
    mine = {k: v for k, v in THEIRS.items() if "/" in k or k[0] == "."} | {"references/twin/notes.md": "mine"}
    write(tmp_path, mine)
    tiny.train(tmp_path, epochs=0, overwrite=True)
    assert {name: (tmp_path / name).read_text() for name in mine} == mine
    assert [path.name for path in (tmp_path / "references/twin").iterdir()] == ["notes.md"]


@pytest.mark.parametrize(
    ("command", "name"),
    [("diagnose", "diagnosis.json"), ("diagnose", "steps.npz"), ("demo", "report.html")],
)
def test_no_command_overwrites_a_strangers_file(cli, tmp_path, command, name):
    np.savez(tmp_path / "data.npz", **tiny.images())
    run = [tiny.train(tmp_path / "run", data=tmp_path / "data.npz", epochs=0).folder] * (
        command == "diagnose"
    )
    write(tmp_path / "out", {name: "mine"})
    outcome = cli(command, *run, "--out", tmp_path / "out", "--overwrite")
    assert outcome.status == 2 and "would be lost" in outcome.err
    assert (tmp_path / "out" / name).read_text() == "mine"


@pytest.mark.parametrize("name", ["sheet.png", "sheet.jpg", "sheet.pdf", "sheet.svg", "network.nir"])
def test_a_file_is_set_aside_unless_it_is_our_own(cli, tmp_path, name):
    np.savez(source := tmp_path / "data.npz", **tiny.images())
    command = ["data", source]
    if name.endswith(".nir"):
        pytest.importorskip("nir")
        command = ["export", tiny.train(tmp_path / "run", data=source, epochs=0).folder]
    (tmp_path / name).write_text("mine")
    for _ in range(2):
        assert cli(*command, "--out", tmp_path / name, "--overwrite").status == 0
    assert [path.read_text() for path in tmp_path.glob("*.bak")] == ["mine"]


def test_a_report_that_takes_a_files_name_keeps_the_file(cli, tmp_path):
    run = tiny.train(tmp_path / "run", epochs=0)
    for text in ("first", "second"):
        (tmp_path / "paper.md").write_text(text)
        assert cli("report", run.folder, "--out", tmp_path / "paper.md", "--overwrite").status == 0
    assert [(tmp_path / f"paper.md.{n}.bak").read_text() for n in (1, 2)] == ["first", "second"]


@pytest.mark.parametrize(
    "settings", [{}, {"recipe": "robust", "twin": {"epochs": 2, "batch_size": 8}, "epochs": 0}]
)
def test_an_interrupted_overwrite_resumes(tmp_path, settings):
    whole = tiny.weights(tiny.train(tmp_path, **settings))
    with tiny.killed_at(5):
        tiny.train(tmp_path, **settings, overwrite=True)
    with tiny.counted_steps() as steps:
        assert tiny.weights(tiny.train(tmp_path, **settings, overwrite=True)) == whole
    assert len(steps) == 2  # Of six, four were checkpointed.


def test_overwrite_with_another_recipe_does_not_resume(tmp_path):
    with tiny.killed_at(5):
        tiny.train(tmp_path, overwrite=True)
    with tiny.counted_steps() as steps:
        tiny.train(tmp_path, overwrite=True, learning_rate=0.02)
    assert len(steps) == 6


def test_a_moved_project_with_init_resumes(tmp_path):
    def train(project):
        return tiny.train(project / "run", data=project / "data.npz", init=project / "start", batch_size=6)

    old, new = tmp_path / "old", tmp_path / "new"
    old.mkdir()
    np.savez(old / "data.npz", **tiny.images())
    tiny.train(old / "start", data=old / "data.npz", epochs=0, validation=0.25)
    with tiny.killed_at(5):
        train(old)
    shutil.move(old, new)
    with tiny.counted_steps() as steps:
        train(new)
    assert len(steps) == 2
    assert len(Run(new / "run").validation().test) == 6


def test_a_finished_run_is_not_taken_for_one_of_an_edited_import(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    net = "import torch\nfrom own_parts import sizes\n"
    net += "def build(): return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 3))"
    write(tmp_path, {"net.py": net, "own_parts/sizes.py": "from . import base", "own_parts/base.py": "A = 1"})
    tiny.train("run", model="net.py:build", epochs=0)
    Path("own_parts/base.py").write_text("A = 1  # The same.")
    tiny.train("run", model="net.py:build", epochs=0)
    Path("own_parts/base.py").write_text("A = 2")
    with pytest.raises(InputError, match="the code of your model"):
        tiny.train("run", model="net.py:build", epochs=0)


def test_a_report_on_a_run_leaves_out_the_audit_of_its_deleted_model(cli, tmp_path):
    np.savez(data := tmp_path / "data.npz", **tiny.images())
    run = tiny.train(tmp_path / "run", data=data, model="convnet", epochs=0).folder
    assert cli("audit", run, "--attacks", "fgsm", "--out", run / "audit").status == 0
    report = ["report", run, "--out", tmp_path / "report.md", "--json"]
    assert len(cli(*report).json["audits"]) == 1
    tiny.train(run, data=data, model="convnet", epochs=0, seed=1, overwrite=True)
    after = cli(*report)
    assert after.json["audits"] == [] and "left out" in after.err
