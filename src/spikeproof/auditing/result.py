"""What an audit returns, and the folder that it is saved in."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import torch

from spikeproof.auditing.running.resume import JOURNAL, fingerprint_in
from spikeproof.errors import InputError
from spikeproof.records.atomic import replacing, write_json
from spikeproof.records.audit import (
    ADVERSARIAL,
    AUDIT,
    REPORT,
    Adversarial,
    AuditRecord,
    is_audit,
    read_adversarial,
    read_audit,
)
from spikeproof.records.folders import HoldsOtherWork, guard_folder, relative_to
from spikeproof.records.run import is_run
from spikeproof.reporting.result import Result

ADVICE = "Choose another folder, or give --overwrite to replace it."
# Marks the arrays of adversarial.npz that show later whether the model is still the same.
ANSWER = "replay_"


class AuditResult(Result[AuditRecord]):
    """As in `result.robust.accuracy`, it has the keys of audit.json. `adversarial` has those of adversarial.npz."""

    def __init__(
        self,
        record: AuditRecord,
        adversarial: Adversarial | None,
        run: Path | None = None,
        answers: dict[str, torch.Tensor] | None = None,
    ) -> None:
        super().__init__(record, adversarial)
        self._run, self._answers = run, answers or {}

    @property
    def adversarial(self) -> Adversarial:
        if self.arrays is None:
            raise InputError(f"{self.folder} had no {ADVERSARIAL}, so this result has only its figures.")
        return self.arrays

    def __repr__(self) -> str:
        clean, robust = self.record.clean.accuracy, self.record.robust.accuracy
        return f"AuditResult(clean={clean:.4f}, robust={robust:.4f}, trusted={self.record.trusted})"

    @classmethod
    def read(cls, folder: Path) -> "AuditResult":
        record = read_audit(folder)
        run = None if record.subject.run is None else (folder / record.subject.run).resolve()
        result = cls(record, None, run)
        if (folder / ADVERSARIAL).exists():
            result.arrays = read_adversarial(folder)
            with np.load(folder / ADVERSARIAL) as arrays:
                names = [name for name in arrays if name.startswith(ANSWER)]
                result._answers = {n.removeprefix(ANSWER): torch.from_numpy(arrays[n]) for n in names}
        result.folder = folder
        return result

    def save(self, folder: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Write audit.json, adversarial.npz and report.html. Another audit is replaced only on request."""
        from spikeproof.reporting.audits.page import write_report  # Loads matplotlib, which is slow.

        folder = Path(folder).expanduser()
        if holds_finished(folder, self.record.fingerprint, overwrite) and not self._same_as(
            self.read(folder)
        ):
            raise HoldsOtherWork(f"{folder} holds an audit of this model as it was before. {ADVICE}")
        self.record.subject.run = relative_to(folder, self._run) if self._run else None
        with replacing(folder / ADVERSARIAL) as scratch, scratch.open("wb") as file:
            arrays: dict[str, Any] = self.adversarial._asdict()
            arrays |= {ANSWER + name: values.numpy() for name, values in self._answers.items()}
            np.savez(file, **arrays)
            # Killed from here on, the folder must not pair an old record with new inputs.
            (folder / AUDIT).unlink(missing_ok=True)
        write_json(folder / AUDIT, self.record.model_dump(mode="json"))
        self.folder = folder
        write_report([self], folder / REPORT, overwrite=True)
        if self.record.complete:
            (folder / JOURNAL).unlink(missing_ok=True)

    def _same_as(self, other: "AuditResult") -> bool:
        return (self.record.clean, self.record.robust) == (other.record.clean, other.record.robust)


def load_audit(folder: str | os.PathLike[str]) -> AuditResult:
    """The audit in `folder`, as `audit` returned it. No model is loaded."""
    path = Path(folder).expanduser()
    return AuditResult.read(path.parent if path.name == AUDIT else path)


def holds_finished(folder: Path, fingerprint: str, overwrite: bool) -> bool:
    """Whether `folder` holds this very audit, finished. Refuses a folder that holds anything at risk."""
    if is_run(folder):
        raise InputError(
            f"{folder} holds a training run. Give the audit its own folder, such as {folder / 'audit'}."
        )
    records = {AUDIT: lambda _: read_audit(folder), JOURNAL: lambda _: fingerprint_in(folder)}
    if not guard_folder(folder, records, [ADVERSARIAL, REPORT]) or overwrite:
        return False
    if is_audit(folder):
        if (record := read_audit(folder)).fingerprint != fingerprint:
            raise HoldsOtherWork(f"{folder} holds an audit of another model, data set or setting. {ADVICE}")
        return record.complete and (folder / ADVERSARIAL).is_file() and (folder / REPORT).is_file()
    if fingerprint_in(folder) != fingerprint:
        raise HoldsOtherWork(
            f"{folder} holds an unfinished audit of another model, data set or setting. {ADVICE}"
        )
    return False
