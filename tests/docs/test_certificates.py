import json
from pathlib import Path

import pytest

from tests.docs.examples import SMALLER, run_commands, run_python

PAGE = "guides/certificates.md"


def test_the_page_on_certificates(cli):
    run_commands(PAGE, cli)
    assert run_python(PAGE)["proved"].shape == (20,)


def test_the_page_from_a_sensor_to_a_chip(cli):
    pytest.importorskip("sinabs")
    few = {
        "train": f"{SMALLER['train']} --set dataset.frames=6",
        "audit": "--samples 4 --attacks retime(steps=2)",
    }
    run_commands("guides/chip.md", cli, smaller=few | {"export": "--samples 4"})
    threat = json.loads(Path("audits/speck/audit.json").read_text())["threat"]
    assert (threat["norm"], threat["eps"], threat["asynchronous"]) == ("shift", 1, True)
    assert (
        "net_certify_shift" in Path("speck.c").read_text()
        and len(run_python("guides/chip.md")["network"]) == 5
    )
