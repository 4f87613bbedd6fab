"""The manual's examples, as they are written there but on a few samples."""

import re
import runpy
import shlex
from pathlib import Path

import pytest

from spikeproof import seeds

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/guides/audit-your-own-model.md").read_text(encoding="utf-8").replace("\\\n", "")
EXAMPLES = dict(re.findall(r"python examples/audit_(\w+)\.py\nspikeproof (.*)\n", PAGE))
LAYERS = {"pytorch": 0, "spikingjelly": 1, "snntorch": 2, "norse": 1, "hand_made": 1}


@pytest.mark.parametrize("name", LAYERS)
def test_the_example_trains_and_is_audited(name, cli, monkeypatch):
    if name in ("spikingjelly", "snntorch", "norse"):
        pytest.importorskip(name)
    monkeypatch.syspath_prepend(ROOT / "examples")
    with seeds.global_seed(0):
        runpy.run_path(str(ROOT / f"examples/audit_{name}.py"), run_name="__main__")
    command = [ROOT / word if word.startswith("examples/") else word for word in shlex.split(EXAMPLES[name])]
    audit = cli(*command, "--samples", 100, "--attacks", "fgsm", "--json").json
    assert audit["spiking_layers"] == {"found": LAYERS[name], "swapped": LAYERS[name], "unreached": []}
    assert audit["robust"]["accuracy"] < audit["clean"]["accuracy"] and audit["clean"]["accuracy"] > 0.5
    assert next(check for check in audit["checks"] if check["name"] == "state")["passed"]
