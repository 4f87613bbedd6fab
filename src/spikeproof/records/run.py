"""The files of a run folder, as far as they can be read without PyTorch."""

import hashlib
import json
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict

from spikeproof.errors import InputError
from spikeproof.records.settings import validate
from spikeproof.records.text import check_format, read_text, read_toml

FORMAT = 1
RECIPE = "recipe.toml"
WEIGHTS = "model.safetensors"
METRICS = "metrics.jsonl"
FACTS = "run.json"
CHECKPOINT = "checkpoint.safetensors"


class Epoch(BaseModel):
    """One line of metrics.jsonl."""

    model_config = ConfigDict(extra="allow")

    format: int = FORMAT
    epoch: int
    loss: float
    accuracy: float
    gtc: float | None = None
    seconds: float


class RunFacts(BaseModel):
    """run.json: what the data fixed about the model, and what the run ran on."""

    format: int = FORMAT
    version: str
    data: str
    data_hash: str
    split: str
    split_hash: str
    shape: tuple[int, ...]
    classes: list[str]
    train_samples: int
    validation_samples: int
    skipped_files: int = 0
    parameters: int
    kernel: str
    device: str
    precision: str
    ranks: int = 1
    code_hash: str | None = None  # of the user's own model and defenses
    init_hash: str | None = None  # of the weights that the run started from
    imports_hash: str | None = None  # of the user's own modules that their model and defenses import
    overwrite_hash: str | None = None  # of the request, if it began with --overwrite


def is_run(folder: Path) -> bool:
    return (folder / RECIPE).is_file()


def weights_hash(folder: Path) -> str:
    """Of the run's weights as they now stand. An audit keeps it, to show which weights it is about."""
    with (folder / WEIGHTS).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def read_recipe(folder: Path) -> dict[str, Any]:
    if not is_run(folder):
        raise InputError(f"{folder} is not a run folder: it has no {RECIPE}. `spikeproof train` makes one.")
    recipe = read_toml(folder / RECIPE)
    check_format(recipe.get("format"), FORMAT, folder / RECIPE)
    return recipe


def read_facts(folder: Path) -> RunFacts:
    path = folder / FACTS
    return validate(RunFacts, parse_record(read_text(path), FORMAT, path), str(path))


def read_metrics(folder: Path) -> list[Epoch]:
    path = folder / METRICS
    lines = read_text(path).splitlines() if path.exists() else []
    return [validate(Epoch, parse_record(line, FORMAT, path), str(path)) for line in lines if line.strip()]


def parse_record(text: str, newest: int, path: Path) -> dict[str, Any]:
    """One JSON object with a format number that this release reads."""
    try:
        record = json.loads(text)
    except json.JSONDecodeError as error:
        raise InputError(f"{path} is damaged: {error}. Restore it from a copy, or make it again.") from None
    check_format(record.get("format") if isinstance(record, dict) else None, newest, path)
    return record
