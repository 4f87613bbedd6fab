"""Each way of failing has its message and its exit status."""

import errno
import math
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from pydantic import ValidationError
from safetensors.torch import load_file, save_file

from spikeproof.defenses.catalog import DEFENSES
from spikeproof.ranks import rank, ranks
from spikeproof.records.settings import Settings
from spikeproof.runs.recipe import Recipe
from tests.training import tiny


def no_memory():
    with pytest.raises(RuntimeError) as caught:
        torch.empty(2**60, dtype=torch.uint8)
    return caught.value


@pytest.mark.parametrize("command", ["train", "audit", "diagnose", "predict", "study", "demo"])
@pytest.mark.parametrize(
    ("error", "status", "message"),
    [
        (no_memory(), 2, "out of memory"),
        (MemoryError(), 2, "out of memory"),
        (OSError(errno.ENOSPC, "No space left on device"), 2, "disk is full"),
        (KeyError("surprise"), 3, "did not foresee this KeyError"),
        (EOFError(), 3, "did not foresee"),
        (SystemExit(0), 3, "did not foresee"),
    ],
)
def test_a_failure_is_never_taken_for_a_verdict(
    cli, run, tmp_path, monkeypatch, command, error, status, message
):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", Mock(side_effect=error))
    out = ["--out", tmp_path / "out"]
    arguments = {"audit": [run], "diagnose": [run], "predict": [run, "x.npy"], "study": ["ctrw-eot", *out]}
    outcome = cli(command, *arguments.get(command, out))
    assert outcome.status == status and message in outcome.err
    assert ("Traceback" in outcome.err) == (status == 3)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    np.savez(folder / "data.npz", **tiny.images())
    return tiny.train(folder / "run", data=folder / "data.npz", epochs=0).folder


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_disk_names_the_file(cli, run, tmp_path, monkeypatch):
    real = Path.write_bytes
    monkeypatch.setattr(Path, "write_bytes", lambda _, content: real(Path("/dev/full"), content))
    outcome = cli("report", run, "--out", tmp_path / "paper.md")
    assert outcome.status == 2 and "disk is full" in outcome.err and "paper.md" in outcome.err


@pytest.mark.parametrize("command", ["diagnose", "predict"])
def test_weights_that_are_not_finite_are_refused(cli, tmp_path, command):
    np.savez(tmp_path / "data.npz", **tiny.images())
    run = tiny.train(tmp_path / "run", data=tmp_path / "data.npz", epochs=0).folder
    weights = load_file(run / "model.safetensors")
    # Behind a spike, which would hide it: a neuron that gets NaN stays silent.
    next(tensor for tensor in weights.values() if tensor.ndim == 4).fill_(math.nan)
    save_file(weights, run / "model.safetensors")
    outcome = cli(command, run, *[tmp_path / "data.npz"] * (command == "predict"))
    assert (outcome.status, outcome.out) == (2, "") and "not finite" in outcome.err


@pytest.mark.parametrize("setting", [f"batch_size={10**18}", "learning_rate=1e300", "neuron.threshold=1e300"])
def test_a_number_past_its_limit_is_refused_with_the_limit(cli, tmp_path, setting):
    outcome = cli("train", "--set", setting, "--out", tmp_path / "run")
    assert outcome.status == 2 and "less than or equal to 1000000" in outcome.err


@pytest.mark.parametrize("settings", [Recipe, *DEFENSES.values()])
def test_every_number_of_a_recipe_has_an_upper_limit(settings):
    def takes(table, key, value):
        try:
            table.model_validate({key: value})
        except ValidationError:
            return False
        return True

    tables = [settings, *(type(value) for _, value in settings() if isinstance(value, Settings))]
    keys = [(table, key) for table in tables for key in table.model_fields]
    free = {key for table, key in keys if takes(table, key, 10**21) or takes(table, key, [10**21])}
    assert free <= {"split_seed", "tau"}  # One is only hashed, and the other may be infinite.


def test_a_build_without_distributed_support_is_one_process(monkeypatch):
    monkeypatch.setattr(torch.distributed, "is_available", lambda: False)
    monkeypatch.delattr(torch.distributed, "is_initialized")
    assert (rank(), ranks()) == (0, 1)
