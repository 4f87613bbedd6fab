import json
from pathlib import Path

from tests.docs.examples import SMALLER, run_commands, run_python

PAGE = "guides/certificates.md"


def test_the_page_on_certificates(cli):
    run_commands(PAGE, cli)
    assert run_python(PAGE)["proved"].shape == (20,)


def test_the_page_on_timing(cli):
    run_commands(
        "guides/timing.md", cli, smaller=SMALLER | {"audit": "--samples 4 --attacks retime(steps=2)"}
    )
    threat = json.loads(Path("audits/bars/audit.json").read_text())["threat"]
    assert (threat["norm"], threat["eps"]) == ("shift", 1)
