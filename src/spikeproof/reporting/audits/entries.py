"""Finding the audits and training histories that a report is about."""

import os
import zipfile
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import Protocol

import numpy as np

from spikeproof import progress
from spikeproof.errors import InputError
from spikeproof.records.audit import (
    ADVERSARIAL,
    AUDIT,
    Adversarial,
    AuditRecord,
    CurvePoint,
    is_audit,
    read_audit,
)
from spikeproof.records.run import RECIPE, WEIGHTS, Epoch, is_run, read_facts, read_metrics, weights_hash
from spikeproof.records.study import TableRecord, read_study

# Where `spikeproof audit` writes when it is given no folder.
DEFAULT_PARENT = Path("audits")
# A copied folder's files get new dates, in any order.
SECONDS_TO_COPY = 2.0
UNREADABLE = (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile)


class Result(Protocol):
    """What `spikeproof.audit` returns."""

    @property
    def record(self) -> AuditRecord: ...

    @property
    def adversarial(self) -> Adversarial: ...

    @property
    def folder(self) -> Path | None: ...


Source = str | os.PathLike[str] | Result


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
    def model(self) -> object:
        """Equal for two audits of one model."""
        subject = self.audit.subject
        known = subject.model_hash or subject.weights_hash
        return (known, *sorted(subject.settings.items())) if known else id(self.audit)

    @cached_property
    def scores(self) -> np.ndarray | None:
        """Each sample's part in the audited accuracy, in the test set's order, or None if that was not kept."""
        audit = self.audit
        places, correct = np.array(audit.sample_ids), np.array(audit.correct)
        if not audit.correct and self.folder:
            # The saved predictions tell as well, if they add up. A randomized model's are only its commonest.
            with suppress(*UNREADABLE), np.load(self.folder / ADVERSARIAL) as saved:
                places, correct = saved["index"], (saved["prediction"] == saved["y"]).astype(float)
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


def gather(
    sources: Sequence[Source], labels: Sequence[str] | None = None
) -> tuple[list[Entry], list[History]]:
    """A folder stands for the audits directly inside it, and a study's record for those of its cells.

    A run adds its history and its audits in audits/.
    """
    if not sources:
        raise InputError("A report needs at least one audit folder or run folder.")
    found = [_entries_of(source) for source in sources]
    if labels and len(labels) == len(found):
        found = [[replace(e, method=label) for e in each] for each, label in zip(found, labels, strict=True)]
    entries = list({(e.folder or id(e.audit), e.method): e for each in found for e in each}.values())
    if labels and len(labels) != len(found):
        if len(labels) != len(entries):
            raise InputError(
                f"Found {len(labels)} labels for {len(entries)} audits. Give one for each, in order."
            )
        entries = [replace(entry, method=label) for entry, label in zip(entries, labels, strict=True)]
    entries = _labelled(entries)
    folders = [Path(source).expanduser() for source in sources if isinstance(source, str | os.PathLike)]
    runs: dict[Path, str] = {}
    for entry in entries:
        if entry.run and not _is_outdated(entry):
            runs.setdefault(entry.run, entry.label)
    given = [folder.resolve() for folder in folders if is_run(folder)]
    for folder, name in zip(given, _shortest_names(given), strict=True):
        runs.setdefault(folder, name)
    histories = [History(label, _epochs(run, required=run in given)) for run, label in runs.items()]
    return entries, histories


def _entries_of(source: Source) -> list[Entry]:
    if not isinstance(source, str | os.PathLike):
        if not isinstance(getattr(source, "record", None), AuditRecord):
            raise InputError(
                f"A report takes results and their folders, and was given a {type(source).__name__}."
            )
        entry = Entry("", source.folder and source.folder.resolve(), source.record)
        with suppress(InputError):
            entry = replace(entry, arrays=source.adversarial)
        return [entry]
    path = Path(source).expanduser()
    if path.suffix == ".json" and path.is_file() and not is_audit(path.parent):
        return study_entries(path.parent, read_study(path).tables)
    return [Entry("", folder.resolve(), _sound_audit(folder)) for folder in _audits_in(path)]


def study_entries(folder: Path, tables: Sequence[TableRecord]) -> list[Entry]:
    """The audits of a study's finished cells, each under its row's name."""
    return [
        Entry(row.name, (folder / cell.audit).resolve(), _sound_audit(folder / cell.audit), row.name)
        for table in tables
        for row in table.rows
        for cell in row.outcomes
        if cell.audit and not cell.error
    ]


def _audits_in(folder: Path) -> list[Path]:
    if is_audit(folder):
        return [folder]
    if not folder.is_dir():
        found = f"is a file. Give its folder, {folder.parent}" if folder.exists() else "does not exist"
        raise InputError(f"{folder} {found}.")
    inside = sorted(path.parent for path in folder.glob(f"*/{AUDIT}"))
    if is_run(folder):
        return _audits_of(folder, inside)
    if inside:
        return inside
    runs = sorted(path.parent for path in folder.glob(f"*/{RECIPE}"))
    advice = f"Did you mean {runs[0]}?" if runs else "If an audit was stopped there, run it again to finish."
    raise InputError(f"{folder} holds neither an audit ({AUDIT}) nor a run ({RECIPE}). {advice}")


def _sound_audit(folder: Path) -> AuditRecord:
    audit = read_audit(folder)
    accuracies = [audit.clean.accuracy, audit.robust.accuracy, *audit.literature.values()]
    accuracies += [each.robust for each in audit.per_class]
    samples = [audit.samples, *(each.samples for each in audit.per_class)]
    if min(samples) < 1 or not all(0 <= accuracy <= 1 for accuracy in accuracies):
        raise InputError(
            f"{folder / AUDIT} is damaged: it needs samples, and accuracies from 0 to 1. Run the audit again."
        )
    points = Entry("", folder, audit).points
    if any(p.certified and not 0 <= p.certified.accuracy <= p.robust.accuracy + 1e-9 for p in points):
        raise InputError(
            f"{folder / AUDIT} is damaged: it certifies more than the attacks left standing. Run the audit again."
        )
    return audit


def _audits_of(run: Path, inside: Sequence[Path]) -> list[Path]:
    """The audits inside the run's folder and those in audits/ that name it, but for those of earlier weights."""
    entries = {folder: Entry("", folder, read_audit(folder)) for folder in inside}
    for record in sorted(DEFAULT_PARENT.glob(f"*/{AUDIT}")):
        with suppress(InputError):
            if (entry := Entry("", record.parent, read_audit(record.parent))).run == run.resolve():
                entries[record.parent] = entry
    outdated = [folder for folder, e in entries.items() if e.run == run.resolve() and _is_outdated(e)]
    for folder in outdated:
        progress.say(f"{folder} is left out: it audits weights that {run} no longer holds.")
    return [folder for folder in entries if folder not in outdated]


def _is_outdated(entry: Entry) -> bool:
    """Whether the audit's run has been trained further, or anew, since."""
    if entry.run is None or entry.folder is None or not is_run(entry.run):
        return False
    weights, audited = entry.run / WEIGHTS, entry.audit.subject.weights_hash
    if audited:
        return not weights.is_file() or weights_hash(entry.run) != audited
    # Older records have no hash. They predate any run that is marked as overwritten, and else the dates tell.
    with suppress(InputError):
        if read_facts(entry.run).overwrite_hash:
            return True
    audited_at = (entry.folder / AUDIT).stat().st_mtime
    return weights.is_file() and weights.stat().st_mtime > audited_at + SECONDS_TO_COPY


def _epochs(run: Path, required: bool) -> list[Epoch]:
    """An audit is worth reporting even if its run has since been moved or damaged."""
    try:
        return read_metrics(run)
    except (InputError, OSError):
        if required:
            raise
        return []


def _labelled(entries: list[Entry]) -> list[Entry]:
    """Only a name that was given makes seeds: two runs of one model may differ in anything."""
    names = [entry.method or _model_name(entry.audit) for entry in entries]
    uses, places = Counter(names), iter(_shortest_names([entry.folder for entry in entries if entry.folder]))
    labelled = []
    for number, (entry, name) in enumerate(zip(entries, names, strict=True), 1):
        place = next(places) if entry.folder else number
        label = name if uses[name] == 1 else f"{name} ({place})"
        labelled.append(replace(entry, label=label, method=entry.method or label))
    return labelled


def _model_name(audit: AuditRecord) -> str:
    model, bits = audit.subject.model, audit.subject.bits
    return f"{model}, {bits} bits" if bits and "bits" not in model else model


def _shortest_names(folders: Sequence[Path]) -> list[str]:
    """What tells the folders apart, so that a report that is passed on shows no more of their paths."""
    if len(folders) < 2:
        return [folder.name for folder in folders]
    levels = zip(*(folder.parent.parts for folder in folders), strict=False)
    shared = len(list(takewhile(lambda names: len(set(names)) == 1, levels)))
    return ["/".join(folder.parts[shared:]) for folder in folders]
