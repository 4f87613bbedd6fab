"""What a stress test returns, and the folder that it is saved in."""

import os
from pathlib import Path
from typing import Any

from spikeproof.errors import InputError
from spikeproof.records.atomic import write_json
from spikeproof.records.audit import REPORT
from spikeproof.records.folders import HoldsOtherWork, guard_folder, working_in
from spikeproof.records.run import is_run
from spikeproof.records.stress import STRESS, StressRecord, read_stress
from spikeproof.reporting.audits.page import Report, write_report


class StressResult:
    """Every key of stress.json is an attribute, as in `result.conditions["mismatch"].at(0.1).accuracy`."""

    def __init__(self, record: StressRecord) -> None:
        self.record = record
        self.folder: Path | None = None

    def __getattr__(self, key: str) -> Any:
        if key not in StressRecord.model_fields:
            raise AttributeError(f"A stress result has no {key!r}.")
        return getattr(self.record, key)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *StressRecord.model_fields]

    def __repr__(self) -> str:
        return (
            f"StressResult(clean={self.record.clean.accuracy:.4f}, conditions={list(self.record.conditions)})"
        )

    def _repr_html_(self) -> str:
        return Report.of([self])._repr_html_()

    def save(self, folder: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Write stress.json and report.html. Another stress test is replaced only on request."""
        folder = Path(folder).expanduser()
        guard_stress_folder(folder, self.record.fingerprint, overwrite)
        with working_in(folder):
            write_json(folder / STRESS, self.record.model_dump(mode="json"))
            write_report([folder], folder / REPORT, overwrite=True)
        self.folder = folder


def guard_stress_folder(folder: Path, fingerprint: str, overwrite: bool) -> None:
    if is_run(folder):
        raise InputError(
            f"{folder} holds a training run. Give the test its own folder, such as {folder / 'stress'}."
        )
    holds_one = guard_folder(folder, {STRESS: lambda _: read_stress(folder)}, [REPORT])
    if holds_one and not overwrite and read_stress(folder).fingerprint != fingerprint:
        raise HoldsOtherWork(
            f"{folder} holds a stress test of another model, data set or setting. "
            "Choose another folder, or give --overwrite to replace it."
        )
