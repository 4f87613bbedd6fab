"""The commands of the README and of every guide, on a stand-in for each kind of GPU.

The pages run in the index's order and in one folder, so a command may use what an earlier page made. Whatever
else a page takes for granted belongs in `PREPARATIONS`.
"""

import json
import re
import traceback
from pathlib import Path

import pytest

from docs.generate.pages import ROOT
from tests.devices.stand_in import stand_in
from tests.docs.examples import commands
from tests.docs.tiny import flags_of, run_script, shared, shrunk, tiny  # noqa: F401

INDEXED = re.findall(
    r"\((getting-started\.md|guides/[\w-]+\.md)", (ROOT / "docs/index.md").read_text("utf-8")
)
PAGES = ["../README.md", *dict.fromkeys(INDEXED)]
PREPARATIONS = {"guides/audit.md": ["train --data moving-bars --out runs/events"]}
# No network runs in these.
LEFT_OUT = ("list", "report")
RELEASE, EARLIER = ROOT / "tests/released/c2630bb", ROOT / "tests/released/694bbad"

on_each_device = pytest.mark.parametrize("kind", ["cuda", "mps"])
pytestmark = [
    pytest.mark.usefixtures("tiny"),
    pytest.mark.filterwarnings("ignore:Clean accuracy is no better than chance"),
]


def faults_of(cli, kind, *words):
    """What goes wrong in one command, with the device as the machine's default."""
    with stand_in(kind) as rules:
        try:
            done = cli(*words)
            failed = done.status not in (0, 1 if "--require" in " ".join(words) else 0)
            faults = [done.err[-400:]] * failed
        except Exception:
            faults = [traceback.format_exc(-4)]
    if "--device" in flags_of(words[0]) and not (faults or rules.calls):
        faults = ["Nothing ran on the device."]
    return list(dict.fromkeys(rules.broken)) or faults


@on_each_device
def test_the_commands_of_the_readme_and_the_guides(kind, cli, request):
    faults, ran = [], []
    for page in PAGES:
        prepared = [["spikeproof", *line.split()] for line in PREPARATIONS.get(page, [])]
        for program, *words in prepared + commands(page):
            if program == "python" and words[0].endswith(".py"):
                run_script(words, request.getfixturevalue("shared"))
            elif (
                program == "spikeproof" and words[0] not in LEFT_OUT and (words := shrunk(*words)) not in ran
            ):
                ran.append(words)
                faults += [
                    f"{page}: {' '.join(words[:6])}\n  {fault}" for fault in faults_of(cli, kind, *words)
                ]
    assert not faults, "\n".join(faults)
    assert {"train", "audit", "export", "predict", "diagnose", "study"} <= {words[0] for words in ran}


@on_each_device
@pytest.mark.parametrize("target", ["runs/certified", "runs/certified --set bits=8", "exports/8-bit.nir"])
def test_a_certificate_appears_as_on_a_cpu(kind, target, cli):
    threat = f"--data {RELEASE}/garments.npz --eps 0.1 --attacks fgsm --out audit"
    assert faults_of(cli, kind, "audit", *f"{RELEASE}/{target} {threat}".split()) == []
    record = json.loads(Path("audit/audit.json").read_text())
    # Whole numbers are the same on every device.
    assert any("proved on the CPU" in note for note in record["notes"]) == (target == "runs/certified")
    assert record["device"].startswith(kind) and round(24 * record["certified"]["accuracy"]) in (22, 23)


# Trained networks, of which some samples survive the first attacks. So every stage has work.
WHOLE_AUDITS = {
    "spiking": f"{RELEASE}/runs/hard --data {RELEASE}/garments.npz --eps 0.04",
    "l2": f"{RELEASE}/exports/hard.nir --data {RELEASE}/garments.npz --norm l2 --eps 0.01",
    "shift": f"{RELEASE}/runs/frames --data {RELEASE}/frames.npz --eps 5",
    "l0": f"{RELEASE}/runs/frames --set bits=8 --data {RELEASE}/frames.npz --norm l0 --eps 2",
    "randomized": f"{EARLIER}/runs/robust --set steps=2 --data {EARLIER}/garments.npz --eps 0.001",
    "foreign": f"{EARLIER}/network.py:Network --weights {EARLIER}/runs/own-code/model.safetensors "
    f"--data {EARLIER}/garments.npz --eps 0.001",
}


@pytest.mark.parametrize(("kind", "name"), [("cuda", "spiking"), *(("mps", name) for name in WHOLE_AUDITS)])
def test_every_stage_of_an_audit(kind, name, cli):
    """Whatever cuda refuses, mps does too. On cuda the passes are also captured."""
    assert (
        faults_of(cli, kind, "audit", *f"{WHOLE_AUDITS[name]} --level quick --samples 3 --out audit".split())
        == []
    )
    record = json.loads(Path("audit/audit.json").read_text())
    assert any(attack["role"] == "cascade" and attack["attacked"] for attack in record["attacks"])
    assert not any("given up" in note for note in record["notes"])
