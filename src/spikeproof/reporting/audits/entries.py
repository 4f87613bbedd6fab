"""What a report is about: audits, stress tests and training histories."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Generic

import numpy as np

from spikeproof.errors import InputError
from spikeproof.records.audit import (
    Adversarial,
    AuditRecord,
    CurvePoint,
    Subject,
    read_adversarial,
)
from spikeproof.records.run import Epoch
from spikeproof.records.stress import StressRecord
from spikeproof.reporting.result import Record

# Where `spikeproof audit` writes when it is given no folder.
DEFAULT_PARENT = Path("audits")


@dataclass(frozen=True)
class History:
    label: str
    epochs: Sequence[Epoch]


@dataclass(frozen=True)
class Named(Generic[Record]):
    """A record as a report names it. Several may share a `method`, and `label` tells them apart."""

    label: str
    folder: Path | None
    record: Record
    method: str = ""

    @property
    def subject(self) -> Subject:
        return self.record.subject

    @property
    def model(self) -> object:
        """Equal for two records of one model."""
        known = self.subject.model_hash or self.subject.weights_hash
        return (known, *sorted(self.subject.settings.items())) if known else id(self.record)


class StressEntry(Named[StressRecord]):
    """One stress test."""


@dataclass(frozen=True)
class Entry(Named[AuditRecord]):
    """One audit. One in memory has its `arrays`."""

    arrays: Adversarial | None = None

    @property
    def audit(self) -> AuditRecord:
        return self.record

    @property
    def weights(self) -> set[object]:
        """Two audits of one checkpoint share one of these, however it was opened, driven or rounded."""
        hashes = (self.subject.model_hash, self.subject.weights_hash)
        return {each for each in hashes if each} or {id(self.audit)}

    def adversarial(self) -> Adversarial | None:
        """None if they cannot be read. They may be large, and so are not kept."""
        with suppress(InputError):
            return self.arrays or (read_adversarial(self.folder) if self.folder else None)
        return None

    @cached_property
    def scores(self) -> np.ndarray | None:
        """Each sample's part in the audited accuracy, in the test set's order, or None if that was not kept."""
        audit = self.audit
        places, correct = np.array(audit.sample_ids), np.array(audit.correct)
        if not audit.correct and (saved := self.adversarial()):
            # The saved predictions tell as well, if they add up. A randomized model's are only its commonest.
            places, correct = saved.index, (saved.prediction == saved.y).astype(float)
        whole = len(places) == len(correct) == audit.samples
        return (
            correct[places.argsort()]
            if whole and abs(correct.mean() - audit.robust.accuracy) < 1e-5
            else None
        )

    @property
    def run(self) -> Path | None:
        named = self.audit.subject.run
        return None if named is None or self.folder is None else (self.folder / named).resolve()

    @property
    def points(self) -> list[CurvePoint]:
        """One for each ε, in rising order."""
        audit = self.audit
        shared = {
            key: getattr(audit, key) for key in ("robust", "certified", "literature", "attacks", "protocols")
        }
        return sorted(audit.curve, key=lambda p: p.eps) or [CurvePoint(eps=audit.threat.eps, **shared)]
