import os
import re
import subprocess
import sys

import pytest

import spikeproof


def python(*arguments, **environment):
    command = [sys.executable, *arguments]
    return subprocess.run(
        command, capture_output=True, text=True, errors="replace", env=os.environ | environment
    )


def test_help_names_every_command_without_importing_torch():
    done = python("-X", "importtime", "-m", "spikeproof", "--help")
    listed = set(re.findall(r"^\W+(\w+)  ", done.stdout, re.MULTILINE))
    assert listed >= {"demo", "train", "audit", "diagnose", "predict", "report", "study", "data", "list"}
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported and "torch" not in imported


def test_output_survives_a_stream_that_cannot_carry_greek():
    done = python("-m", "spikeproof", "audit", "--help", PYTHONIOENCODING="cp1252")
    assert done.returncode == 0 and "--eps" in done.stdout


def test_list_has_what_the_manual_promises(cli):
    names = cli("list", "--json").json
    assert list(names) == ["models", "defenses", "attacks", "data", "recipes", "studies"]
    assert {"spiking-convnet", "spiking-vgg11", "sew-resnet18", "resnet20", "vit-s"} <= set(names["models"])
    assert {"none", "stod", "ctrw", "at", "hire", "trades", "adv-bnn"} <= set(names["defenses"])
    assert {"fgsm", "pgd7", "sa-pgd", "square", "sda"} <= set(names["attacks"])
    assert not [name for name in names["studies"] if name.startswith("_")]
    assert {"robust", "robust-twin", "stod-imagenet"} <= set(names["recipes"])
    assert "stod-table1" in names["studies"] and "fashion-mini" in names["data"]


@pytest.mark.parametrize("package", [spikeproof, spikeproof.nn])
def test_every_public_name_exists_and_is_documented(package):
    assert all(getattr(package, name).__doc__ for name in package.__all__)


def test_a_name_cannot_drive_the_terminal(cli):
    outcome = cli("predict", "\x1b[2Jrun", "x.png")
    assert outcome.status == 2 and "\x1b" not in outcome.err and r"\x1b[2Jrun" in outcome.err
