"""Finding the audits and training histories that a report is about."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import takewhile
from pathlib import Path

from spikeproof import progress
from spikeproof.errors import InputError
from spikeproof.records.audit import AUDIT, AuditRecord, CurvePoint, is_audit, read_audit
from spikeproof.records.run import RECIPE, WEIGHTS, Epoch, is_run, read_facts, read_metrics, weights_hash

# Where `spikeproof audit` writes when it is given no folder.
DEFAULT_PARENT = Path("audits")
# A copied folder's files get new dates, in any order.
SECONDS_TO_COPY = 2.0


@dataclass(frozen=True)
class History:
    label: str
    epochs: Sequence[Epoch]


@dataclass(frozen=True)
class Entry:
    label: str
    folder: Path
    audit: AuditRecord

    @property
    def run(self) -> Path | None:
        named = self.audit.subject.run
        return None if named is None else (self.folder / named).resolve()

    @property
    def points(self) -> list[CurvePoint]:
        """One for each ε, in rising order."""
        audit = self.audit
        shared = {
            key: getattr(audit, key) for key in ("robust", "certified", "literature", "attacks", "protocols")
        }
        return sorted(audit.curve, key=lambda p: p.eps) or [CurvePoint(eps=audit.threat.eps, **shared)]


def gather(folders: Sequence[Path], labels: Sequence[str] | None = None) -> tuple[list[Entry], list[History]]:
    """A folder stands for the audits directly inside it. A run adds its history and its audits in audits/."""
    if not folders:
        raise InputError("A report needs at least one audit folder or run folder.")
    found = dict.fromkeys(audit.resolve() for folder in folders for audit in _audits_in(folder))
    entries = _labelled([Entry("", folder, _sound_audit(folder)) for folder in found], labels)
    runs: dict[Path, str] = {}
    for entry in entries:
        if entry.run and not _is_outdated(entry):
            runs.setdefault(entry.run, entry.label)
    given = [folder.resolve() for folder in folders if is_run(folder)]
    for folder, name in zip(given, _shortest_names(given), strict=True):
        runs.setdefault(folder, name)
    histories = [History(label, _epochs(run, required=run in given)) for run, label in runs.items()]
    return entries, histories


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
    entries = [Entry("", folder, read_audit(folder)) for folder in inside]
    for record in sorted(DEFAULT_PARENT.glob(f"*/{AUDIT}")):
        with suppress(InputError):
            if (entry := Entry("", record.parent, read_audit(record.parent))).run == run.resolve():
                entries.append(entry)
    outdated = [entry.folder for entry in entries if entry.run == run.resolve() and _is_outdated(entry)]
    for folder in outdated:
        progress.say(f"{folder} is left out: it audits weights that {run} no longer holds.")
    return [entry.folder for entry in entries if entry.folder not in outdated]


def _is_outdated(entry: Entry) -> bool:
    """Whether the audit's run has been trained further, or anew, since."""
    if entry.run is None or not is_run(entry.run):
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


def _labelled(entries: list[Entry], labels: Sequence[str] | None) -> list[Entry]:
    if labels and len(labels) != len(entries):
        raise InputError(
            f"Found {len(labels)} labels for {len(entries)} audits. Give one for each, in order."
        )
    if not labels:
        models = [_model_name(entry.audit) for entry in entries]
        places, uses = _shortest_names([entry.folder for entry in entries]), Counter(models)
        labels = [m if uses[m] == 1 else f"{m} ({place})" for m, place in zip(models, places, strict=True)]
    return [replace(entry, label=label) for entry, label in zip(entries, labels, strict=True)]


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
