"""Two gloo ranks on this machine, started by torchrun."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import spikeproof
from tests.forks import COMMAND_LINE, torchrun
from tests.training import tiny

WITNESS = """
import os, signal
from pathlib import Path
from safetensors.torch import save_file
import spikeproof

class Witness(spikeproof.Defense):
    def after_update(self, step):
        rank = os.environ["RANK"]
        if rank == "1" and step.epoch == 3 and Path("kill").exists():
            Path("kill").unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        if step.epoch == step.epochs:
            state = {key: value.clone().contiguous() for key, value in step.model.state_dict().items()}
            noise = step.model.layers.encoder(step.x.new_full((1, 1, 8, 8), 0.5))
            save_file({**state, "noise": noise}, f"rank{rank}.safetensors")
"""


TWICE = """
import os, time, torch
from spikeproof.ranks import joined_ranks

for late in "01":
    time.sleep(0.5 * (os.environ["RANK"] == late))
    with joined_ranks(torch.device("cpu")):
        torch.distributed.all_reduce(count := torch.ones(()))
        print(f"{count} joined")
"""


def train(folder, out):
    command = "train --data d.npz --defense stod,at,witness.py:Witness --epochs 4"
    settings = (
        "--set width=0.125 --set batch_size=8 --set encoder=rate --set accumulate=2 --device cpu --json"
    )
    return torchrun(folder, COMMAND_LINE, *command.split(), *settings.split(), "--out", out)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    np.savez(folder / "d.npz", **tiny.images(count=27))
    (folder / "witness.py").write_text(WITNESS)
    done = train(folder, "whole")
    assert done.returncode == 0, done.stderr
    return folder, done, [load_file(folder / f"rank{rank}.safetensors") for rank in (0, 1)]


def test_ranks_agree_on_orthogonal_kernels_and_weights_but_draw_differently(job):
    folder, _, (first, second) = job
    model = spikeproof.load(folder / "whole", code=f"{folder}/witness.py:Witness")
    for name, parameter in model.named_parameters():
        assert torch.equal(first[name], second[name]) and torch.equal(first[name], parameter), name
    assert model.layers.stod.orthogonality_error() < 1e-5
    assert not torch.equal(first["noise"], second["noise"])


def test_one_rank_writes_and_prints(job):
    folder, done, _ = job
    assert done.stdout.count('"ranks": 2') == done.stderr.count("epoch 4/4: loss") == 1
    assert len((folder / "whole/metrics.jsonl").read_text().splitlines()) == 4


def test_a_killed_rank_ends_the_job_and_the_same_command_resumes_it(job):
    folder, *_ = job
    (folder / "kill").touch()
    assert train(folder, "killed").returncode != 0
    assert "after 2 epochs" in train(folder, "killed").stderr
    assert (folder / "killed/model.safetensors").read_bytes() == (
        folder / "whole/model.safetensors"
    ).read_bytes()


def test_a_script_may_join_the_ranks_again_as_when_it_trains_and_then_audits(tmp_path):
    (tmp_path / "twice.py").write_text(TWICE)
    done = torchrun(tmp_path, "twice.py")
    assert done.stdout.count("2.0 joined") == 4, done.stderr
