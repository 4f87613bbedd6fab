from pathlib import Path

import pytest

import spikeproof
from tests.docs.examples import SMALLER, run_commands

pytest.importorskip("nir")

TINY = SMALLER | {"export": "--samples 4"}


def test_a_nir_file_is_audited(cli):
    assert "read as snntorch" in run_commands("guides/nir.md", cli, smaller=TINY).out


def test_a_run_becomes_integer_files(cli):
    outcome = run_commands(
        "guides/integer-networks.md", cli, 0, TINY | {"audit": "--samples 4 --attacks fgsm"}
    )
    assert "8-bit weights" in outcome.out and "float network has an accuracy" in outcome.out
    assert Path("net.nir").exists() and "net_certify_linf" in Path("net.c").read_text()


def test_a_run_is_fine_tuned_to_fewer_bits(cli):
    run_commands("guides/integer-networks.md", cli, 1)
    assert spikeproof.load("runs/4-bit").bits == 4
