"""Audits of inputs that are not images, on linear models whose exact robust accuracy is known."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import spikeproof

MODEL = '''
import torch
from torch import nn


class LastStep(nn.Module):
    """Class 1 if the first feature of the last step is above `level`."""

    def __init__(self, level=0.5):
        super().__init__()
        self.level = nn.Parameter(torch.tensor(float(level)))

    def forward(self, x):
        _, steps, _ = x.shape
        margin = x[:, steps - 1, 0] - self.level
        return torch.stack([-margin, margin], 1)
'''
exec(MODEL, names := {})
LastStep = names["LastStep"]


def samples(values, shape=(2, 24)):
    x = torch.zeros(len(values), *shape)
    x[:, -1, 0] = torch.tensor(values)
    return x


def test_a_loader_of_signals_is_attacked_within_its_range_and_in_its_units():
    x, y = samples([-4.0, -1, 2, 4]), torch.tensor([0, 0, 1, 1])
    loader = DataLoader(TensorDataset(x, y), batch_size=3, shuffle=True, drop_last=True)
    result = spikeproof.audit(LastStep(), loader, range=(-4, 4), eps=2, attacks="pgd")
    assert (result.clean.accuracy, result.robust.accuracy, result.subject.kind) == (1, 0.5, "signal")
    assert abs(result.adversarial.x).max() <= 4 and result.adversarial.x.shape == x.shape


@pytest.mark.parametrize(("values", "kind"), [([0.1, 0.45, 0.55, 0.9], "signal"), ([0.0, 0, 1, 1], "spikes")])
def test_three_axes_get_no_channel_where_the_model_takes_none(values, kind):
    x = samples(values)
    result = spikeproof.audit(LastStep(), x, [0, 0, 1, 1], eps=0.1, attacks="fgsm", adversarial=x)
    assert (result.subject.shape, result.subject.kind) == ((2, 24), kind)
    assert (result.clean.accuracy, result.robust.accuracy) == (1, 0.5 if kind == "signal" else 1)


@pytest.mark.parametrize("first", [nn.Conv2d(1, 1, 1), nn.Identity()])
def test_grey_images_keep_their_channel(first):
    model = nn.Sequential(first, nn.Flatten(), nn.Linear(48, 2))
    x = samples([0.1, 0.9])
    with torch.no_grad():
        model[2].bias[1] -= (model(x[:, None]) @ torch.tensor([-1.0, 1])).mean()  # One sample for each class.
    result = spikeproof.audit(model, x, model(x[:, None]).argmax(1), eps=0.1, attacks="fgsm")
    assert (result.subject.shape, result.subject.kind) == ((1, 2, 24), "image")


def test_bytes_of_a_signal_are_not_taken_for_pixels():
    with pytest.raises(spikeproof.InputError, match="may be no pixels"):
        spikeproof.audit(LastStep(), samples([0.0, 255], (6, 24)).byte(), [0, 1], attacks="fgsm")


def test_spike_trains_from_the_command_line(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("last_step.py").write_text(MODEL)
    np.savez("trains.npz", x=samples([0.0, 0, 1, 5], (30, 8)).byte(), y=[0, 0, 1, 1])
    command = [
        "audit",
        "last_step.py:LastStep",
        "--data",
        "trains.npz",
        "--eps",
        "1",
        "--attacks",
        "pgd",
        "--out",
        "a",
    ]
    assert "--range" in cli(*command).err
    assert cli(*command, "--range", "0,inf").status == 0
    record = json.loads(Path("a/audit.json").read_text())
    assert (record["subject"]["kind"], record["subject"]["scaled"], record["robust"]["accuracy"]) == (
        "spikes",
        False,
        0.25,
    )
