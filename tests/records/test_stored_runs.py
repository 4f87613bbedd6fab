"""Runs that released versions stored must keep opening. Never regenerate these folders."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import spikeproof
from spikeproof.records.study import read_study
from spikeproof.reporting.study import write_study
from spikeproof.runs.run import Run

STORED = Path(__file__).parent / "stored" / "format-1"


def test_a_finished_run_gives_the_logits_that_it_gave():
    with np.load(STORED / "garments.npz") as data:
        x, logits = torch.tensor(data["x_test"]), torch.tensor(data["logits"])
    run = Run(STORED / "finished")
    torch.testing.assert_close(run.load()(x), logits, atol=1e-4, rtol=0)
    assert (run.recipe.defense, run.facts.shape, len(run.metrics)) == (["stod", "at"], (1, 8, 8), 12)


def test_an_unfinished_run_resumes(tmp_path):
    folder = shutil.copytree(STORED / "unfinished", tmp_path / "run")
    before = Run(folder).metrics
    run = spikeproof.train(folder, folder / "recipe.toml", data=STORED / "garments.npz", device="cpu")
    assert run.finished and run.metrics[: len(before)] == before and len(before) == 1


def test_a_study_record_is_rendered(tmp_path):
    write_study(read_study(STORED / "study.json"), tmp_path / "study")
    assert "91.25" in (tmp_path / "study.md").read_text()


def test_a_newer_format_is_refused_with_the_remedy(tmp_path):
    folder = shutil.copytree(STORED / "finished", tmp_path / "run")
    recipe = folder / "recipe.toml"
    recipe.write_text(recipe.read_text().replace("format = 1", "format = 2"))
    with pytest.raises(spikeproof.InputError, match="upgrade spikeproof"):
        spikeproof.load(folder)
