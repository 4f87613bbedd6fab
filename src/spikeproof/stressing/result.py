"""What a stress test returns, and the folder that it is saved in."""

import os
from pathlib import Path

from spikeproof.errors import InputError
from spikeproof.records.atomic import write_json
from spikeproof.records.audit import REPORT
from spikeproof.records.folders import HoldsOtherWork, guard_folder, working_in
from spikeproof.records.run import is_run
from spikeproof.records.stress import STRESS, StressRecord, read_stress
from spikeproof.reporting.audits.page import write_report
from spikeproof.reporting.result import Result


class StressResult(Result[StressRecord]):
    """Every key of stress.json is an attribute, as in `result.conditions["mismatch"].at(0.1).accuracy`."""

    def __repr__(self) -> str:
        return (
            f"StressResult(clean={self.record.clean.accuracy:.4f}, conditions={list(self.record.conditions)})"
        )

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
