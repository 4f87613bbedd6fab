"""Reading and writing the records under results/. A record's name is "SUBJECT/NAME".

Beside its figures, each file names the `version` of spikeproof that measured them.
"""

import json
from importlib import metadata
from pathlib import Path

from spikeproof.records.atomic import write_json

VERSION = {"version": metadata.version("spikeproof")}
FOLDER = Path(__file__).parents[1] / "results"


def path(name: str) -> Path:
    return FOLDER / f"{name}.json"


def read(name: str) -> dict:
    return {key: part for key, part in _stored(name).items() if key != "version"}


def version(name: str) -> str:
    return _stored(name)["version"]


def write(name: str, record: dict) -> None:
    write_json(path(name), VERSION | record)


def update(name: str, parts: dict) -> None:
    """Replace these parts of the record. If it has others, it keeps them and the version that measured them."""
    has_others = path(name).exists() and read(name).keys() - parts.keys()
    write(name, _stored(name) | parts if has_others else parts)


def _stored(name: str) -> dict:
    return json.loads(path(name).read_text(encoding="utf-8"))
