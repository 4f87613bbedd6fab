"""A program that follows a release's manual keeps working. `manual/` holds the examples of its pages."""

import json
from pathlib import Path

import pytest
import typer.main

import spikeproof
from docs.generate.pages import all_pages
from spikeproof import seeds
from spikeproof.cli.app import app
from tests.docs.examples import commands, examples, run_python
from tests.docs.tiny import KEYS, run_script, shared, shrunk, tiny  # noqa: F401

RELEASE = Path(__file__).parent / "c2630bb"
PAGES = {page.stem: page for page in sorted((RELEASE / "manual").iterdir())}
# In an order in which each finds what it needs. The others need a cluster, hours, or other libraries.
RUNNABLE = "readme getting-started training events audit certificates nir integer-networks robust-recipe diagnose data"
NEEDED = ("training", "events", "certificates")

pytestmark = pytest.mark.filterwarnings("ignore:Clean accuracy is no better than chance")


def test_every_command_still_has_its_flags():
    known, count = typer.main.get_command(app).commands, 0
    for words in (words for page in PAGES.values() for words in commands(page) if "spikeproof" in words):
        name, *arguments = words[words.index("spikeproof") + 1 :]
        count += bool(known[name].make_context(name, arguments))
    assert count > 50


def test_everything_that_was_listed_still_is(cli):
    listed = cli("list", "--json").json
    for kind, names in json.loads((RELEASE / "list.json").read_text()).items():
        assert set(names) <= set(listed[kind]), kind


@pytest.mark.usefixtures("tiny")
def test_the_commands_and_the_python_run(cli, monkeypatch, request):
    pytest.importorskip("nir")
    today = [words for page in all_pages() for words in commands(page)]
    # The manual's own tests run a page that is still as it was.
    for page in (
        page
        for page in RUNNABLE.split()
        if page in NEEDED or any(w not in today for w in commands(PAGES[page]))
    ):
        for program, *words in commands(PAGES[page]):
            if program == "python":
                run_script(words, request.getfixturevalue("shared"))
            elif program == "spikeproof" and words[0] != "report":
                done = cli(*shrunk(*words))
                assert done.status == 0 or (done.status == 1 and "--require" in words), f"{words}: {done.err}"
    train = spikeproof.train
    monkeypatch.setattr(
        spikeproof, "train", lambda out, **keys: train(out, overwrite=True, **keys | KEYS | {"epochs": 1})
    )
    with seeds.global_seed(0):
        for page in PAGES.values():
            run_python(page)
    Path("attack.py").write_text(examples(PAGES["audit"], "python")[1])
    Path("mine.py").write_text(examples(PAGES["your-own-method"], "python")[0])
    model, defense = "mine.py:SpikingMLP", "mine.py:NoiseConsistency"
    spikeproof.train("runs/mine", data="fashion-mini", model=model, defense=defense)
    own = f"--code {model} --code {defense} --attacks attack.py:attack --json"
    assert cli("audit", "runs/mine", *own.split()).json["attacks"][0]["name"] == "attack.py:attack"
