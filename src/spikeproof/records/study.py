"""A study's record: everything that its tables and plots are made from. Accuracies are fractions."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from spikeproof.records.audit import Accuracy
from spikeproof.records.ranking import Ranking
from spikeproof.records.text import read_record

FORMAT = 1

Scale = Literal["small", "medium", "paper"]


class Measured(BaseModel):
    """What one model scored."""

    columns: list[float | None]
    """The accuracy for each column of the study. None where its condition had to be left out."""
    left_out: dict[str, str] = {}
    """Those conditions, each with the reason."""
    clean: Accuracy
    """The accuracy without an attack."""
    audited: Accuracy
    """The audited accuracy."""
    certified: Accuracy | None = None
    """The accuracy that is proved. None where the model has no certificate."""
    clipped: dict[str, float] = {}
    """Accuracy under the STOD authors' attacks on normalized, clipped images. No audit counts them."""
    trusted: bool
    """Whether the audit was trusted."""
    samples: int
    classes: int
    data: str
    split_hash: str | None = None
    level: str | None = None
    device: str | None = None
    """The device of the audit."""
    model: str = ""
    """What was trained, and at which size."""
    gtc: list[float] = []
    """GTC by epoch."""
    spikes: float | None = None
    """Spikes per image."""
    training_seconds: float | None = None
    audit_seconds: float = 0.0


class CellRecord(BaseModel):
    """One row under one seed. With neither `measured` nor `error`, it has not run yet.

    With both, the figures are from an earlier day, and the cell could not be run or checked again.
    """

    seed: int
    measured: Measured | None = None
    """What the model scored. With neither this nor `error`, the cell has not run yet."""
    error: str | None = None
    """Why the cell failed."""
    audit: str | None = None
    """The audit folder, relative to the record."""
    key: str | None = None
    """A hash of what the study asked of this cell."""


class RowRecord(BaseModel):
    name: str
    series: str
    """The row's name without the last varied key."""
    x: float | None = None
    """That key's value."""
    published: list[float | None] = []
    """The published accuracy for each column."""
    outcomes: list[CellRecord]
    """One result for each seed."""


class TableRecord(BaseModel):
    data: str
    rows: list[RowRecord]
    rankings: list[Ranking] = []
    """The paired tests, in a study with several seeds: one for each group of rows that were audited alike."""


class StudyRecord(BaseModel):
    format: int = FORMAT
    version: str
    name: str
    file: str | None = None
    """The study's file, relative to the record, or a built-in study's name."""
    title: str
    scale: Scale
    """The scale that it ran at."""
    source: str | None = None
    """Where the published figures come from."""
    notes: list[str] = []
    columns: list[str]
    """The columns' headings."""
    by_chance: list[str] = []
    """What each column of a stress test measures."""
    plot: Literal["accuracy", "gtc", "spikes"] | None = None
    x_label: str = ""
    tables: list[TableRecord]
    """One table for each data set."""

    @property
    def built_in(self) -> bool:
        return self.file == self.name

    @property
    def outcomes(self) -> list[CellRecord]:
        return [outcome for table in self.tables for row in table.rows for outcome in row.outcomes]


def read_study(path: Path) -> StudyRecord:
    return read_record(StudyRecord, path)
