"""A whole manual's commands at a size that takes seconds, in one folder, so that each may use what another made."""

import inspect
import runpy
import shutil
import sys
from contextlib import chdir
from dataclasses import fields, replace
from functools import cache
from unittest.mock import patch

import numpy as np
import pytest
import typer.main
from PIL import Image

from docs.generate.pages import ROOT
from spikeproof import seeds
from spikeproof.auditing.cascade.levels import LEVELS
from spikeproof.auditing.running.worker import Worker
from spikeproof.cli.app import app
from spikeproof.data.named import sets
from spikeproof.data.simulation import moving_bars

KEYS = {"width": 0.0625, "train_samples": 20, "batch_size": 10, "gtc_batches": 1}
# Later flags win. Each goes to every command that has it.
FLAGS = ["--epochs 1", "--samples 2", "--draws 1", "--curvature-samples 1", "--overwrite"]
FEWEST = {"steps": 1, "queries": 2, "restarts": 1, "targets": 1, "rivals": 1}
STUDY = """
title = "Tiny"
small = { train = { width = 0.0625, epochs = 1, train_samples = 20 }, audit = { samples = 2, level = "" } }
data = [{ name = "few", location = "fashion-mini" }]
columns = ["Clean", "FGSM"]
rows = [{ name = "Plain" }]
"""


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """A little of fashion-mini, and what the pages' scripts write, which is the same for every device."""
    folder = tmp_path_factory.mktemp("shared")
    with np.load(sets.FASHION_MINI) as whole:
        few = {"classes": whole["classes"]}
        for split, each in (("train", 4), ("test", 1)):
            rows = np.concatenate([np.flatnonzero(whole[f"y_{split}"] == y)[:each] for y in range(10)])
            few |= {key: whole[key][rows] for key in (f"x_{split}", f"y_{split}")}
    np.savez(folder / "few.npz", **few)
    Image.new("RGB", (60, 40), "navy").save(folder / "shirt.png")
    (folder / "tiny.toml").write_text(STUDY)
    return folder, set()


@pytest.fixture
def tiny(monkeypatch, shared, tmp_path, blank_pages):
    """Every stage of an audit still runs, for a step or two."""

    def briefly(worker, spec, *arguments, attack=Worker.attack, **named):
        taken = inspect.signature(spec.attack.function).parameters
        fewest = {name: count for name, count in FEWEST.items() if name in taken}
        return attack(worker, replace(spec, settings={**spec.settings, **fewest}), *arguments, **named)

    monkeypatch.setattr(Worker, "attack", briefly)
    counts = {field.name for field in fields(LEVELS["quick"]) if field.name.endswith("_draws")}
    brief = replace(LEVELS["quick"], ladder=(1, 2), **dict.fromkeys(counts, 2))
    monkeypatch.setitem(LEVELS, "quick", brief)
    monkeypatch.setitem(LEVELS, "standard", brief)
    monkeypatch.setattr("spikeproof.diagnose.write_page", lambda *_: None)
    monkeypatch.setattr("spikeproof.diagnostics.eigenvalues.MOST_PRODUCTS", 2)
    monkeypatch.setattr(sets, "FASHION_MINI", shared[0] / "few.npz")
    monkeypatch.setattr(moving_bars, "SCENES", {"train": range(12), "test": range(12, 16)})
    monkeypatch.setenv("SPIKEPROOF_CACHE", str(shared[0] / ".cache"))
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    shutil.copytree(shared[0], ".", dirs_exist_ok=True, ignore=shutil.ignore_patterns(".cache"))


@cache
def flags_of(name):
    return {flag for option in typer.main.get_command(app).commands[name].params for flag in option.opts}


def located(words):
    return [str(ROOT / word) if word.startswith(("examples/", "scripts/")) else word for word in words]


def shrunk(name, *words):
    if name == "study":
        return [name, "tiny.toml", "--out", "study", *({"--dry-run"} & set(words))]
    smaller = [flag for flag in FLAGS if flag.split()[0] in flags_of(name)]
    if name == "train":
        smaller += [f"--set {key}={value}" for key, value in KEYS.items()]
        smaller += ["--set steps=2 --set dataset.frames=2"]
        smaller += ["--set twin.epochs=1"] * ("robust" in words and "--init" not in words)
    if name == "audit" and "--attacks" not in words:
        smaller.append("--attacks random")
    smaller += ["--steps 2"] * ("--steps" in words)
    if "--level" in words:
        words = words[: words.index("--level")] + words[words.index("--level") + 2 :]
    return [name, *located(words), *" ".join(smaller).split()]


def run_script(words, shared):
    (folder, done), words = shared, located(words)
    if tuple(words) not in done:
        with chdir(folder), patch.object(sys, "argv", words), seeds.global_seed(0):
            runpy.run_path(words[0], run_name="__main__")
        done.add(tuple(words))
    shutil.copytree(folder, ".", dirs_exist_ok=True, ignore=shutil.ignore_patterns(".cache"))
