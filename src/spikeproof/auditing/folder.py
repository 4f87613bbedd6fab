"""Making sure that an audit overwrites nothing but itself."""

from pathlib import Path

from spikeproof.auditing.running.resume import JOURNAL, fingerprint_in
from spikeproof.errors import InputError
from spikeproof.records.audit import ADVERSARIAL, AUDIT, REPORT, is_audit, read_audit
from spikeproof.records.folders import HoldsOtherWork, guard_folder
from spikeproof.records.run import is_run

ADVICE = "Choose another folder, or give --overwrite to replace it."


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
        if read_audit(folder).fingerprint != fingerprint:
            raise HoldsOtherWork(f"{folder} holds an audit of another model, data set or setting. {ADVICE}")
        return (folder / ADVERSARIAL).is_file() and (folder / REPORT).is_file()
    if fingerprint_in(folder) != fingerprint:
        raise HoldsOtherWork(
            f"{folder} holds an unfinished audit of another model, data set or setting. {ADVICE}"
        )
    return False
