"""Saving, resuming and refusing, and several processes on one audit."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import spikeproof
from spikeproof.auditing.result import AuditResult
from spikeproof.auditing.running import resume as journal
from spikeproof.records.audit import read_audit
from tests.auditing.toys import EPS, Tricked, blobs, trained
from tests.forks import COMMAND_LINE, torchrun

X, Y = blobs(40, 1)
ROOT = Path(__file__).parents[2]
SHORT = {"eps": EPS, "attacks": "pgd"}


def findings(record):
    """The record without what differs between two runs that found the same."""
    varying = {
        "seconds": True,
        "ranks": True,
        "attacks": {"__all__": {"seconds"}},
        "curve": {"__all__": {"attacks"}},
    }
    return record.model_dump(exclude=varying)


class Fuse:
    """Counts a model's calls, and at one of them copies `folder` as a kill would leave it."""

    def __init__(self, at=None, folder=None, copy=None):
        self.calls, self.at, self.folder, self.copy = 0, at, folder, copy

    def __call__(self, x):
        self.calls += 1
        if self.calls == self.at:
            shutil.copytree(self.folder, self.copy)
        return x


def test_a_killed_audit_resumes_to_the_same_result(tmp_path, monkeypatch, blank_pages):
    monkeypatch.setattr(journal.Journal, "is_due", lambda _: True)
    whole, killed = tmp_path / "whole", tmp_path / "killed"
    options = {"eps": [EPS / 2, EPS], "level": "quick", "batch_size": 16}
    first, second, third = Fuse(1000, whole, killed), Fuse(), Fuse()
    expected = spikeproof.audit(Tricked(trained(), first), X, Y, out=whole, **options)
    with pytest.raises(spikeproof.InputError, match="unfinished audit"):
        spikeproof.audit(Tricked(trained(), Fuse()), X, Y, out=killed, seed=1, **options)
    resumed = spikeproof.audit(Tricked(trained(), second), X, Y, out=killed, **options)
    assert findings(resumed.record) == findings(expected.record)
    assert np.array_equal(resumed.adversarial.x, expected.adversarial.x)
    assert 100 < second.calls < first.calls - 600 and not (killed / journal.JOURNAL).exists()
    finished = spikeproof.audit(Tricked(trained(), third), X, Y, out=killed, **options)
    assert third.calls < 150 and finished.record == resumed.record


def test_another_audit_is_replaced_only_on_request(tmp_path, blank_pages):
    spikeproof.audit(trained(), X, Y, **SHORT).save(tmp_path)
    stored = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    changed = trained()
    changed[1].bias.data[0] += 0.01
    for model, x, options in [(changed, X, {}), (trained(), X.flip(0), {}), (trained(), X, {"seed": 1})]:
        with pytest.raises(spikeproof.InputError, match="--overwrite"):
            spikeproof.audit(model, x, Y, **SHORT, **options, out=tmp_path)
    assert stored == {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    spikeproof.audit(trained(), X, Y, **SHORT, seed=1, out=tmp_path, overwrite=True)
    assert read_audit(tmp_path).seed == 1


@pytest.mark.parametrize(
    "name", ["report.html", "adversarial.npz", "recipe.toml", "audit.json", "progress.safetensors"]
)
@pytest.mark.parametrize("overwrite", [False, True])
def test_a_folder_with_other_work_is_refused(tmp_path, name, overwrite):
    (tmp_path / name).write_text("mine")
    with pytest.raises(spikeproof.InputError, match="holds"):
        spikeproof.audit(trained(), X, Y, **SHORT, out=tmp_path, overwrite=overwrite)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_an_audit_of_format_1_still_opens(tmp_path, cli):
    stored = Path(__file__).parent / "format1"
    result = AuditResult.read(stored)
    assert result.format == 1 and result.samples == len(result.adversarial.x) == 8
    assert result.robust.accuracy == (result.adversarial.prediction == result.adversarial.y).mean()
    assert cli("report", stored, "--out", tmp_path / "table.md").status == 0


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / "audit.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(spikeproof.InputError, match="upgrade"):
        read_audit(tmp_path)


def test_two_ranks_count_each_sample_once_and_agree_with_one_process(tmp_path, cli, blank_pages):
    np.savez(tmp_path / "test.npz", x=X, y=Y)
    arguments = ["audit", "tests.auditing.toys:trained", "--data", tmp_path / "test.npz", "--eps", EPS]
    arguments += ["--level", "quick", "--batch-size", 8, "--json", "--out"]
    two = torchrun(tmp_path, COMMAND_LINE, *arguments, tmp_path / "two")
    assert two.returncode == 0, two.stderr
    assert json.loads(two.stdout)["ranks"] == 2 and cli(*arguments, tmp_path / "one").json["ranks"] == 1
    sharded, single = AuditResult.read(tmp_path / "two"), AuditResult.read(tmp_path / "one")
    assert findings(sharded.record) == findings(single.record)
    assert sharded.adversarial.index.tolist() == list(range(40))
    assert np.allclose(sharded.adversarial.x, single.adversarial.x, atol=1e-4)


def test_an_idle_rank_may_wait_for_days(cli, tmp_path, monkeypatch):
    def join(*_, timeout, **__):
        raise spikeproof.InputError(f"Waits for {timeout.days} days.")

    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setattr(
        torch.distributed, "rendezvous", lambda _: iter([(torch.distributed.HashStore(), 0, 2)])
    )
    monkeypatch.setattr(torch.distributed, "init_process_group", join)
    np.savez(data := tmp_path / "test.npz", x=X, y=Y)
    assert "Waits for 7 days" in cli("audit", "tests.auditing.toys:trained", "--data", data).err
