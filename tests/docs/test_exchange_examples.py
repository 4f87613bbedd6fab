from pathlib import Path

import pytest

import spikeproof
from spikeproof.data.simulation import moving_bars
from tests.docs.examples import SMALLER, run_commands

pytest.importorskip("nir")

TINY = SMALLER | {"export": "--samples 4"}


def test_a_nir_file_is_audited(cli):
    assert "read as snntorch" in run_commands("guides/nir.md", cli, smaller=TINY).out


def test_recordings_become_a_certified_integer_file(cli, monkeypatch):
    monkeypatch.setattr(moving_bars, "SCENES", {"train": range(48), "test": range(48, 56)})
    smaller = TINY | {"audit": "--samples 4 --attacks retime(steps=1)"}
    outcome = run_commands("guides/integer-networks.md", cli, 0, smaller)
    assert "8-bit weights" in outcome.out and "differs in 0 of" in outcome.out
    assert "8 bits" in Path("rounding.html").read_text("utf-8")


def test_a_run_is_fine_tuned_to_fewer_bits(cli):
    run_commands("guides/integer-networks.md", cli, 1)
    assert spikeproof.load("runs/4-bit").bits == 4
