"""What a report is about: audits, stress tests and training histories."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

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

# Where `spikeproof audit` writes when it is given no folder.
DEFAULT_PARENT = Path("audits")


@dataclass(frozen=True)
class History:
    label: str
    epochs: Sequence[Epoch]


@dataclass(frozen=True)
class Entry:
    """One audit. Several may share a `method`, and `label` tells them apart. One in memory has its `arrays`."""

    label: str
    folder: Path | None
    audit: AuditRecord
    method: str = ""
    arrays: Adversarial | None = None

    @property
    def subject(self) -> Subject:
        return self.audit.subject

    @property
    def model(self) -> object:
        return _identity(self.audit)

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


@dataclass(frozen=True)
class StressEntry:
    """One stress test, named as an `Entry` is."""

    label: str
    folder: Path | None
    record: StressRecord
    method: str = ""

    @property
    def subject(self) -> Subject:
        return self.record.subject

    @property
    def model(self) -> object:
        return _identity(self.record)


def _identity(record: AuditRecord | StressRecord) -> object:
    """Equal for two records of one model."""
    known = record.subject.model_hash or record.subject.weights_hash
    return (known, *sorted(record.subject.settings.items())) if known else id(record)
