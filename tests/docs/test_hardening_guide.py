import json
from pathlib import Path

import pytest

from spikeproof import seeds
from tests.docs.examples import ROOT, run_commands, run_python


def test_a_weak_snntorch_checkpoint_becomes_a_certified_one(cli, monkeypatch):
    pytest.importorskip("snntorch")
    monkeypatch.syspath_prepend(ROOT / "examples")
    with seeds.global_seed(0):
        run_commands("guides/harden.md", cli, smaller={"harden": "--epochs 4 --attacks fgsm --samples 50"})
    outcome = json.loads(Path("hardened/hardening.json").read_text())["outcome"]
    assert outcome["method"] == "bounds" and outcome["before"]["certified"] is None
    assert outcome["after"]["certified"]["accuracy"] > 0.25
    names = run_python("guides/harden.md")
    assert names["proved"].float().mean() > 0.25 and names["model"][1].weight.grad.any()
    assert (names["x_adv"] - names["x"]).abs().max() == pytest.approx(0.1)
