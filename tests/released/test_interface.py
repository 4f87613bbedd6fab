"""A program that was written against a release finds every name that it used."""

import json
from pathlib import Path

from tests.released.interface import interface

RELEASE = Path(__file__).parent / "694bbad"


def test_every_name_argument_flag_and_key_is_still_offered():
    assert set((RELEASE / "interface.txt").read_text().splitlines()) - interface() == set()


def test_everything_that_was_listed_still_is(cli):
    listed = cli("list", "--json").json
    for kind, names in json.loads((RELEASE / "list.json").read_text()).items():
        assert set(names) <= set(listed[kind]), kind
