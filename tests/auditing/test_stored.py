"""A stored audit, finished or not, never stands for a model that has changed since."""

import importlib
import json
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import spikeproof
from spikeproof.auditing.cascade.levels import LEVELS
from spikeproof.auditing.running.resume import JOURNAL
from spikeproof.records.folders import HoldsOtherWork
from tests.auditing.toys import blobs, trained

pytestmark = pytest.mark.filterwarnings("ignore:Clean accuracy")

Y = torch.arange(12) % 2
# Black or white, so that rounding changes no clean input.
X = (torch.arange(16) < 8 + 2 * Y[:, None] - 1).float().view(12, 1, 4, 4)
EPS = 0.3
ATTACK = """
import edited_reach

def attack(target, x, y, threat):
    return threat.project(x + edited_reach.REACH * (1 - 2 * y).view(-1, 1, 1, 1), x)
"""
MODEL = """
from torch import nn
import edited_helper

class Net(nn.Module):
    def forward(self, x):
        return edited_helper.logits(x)
"""
OWN = """
import torch

class Net(torch.nn.Linear):
    def __init__(self):
        super().__init__(1, 1)

    def forward(self, x):
        lead = {} * self.weight.abs() * (x.flatten(1)[:, 7:9].sum(1, keepdim=True) - 1)
        return torch.cat([-lead, lead], 1)
"""
HELPER = """
import torch

def logits(x):
    lead = {} * (x.flatten(1)[:, 7:9].sum(1) - 1)
    return torch.stack([-lead, lead], 1)
"""


class Killed(BaseException):
    pass


class Counter(nn.Module):
    """Tells 7 white pixels from 9. With `rounds` it withstands ε on every sample, and otherwise on none."""

    def __init__(self, noise=0.0):
        super().__init__()
        self.rounds, self.sign, self.noise, self.killer = True, 1, noise, None

    def forward(self, x):
        if self.killer and x.requires_grad and next(self.killer, None) is None:
            raise Killed
        x = x + (x.round() - x).detach() if self.rounds else x
        lead = self.sign * (x.flatten(1).sum(1) - 8)
        lead = lead + self.noise * torch.randn(len(x)) if self.noise else lead
        return torch.stack([-lead, lead], 1)


@pytest.fixture(autouse=True)
def few_draws(monkeypatch, blank_pages):
    monkeypatch.setitem(LEVELS, "standard", replace(LEVELS["standard"], choosing_draws=2, scoring_draws=4))
    monkeypatch.setattr("spikeproof.auditing.checks.convergence.HINT_SAMPLES", 0)


def audited(model, out, **options):
    return spikeproof.audit(model, X, Y, EPS, attacks="fgsm,pgd(steps=4),cw20", draws=1, out=out, **options)


def store(model, out, finished):
    if finished:
        assert audited(model, out).robust.accuracy == 1
        return
    model.killer = iter(range(1, 20))
    with pytest.raises(Killed):
        audited(model, out)
    model.killer = None
    assert sum(name.endswith(".forward") for name in load_file(out / JOURNAL)) == 2


@pytest.mark.parametrize("finished", [True, False], ids=["finished", "unfinished"])
@pytest.mark.parametrize("noise", [0.0, 0.01], ids=["plain", "randomized"])
@pytest.mark.parametrize("edit", [{"sign": -1}, {"rounds": False}], ids=["answers-change", "answers-stay"])
def test_an_edited_attribute_never_gives_the_old_figure(tmp_path, edit, noise, finished):
    model = Counter(noise)
    store(model, tmp_path / "edited", finished)
    store(model, tmp_path / "same", finished)
    assert audited(model, tmp_path / "same").robust.accuracy == 1
    vars(model).update(edit)
    with pytest.raises(HoldsOtherWork, match="--overwrite"):
        audited(model, tmp_path / "edited")
    assert audited(model, tmp_path / "edited", overwrite=True).robust.accuracy == 0


def test_an_edit_that_changes_only_the_logits_shows(tmp_path):
    model = Counter()
    audited(model, tmp_path)
    model.sign = 1.01
    with pytest.raises(HoldsOtherWork, match="other logits"):
        audited(model, tmp_path)


def test_saving_does_not_replace_the_audit_of_the_model_as_it_was(tmp_path):
    model = Counter()
    audited(model, tmp_path)
    model.rounds = False
    with pytest.raises(HoldsOtherWork):
        audited(model, None).save(tmp_path)


@pytest.mark.parametrize("target", ["edited_model.py:Net", "edited_model:Net"])
def test_an_edited_import_is_refused_or_gets_a_folder_of_its_own(tmp_path, monkeypatch, cli, target):
    def audit(sign, *options):
        (tmp_path / "edited_helper.py").write_text(HELPER.format(sign))
        for name in [name for name in sys.modules if name.startswith("edited_")]:
            del sys.modules[name]
        importlib.invalidate_caches()
        return cli(
            "audit", target, "--data", "test.npz", "--eps", EPS, "--attacks", "fgsm", "--json", *options
        )

    monkeypatch.chdir(tmp_path)
    np.savez("test.npz", x=X, y=Y)
    (tmp_path / "edited_model.py").write_text(MODEL)
    before = audit(1).json
    after = audit(-1).json
    assert (before["robust"]["accuracy"], after["robust"]["accuracy"]) == (1, 0)
    assert after["folder"] == before["folder"] + "-2" and audit(1).json == before
    refused = audit(-1, "--out", before["folder"], "--require", 0.5)
    assert refused.status == 2 and "another model" in refused.err


def test_a_trusted_audit_that_missed_spiking_layers_is_not_read_back(tmp_path):
    model, (x, y) = trained(spiking=True), blobs(8, 1)
    spikeproof.audit(model, x, y, 0.01, attacks="fgsm", out=tmp_path)
    record = json.loads((tmp_path / "audit.json").read_text())
    record |= {"trusted": True, "spiking_layers": {"found": 0, "swapped": 0}}
    (tmp_path / "audit.json").write_text(json.dumps(record))
    with pytest.raises(HoldsOtherWork, match="reaches 1 spiking layers, where it reached 0"):
        spikeproof.audit(model, x, y, 0.01, attacks="fgsm", out=tmp_path)


def test_a_page_that_the_user_put_in_the_reports_place_is_kept(tmp_path, monkeypatch):
    audited(Counter(), tmp_path)
    monkeypatch.undo()
    (tmp_path / "report.html").write_text("mine")
    spikeproof.audit(Counter(), X, Y, EPS, attacks="fgsm", out=tmp_path, overwrite=True)
    assert (tmp_path / "report.html.1.bak").read_text() == "mine"


def test_an_edit_to_what_the_users_attack_imports_shows(tmp_path):
    model, options = Counter(), {"attacks": f"{tmp_path}/mine.py:attack", "out": tmp_path / "audit"}
    model.rounds = False
    (tmp_path / "mine.py").write_text(ATTACK)
    (tmp_path / "edited_reach.py").write_text("REACH = 0")
    for _ in range(2):
        assert spikeproof.audit(model, X, Y, EPS, **options).robust.accuracy == 1
    (tmp_path / "edited_reach.py").write_text("REACH = 1")
    with pytest.raises(HoldsOtherWork, match="that your attack imports"):
        spikeproof.audit(model, X, Y, EPS, **options)


def test_what_pytorch_prints_for_its_layers_orphans_no_audit(tmp_path, monkeypatch):
    model, (x, y) = trained(), blobs(8, 1)
    first = spikeproof.audit(model, x, y, 0.01, attacks="fgsm", out=tmp_path)
    monkeypatch.setattr(nn.Module, "__repr__", lambda _: "otherwise")
    assert spikeproof.audit(model, x, y, 0.01, attacks="fgsm", out=tmp_path).seconds == first.seconds


@pytest.mark.parametrize("sign", [1, 1.01])
def test_another_release_may_build_the_same_function_from_other_modules(tmp_path, monkeypatch, sign):
    first, rebuilt = audited(Counter(), tmp_path), nn.Sequential(Counter())
    with pytest.raises(HoldsOtherWork):
        audited(rebuilt, tmp_path)
    monkeypatch.setattr("spikeproof.auditing.stored.version", lambda _: "99")
    rebuilt[0].sign = sign
    if sign == 1:
        assert audited(rebuilt, tmp_path).seconds == first.seconds
    else:
        with pytest.raises(HoldsOtherWork, match="other logits"):
            audited(rebuilt, tmp_path)


def test_an_edited_code_file_never_gives_the_runs_old_figure(tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    np.savez("data.npz", x_train=X, y_train=Y, x_test=X, y_test=Y)
    (tmp_path / "own.py").write_text(OWN.format(1))
    spikeproof.train("run", data="data.npz", model="own.py:Net", epochs=0)
    command = ["audit", "run", "--code", "own.py:Net", "--attacks", "fgsm", "--out", "audit", "--json"]
    assert cli(*command).json["robust"]["accuracy"] == 1
    (tmp_path / "own.py").write_text(OWN.format(-1))
    assert "another model" in cli(*command).err
    assert cli(*command, "--overwrite").json["robust"]["accuracy"] == 0
