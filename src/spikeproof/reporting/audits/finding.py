"""Finding the audits, stress tests and training histories that a report is about."""

import os
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import TypeVar

from spikeproof import progress
from spikeproof.errors import InputError
from spikeproof.records.audit import AUDIT, AuditRecord, Subject, is_audit, read_audit
from spikeproof.records.run import RECIPE, WEIGHTS, Epoch, is_run, read_facts, read_metrics, weights_hash
from spikeproof.records.stress import STRESS, StressRecord, is_stress, read_stress
from spikeproof.records.study import TableRecord, read_study
from spikeproof.reporting.audits.entries import DEFAULT_PARENT, Entry, History, StressEntry
from spikeproof.reporting.result import Result

# A copied folder's files get new dates, in any order.
SECONDS_TO_COPY = 2.0


Source = str | os.PathLike[str] | Result
Found = TypeVar("Found", Entry, StressEntry)


def gather(
    sources: Sequence[Source], labels: Sequence[str] | None = None
) -> tuple[list[Entry], list[History], list[StressEntry]]:
    """A folder stands for the results directly inside it, and a study's record for those of its cells.

    A run adds its history and its audits in audits/.
    """
    if not sources:
        raise InputError("A report needs at least one audit folder or run folder.")
    found = [_entries_of(source) for source in sources]
    if labels and len(labels) == len(found):
        found = [[replace(e, method=label) for e in each] for each, label in zip(found, labels, strict=True)]
    distinct = {(e.folder or id(e), e.method): e for each in found for e in each}.values()
    entries, tests = (
        [e for e in distinct if isinstance(e, Entry)],
        [e for e in distinct if isinstance(e, StressEntry)],
    )
    if labels and len(labels) != len(found):
        if len(labels) != len(entries):
            count = f"{len(entries)} audits" if entries else f"{len(found)} folders"
            raise InputError(f"Found {len(labels)} labels for {count}. Give one for each, in order.")
        entries = [replace(entry, method=label) for entry, label in zip(entries, labels, strict=True)]
    entries = _labelled(entries)
    # A stress test without a label joins the row of its model's audit.
    audited = {entry.model: entry.method for entry in reversed(entries)}
    tests = _labelled([replace(test, method=test.method or audited.get(test.model, "")) for test in tests])
    folders = [Path(source).expanduser() for source in sources if isinstance(source, str | os.PathLike)]
    runs: dict[Path, str] = {}
    for entry in entries:
        if entry.run and not _is_outdated(entry):
            runs.setdefault(entry.run, entry.label)
    given = [folder.resolve() for folder in folders if is_run(folder)]
    for folder, name in zip(given, _shortest_names(given), strict=True):
        runs.setdefault(folder, name)
    histories = [History(label, _epochs(run, required=run in given)) for run, label in runs.items()]
    return entries, histories, tests


def _entries_of(source: Source) -> Sequence[Entry | StressEntry]:
    if not isinstance(source, str | os.PathLike):
        return [_held(source)]
    path = Path(source).expanduser()
    if path.suffix == ".json" and path.is_file() and path.name not in (AUDIT, STRESS):
        return study_entries(path.parent, read_study(path).tables)
    folders = [path] if is_stress(path) else sorted(record.parent for record in path.glob(f"*/{STRESS}"))
    tests = [StressEntry("", folder.resolve(), read_stress(folder)) for folder in folders]
    if is_run(path):
        tests = [test for test in tests if test.subject.weights_hash == weights_hash(path)]
    audits = _audits_in(path, required=not tests)
    return [*(Entry("", folder.resolve(), _sound_audit(folder)) for folder in audits), *tests]


def _held(result: Result) -> Entry | StressEntry:
    if not isinstance(result, Result):
        raise InputError(
            f"A report takes results and their folders, and was given a {type(result).__name__}."
        )
    folder = result.folder and result.folder.resolve()
    if isinstance(result.record, StressRecord):
        return StressEntry("", folder, result.record)
    return Entry("", folder, result.record, arrays=result.arrays)


def study_entries(folder: Path, tables: Sequence[TableRecord]) -> list[Entry]:
    """The audits of a study's finished cells, each under its row's name."""
    return [
        Entry(row.name, (folder / cell.audit).resolve(), _sound_audit(folder / cell.audit), row.name)
        for table in tables
        for row in table.rows
        for cell in row.outcomes
        if cell.audit and not cell.error
    ]


def _audits_in(folder: Path, required: bool) -> list[Path]:
    if is_audit(folder):
        return [folder]
    if not folder.is_dir():
        found = f"is a file. Give its folder, {folder.parent}" if folder.exists() else "does not exist"
        raise InputError(f"{folder} {found}.")
    inside = sorted(path.parent for path in folder.glob(f"*/{AUDIT}"))
    if is_run(folder):
        return _audits_of(folder, inside)
    if inside or not required:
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


def _labelled(entries: list[Found]) -> list[Found]:
    """Only a name that was given makes seeds: two runs of one model may differ in anything."""
    names = [entry.method or _model_name(entry.subject) for entry in entries]
    uses, places = Counter(names), iter(_shortest_names([entry.folder for entry in entries if entry.folder]))
    labelled = []
    for number, (entry, name) in enumerate(zip(entries, names, strict=True), 1):
        place = next(places) if entry.folder else number
        label = name if uses[name] == 1 else f"{name} ({place})"
        labelled.append(replace(entry, label=label, method=entry.method or label))
    return labelled


def _model_name(subject: Subject) -> str:
    model, bits = subject.model, subject.bits
    return f"{model}, {bits} bits" if bits and "bits" not in model else model


def _shortest_names(folders: Sequence[Path]) -> list[str]:
    """What tells the folders apart, so that a report that is passed on shows no more of their paths."""
    if len(folders) < 2:
        return [folder.name for folder in folders]
    levels = zip(*(folder.parent.parts for folder in folders), strict=False)
    shared = len(list(takewhile(lambda names: len(set(names)) == 1, levels)))
    return ["/".join(folder.parts[shared:]) for folder in folders]
