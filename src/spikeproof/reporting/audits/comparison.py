"""The tables and charts that set audits side by side. A single audit is a comparison with one row."""

from collections.abc import Sequence

from spikeproof.records.audit import Accuracy, CurvePoint
from spikeproof.records.intervals import wilson
from spikeproof.reporting.audits.entries import Entry
from spikeproof.reporting.audits.verdicts import claimed_key, literature_name, mismatches, threat_text
from spikeproof.reporting.document.blocks import Bar, Bars
from spikeproof.reporting.document.tables import Cell, Percent, Table

FOOTNOTES = {
    "†": "A self-check left doubt: the true figure may be far lower.",
    "‡": "Randomized: the literature's attacks see one draw and are scored on others; the audit averages over draws.",
    "§": "Only attacks asked for by name ran. A full audit may find less.",
    "¶": "The audit was cut short by its time limit: the true figure may be far lower.",
}
BRACKET = "Certified: proved against every attack. The true accuracy lies between it and the audited one."


def percent(accuracy: Accuracy, strong: bool = False) -> Percent:
    return Percent(accuracy.accuracy, (accuracy.low, accuracy.high), strong=strong)


def optional_accuracy(accuracy: Accuracy | None, strong: bool = False) -> Percent | None:
    return None if accuracy is None else percent(accuracy, strong)


def optional_percent(value: float | None) -> Percent | None:
    return None if value is None else Percent(value)


def comparison_table(entries: Sequence[Entry]) -> Table:
    """Data, samples and threat stand in the caption where the rows share them, and in columns otherwise."""
    keys = _literature_keys(entries)
    conditions = [_conditions(entry) for entry in entries]
    varying = [name for name in conditions[0] if len({each[name] for each in conditions}) > 1]
    proved = any(entry.audit.certified for entry in entries)
    rows = [
        [
            marked_label(entry),
            *(condition[name] for name in varying),
            Percent(entry.audit.clean.accuracy),
            *(optional_percent(entry.audit.literature.get(key)) for key in keys),
            percent(entry.audit.robust, strong=True),
            *([optional_accuracy(entry.audit.certified, strong=True)] if proved else []),
        ]
        for entry, condition in zip(entries, conditions, strict=True)
    ]
    columns = [
        "Model",
        *varying,
        "Clean",
        *map(literature_name, keys),
        "Audited",
        *(["Certified"] if proved else []),
    ]
    caption = f"Accuracy in %, with 95% intervals in brackets. {shared_conditions(entries)}"
    warning = [" ".join(["Not directly comparable.", *lines])] if (lines := mismatches(entries)) else []
    return Table(
        columns, rows, caption.strip(), [*([BRACKET] if proved else []), *_footnotes(entries), *warning]
    )


def shared_conditions(entries: Sequence[Entry]) -> str:
    first, *others = map(_conditions, entries)
    shared = {name: value for name, value in first.items() if value and all(o[name] == value for o in others)}
    texts = [f"{value:,} samples" if name == "Samples" else str(value) for name, value in shared.items()]
    return "; ".join(texts) + "." if texts else ""


def named_attacks_table(entries: Sequence[Entry]) -> Table | None:
    """Accuracy under each attack that was asked for by name, and so ran on every sample."""
    scores = [_named_scores(entry.points[-1]) for entry in entries]
    names = list(dict.fromkeys(name for score in scores for name in score))
    rows = [
        [marked_label(entry), *(optional_percent(score.get(name)) for name in names)]
        for entry, score in zip(entries, scores, strict=True)
    ]
    caption = f"Accuracy in % under each attack alone. {shared_conditions(entries)}"
    return Table(["Model", *names], rows, caption.strip()) if names else None


def flat_table(entries: Sequence[Entry]) -> Table:
    """One row for each audit and ε, for a program to read."""
    rows = [_flat_row(entry, point) for entry in entries for point in entry.points]
    columns = list(dict.fromkeys(name for row in rows for name in row))
    return Table(columns, [[row.get(name) for name in columns] for row in rows])


def accuracy_bars(entries: Sequence[Entry]) -> Bars:
    groups = []
    for entry in entries:
        audit = entry.audit
        bars = [Bar("Clean", "clean", percent(audit.clean))]
        if key := claimed_key(audit.literature):
            claimed = percent(wilson(audit.literature[key], audit.samples))
            bars.append(Bar(f"Claimed ({literature_name(key)})", "claimed", claimed))
        bars.append(
            Bar("Audited" if audit.trusted else "Audited, in doubt", "audited", percent(audit.robust))
        )
        if audit.certified:
            bars.append(Bar("Certified", "certified", percent(audit.certified)))
        groups.append((entry.label if len(entries) > 1 else "", bars))
    return Bars(groups, "Accuracy in %. Whiskers and brackets give 95% intervals over the choice of samples.")


def _flat_row(entry: Entry, point: CurvePoint) -> dict[str, Cell]:
    audit = entry.audit
    return {
        "model": entry.label,
        "data": audit.subject.data,
        "samples": audit.samples,
        "norm": audit.threat.norm,
        "eps": point.eps,
        "level": audit.level,
        "trusted": str(audit.trusted).lower(),
        "randomized": str(audit.randomized).lower(),
        "clean": percent(audit.clean),
        "robust": percent(point.robust),
        **{f"literature_{key}": value for key, value in point.literature.items()},
        **{f"attack_{name}": value for name, value in _named_scores(point).items()},
        **{f"protocol_{name}": percent(s) for name, s in point.protocols or () if isinstance(s, Accuracy)},
        "split_hash": audit.subject.split_hash,
        "data_hash": audit.subject.data_hash,
        "certified": optional_accuracy(point.certified),
        "complete": str(audit.complete).lower(),
        "bits": audit.subject.bits,
        "notes": " ".join(audit.notes),
        **{
            f"class_{each.label}_{key}": getattr(each, key)
            for each in (audit.per_class if point.eps == entry.points[-1].eps else ())
            for key in ("samples", "clean", "robust", "certified")
        },
    }


def _named_scores(point: CurvePoint) -> dict[str, float]:
    return {a.name: a.accuracy for a in point.attacks if a.role == "named" and a.accuracy is not None}


def _literature_keys(entries: Sequence[Entry]) -> list[str]:
    return list(dict.fromkeys(key for entry in entries for key in entry.audit.literature))


def _conditions(entry: Entry) -> dict[str, Cell]:
    audit = entry.audit
    return {"Data": audit.subject.data, "Samples": audit.samples, "Threat": threat_text(audit.threat)}


def _marks(entry: Entry) -> list[str]:
    audit = entry.audit
    applies = {
        "†": not audit.trusted and audit.complete,
        "‡": audit.randomized,
        "§": audit.level is None,
        "¶": not audit.complete,
    }
    return [mark for mark in FOOTNOTES if applies[mark]]


def marked_label(entry: Entry) -> str:
    return f"{entry.label} {''.join(_marks(entry))}".rstrip()


def _footnotes(entries: Sequence[Entry]) -> list[str]:
    used = {mark for entry in entries for mark in _marks(entry)}
    return [f"{mark} {note}" for mark, note in FOOTNOTES.items() if mark in used]
