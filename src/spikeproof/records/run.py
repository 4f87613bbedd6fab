"""The files of a run folder, as far as they can be read without PyTorch."""

import hashlib
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict

from spikeproof.errors import InputError
from spikeproof.records.input import InputSpec, Orientation
from spikeproof.records.text import check_format, read_record, read_text, read_toml

FORMAT = 1
RECIPE = "recipe.toml"
WEIGHTS = "model.safetensors"
METRICS = "metrics.jsonl"
FACTS = "run.json"
CHECKPOINT = "checkpoint.safetensors"
SEEN = "trained-on.safetensors"


class Epoch(BaseModel):
    """One line of metrics.jsonl."""

    model_config = ConfigDict(extra="allow")

    format: int = FORMAT
    """The version of the record's layout."""
    epoch: int
    """The epoch's number, from 1."""
    loss: float
    """The mean training loss, with the defenses' own terms."""
    accuracy: float
    """The accuracy on the clean validation samples."""
    gtc: float | None = None
    """Gradient temporal collinearity, for a spiking network."""
    seconds: float
    """How long the epoch took."""


class RunFacts(BaseModel):
    """run.json: what the data fixed about the model, and what the run ran on."""

    format: int = FORMAT
    """The version of the record's layout."""
    version: str
    """The release of spikeproof that trained the run."""
    data: str
    """The data set's name."""
    data_hash: str
    """A hash of its content."""
    split: str
    """The name of its split into training and test samples."""
    split_hash: str
    """A hash of that split."""
    shape: tuple[int, ...]
    """The shape of one sample."""
    classes: list[str]
    """The classes' names, in the order of their labels."""
    train_samples: int
    """The number of samples that were trained on."""
    validation_samples: int
    """The number that were held out."""
    skipped_files: int = 0
    """The number of damaged files that were left out."""
    parameters: int
    """The model's number of parameters."""
    kernel: str
    """The code that ran the neurons. It is `reference` if any layer ran in plain PyTorch."""
    device: str
    """The device that it trained on."""
    precision: str
    """The precision that it trained in."""
    products: str | None = None
    """What multiplied in the layers that have a [faster form](../methods/neurons.md#faster-products)."""
    ranks: int = 1
    """The number of processes."""
    code_hash: str | None = None
    """A hash of the user's own model and defenses."""
    init_hash: str | None = None
    """A hash of the weights that the run started from."""
    readers: int = 1
    """The edition of the data readers that gave the samples. The run is always given the same reading."""
    orientation: Orientation | None = None
    """How AEDAT 2.0 recordings were read, for a run on events."""
    input: InputSpec | None = None
    """What an input is. Where it is null, `Run.input` works it out from the rest."""
    has_eps: bool | None = None
    """Whether the recipe's ε was given, or is a default that suits the data. If not, an audit asks for one."""
    imports_hash: str | None = None  # of the user's own modules that their model and defenses import
    overwrite_hash: str | None = None  # of the request, if it began with --overwrite

    @property
    def hashes(self) -> tuple[str, str]:
        return self.data_hash, self.split_hash


def is_run(folder: Path) -> bool:
    return (folder / RECIPE).is_file()


def weights_hash(folder: Path) -> str:
    """A hash of the run's weights as they now stand. An audit keeps it, to show which weights it is about."""
    with (folder / WEIGHTS).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def read_recipe(folder: Path) -> dict[str, Any]:
    if not is_run(folder):
        raise InputError(f"{folder} is not a run folder: it has no {RECIPE}. `spikeproof train` makes one.")
    recipe = read_toml(folder / RECIPE)
    check_format(recipe.get("format"), FORMAT, folder / RECIPE)
    return recipe


def read_facts(folder: Path) -> RunFacts:
    return read_record(RunFacts, folder / FACTS)


def read_metrics(folder: Path) -> list[Epoch]:
    path = folder / METRICS
    lines = read_text(path).splitlines() if path.exists() else []
    return [read_record(Epoch, path, line) for line in lines if line.strip()]
