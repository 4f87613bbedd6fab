"""The files of a hardening's folder, as far as they can be read without PyTorch."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from spikeproof.records.audit import Accuracy, AuditRecord, ThreatRecord
from spikeproof.records.text import read_record

FORMAT = 1
HARDENING = "hardening.json"
WEIGHTS = "weights.pt"
BEFORE, RUN, AFTER = "before", "run", "after"

Method = Literal["bounds", "adversarial", "named"]
WAYS: dict[Method, str] = {
    "bounds": "through the bounds",
    "adversarial": "adversarially",
    "named": "as asked",
}


class Standing(BaseModel):
    """The headline of one audit. Each field means what it does in audit.json."""

    clean: Accuracy
    robust: Accuracy
    certified: Accuracy | None
    trusted: bool

    @classmethod
    def of(cls, audit: AuditRecord) -> "Standing":
        return cls(clean=audit.clean, robust=audit.robust, certified=audit.certified, trusted=audit.trusted)


class Outcome(BaseModel):
    """What a finished hardening did."""

    method: Method
    """`bounds`, `adversarial`, or `named` for other defenses."""
    defense: list[str]
    """The defenses that trained it."""
    reason: str
    """Why those."""
    threat: ThreatRecord
    """The norm and the budget."""
    before: Standing
    """The first audit's `clean`, `robust`, `certified` and `trusted`."""
    after: Standing
    """The second's, of weights.pt on the same samples."""
    notes: list[str] = []
    """Remarks on the result."""

    @property
    def sentences(self) -> list[str]:
        points = 100 * (self.before.clean.accuracy - self.after.clean.accuracy)
        cost = f"cost {points:.1f} points" if points >= 0 else f"gained {-points:.1f} points"
        trained = f"Trained {WAYS[self.method]} ({', '.join(self.defense) or 'no defense'})"
        return [f"{trained}, which {cost} of clean accuracy. {self.reason}".strip(), *self.notes]


class HardeningRecord(BaseModel):
    """hardening.json."""

    format: int = FORMAT
    """The version of the record's layout."""
    start: str | None = None
    """A hash of the weights that it started from."""
    outcome: Outcome | None = None
    """Null until it has finished."""


def read_hardening(folder: Path) -> HardeningRecord:
    return read_record(HardeningRecord, folder / HARDENING)
