"""Reading and writing the records under results/. A record's name is "SUBJECT/NAME"."""

import json
from pathlib import Path

from spikeproof.records.atomic import write_json

FOLDER = Path(__file__).parents[1] / "results"


def path(name: str) -> Path:
    return FOLDER / f"{name}.json"


def read(name: str) -> dict:
    return json.loads(path(name).read_text(encoding="utf-8"))


def write(name: str, record: dict) -> None:
    write_json(path(name), record)


def update(name: str, parts: dict) -> None:
    """Replace these parts of the record, and keep those that other commands measured."""
    write(name, (read(name) if path(name).exists() else {}) | parts)
