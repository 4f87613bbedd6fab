"""A study's record: everything that its tables and plots are made from. Accuracies are fractions."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from spikeproof.records.audit import Accuracy
from spikeproof.records.run import parse_record
from spikeproof.records.settings import validate
from spikeproof.records.text import read_text

FORMAT = 1

Scale = Literal["small", "medium", "paper"]


class Measured(BaseModel):
    """What one model scored. `columns` has the accuracy for each column of the study."""

    columns: list[float]
    clean: Accuracy
    audited: Accuracy
    certified: Accuracy | None = None
    """The accuracy that is proved. None where the model has no certificate."""
    clipped: dict[str, float] = {}
    """Accuracy under the STOD authors' attacks on normalized, clipped images. No audit counts them."""
    trusted: bool
    samples: int
    classes: int
    data: str
    split_hash: str | None = None
    level: str | None = None
    device: str | None = None  # of the audit
    model: str = ""  # what was trained, and at which size
    gtc: list[float] = []  # by epoch
    spikes: float | None = None  # per image
    training_seconds: float | None = None
    audit_seconds: float = 0.0


class Outcome(BaseModel):
    """One row under one seed. With neither `measured` nor `error`, it has not run yet.

    With both, the figures are from an earlier day, and the cell could not be run or checked again.
    """

    seed: int
    measured: Measured | None = None
    error: str | None = None
    audit: str | None = None  # the audit folder, relative to the record
    key: str | None = None
    """A hash of what the study asked of this cell."""


class RowRecord(BaseModel):
    name: str
    series: str  # the name without the last varied key, whose value is `x`
    x: float | None = None
    published: list[float | None] = []
    outcomes: list[Outcome]


class TableRecord(BaseModel):
    data: str
    rows: list[RowRecord]


class StudyRecord(BaseModel):
    format: int = FORMAT
    version: str
    name: str
    file: str | None = None
    """The study's file, relative to the record, or a built-in study's name."""
    title: str
    scale: Scale
    source: str | None = None  # of the published figures
    notes: list[str] = []
    columns: list[str]
    plot: Literal["accuracy", "gtc", "spikes"] | None = None
    x_label: str = ""
    tables: list[TableRecord]

    @property
    def outcomes(self) -> list[Outcome]:
        return [outcome for table in self.tables for row in table.rows for outcome in row.outcomes]


def read_study(path: Path) -> StudyRecord:
    return validate(StudyRecord, parse_record(read_text(path), FORMAT, path), str(path))
