"""The tables and charts that set audits side by side. A single audit is a comparison with one row."""

from collections.abc import Sequence
from math import inf
from typing import Any

from spikeproof.records.audit import Accuracy, CurvePoint
from spikeproof.records.intervals import wilson
from spikeproof.reporting.audits.entries import Entry, StressEntry
from spikeproof.reporting.audits.methods import Method, methods_of, mismatches, ranking_of
from spikeproof.reporting.audits.names import claimed_key, eps_text, literature_name, threat_text
from spikeproof.reporting.document.blocks import Bar, Bars
from spikeproof.reporting.document.tables import (
    Cell,
    Table,
    accuracy_over_seeds,
    over_seeds,
    percent,
)
from spikeproof.reporting.ranking import BOLD, how_tested

FOOTNOTES = {
    "†": "A self-check left doubt: the true figure may be far lower.",
    "‡": "Randomized: the literature's attacks see one draw and are scored on others; the audit averages over draws.",
    "§": "Only attacks asked for by name ran. A full audit may find less.",
    "¶": "The audit was cut short by its time limit: the true figure may be far lower.",
}
BRACKET = "Certified: proved against every attack. The true accuracy lies between it and the audited one."
MEDIAN = "Median ε: the smallest audited ε that broke half of the samples."


def comparison_table(entries: Sequence[Entry]) -> Table:
    """A row for each method. What all rows share stands in the caption, and the rest in columns."""
    methods = methods_of(entries)
    ranking = ranking_of(methods)
    winner, conditions = ranking and ranking.winner, [_conditions(method) for method in methods]
    varying = [name for name in conditions[0] if len({each[name] for each in conditions}) > 1]
    attacks = [[_attack_scores(entry) for entry in method.seeds] for method in methods]
    names = list(dict.fromkeys(name for seeds in attacks for scores in seeds for name in scores))
    rows = [
        [
            marked_label(method),
            *(condition[name] for name in varying),
            over_seeds([audit.clean.accuracy for audit in method.audits]),
            *(
                over_seeds([s[name] for s in seeds] if all(name in s for s in seeds) else [])
                for name in names
            ),
            accuracy_over_seeds([audit.robust for audit in method.audits], strong=method.label == winner),
            accuracy_over_seeds([audit.certified for audit in method.audits]),
            _median(method),
        ]
        for method, condition, seeds in zip(methods, conditions, attacks, strict=True)
    ]
    first = "Method" if any(len(method.seeds) > 1 for method in methods) else "Model"
    columns = [first, *varying, "Clean", *names, "Audited", "Certified", "Median ε"]
    warning = [" ".join(["Not directly comparable.", *lines])] if (lines := mismatches(entries)) else []
    notes = [
        *([f"{BOLD} {how_tested(ranking)}"] if ranking and winner else []),
        *([BRACKET] if any(row[-2] for row in rows) else []),
        *([MEDIAN] if any(row[-1] for row in rows) else []),
        *_footnotes(methods),
        *warning,
    ]
    caption = f"Accuracy in %, {_uncertainties(methods)}. {shared_conditions(entries)}"
    return Table(columns, rows, caption.strip(), notes).without_empty_columns()


def shared_conditions(entries: Sequence[Entry]) -> str:
    first, *others = map(_conditions, methods_of(entries))
    shared = {name: value for name, value in first.items() if value and all(o[name] == value for o in others)}
    words = {
        "Samples": "{:,} samples",
        "Level": "audit level: {}",
        "Seeds": "{} seeds each" if others else "{} seeds",
    }
    texts = [words.get(name, "{}").format(v) for name, v in shared.items() if (name, v) != ("Seeds", 1)]
    return "; ".join(texts) + "." if texts else ""


def flat_table(entries: Sequence[Entry], tests: Sequence[StressEntry] = ()) -> Table:
    """One row for each audit and ε, for a program to read."""
    rows = [_flat_row(entry, point) | _stressed(entry, tests) for entry in entries for point in entry.points]
    columns = list(dict.fromkeys(name for row in rows for name in row))
    return Table(columns, [[row.get(name) for name in columns] for row in rows])


def accuracy_bars(entries: Sequence[Entry]) -> Bars:
    groups, methods = [], methods_of(entries)
    for method in methods:
        audits, key = method.audits, claimed_key(method.audits[0].literature)
        claims = [wilson(a.literature[key], a.samples) for a in audits if key in a.literature] if key else []
        figures: list[tuple[str, Any, Sequence[Accuracy | None]]] = [
            ("Clean", "clean", [audit.clean for audit in audits]),
            (f"Claimed ({literature_name(key or '')})", "claimed", claims),
            ("Audited" if method.trusted else "Audited, in doubt", "audited", [a.robust for a in audits]),
            ("Certified", "certified", [audit.certified for audit in audits]),
        ]
        bars = [
            Bar(name, kind, cell) for name, kind, seeds in figures if (cell := accuracy_over_seeds(seeds))
        ]
        groups.append((method.label if len(methods) > 1 else "", bars))
    return Bars(groups, f"Accuracy in %, {_uncertainties(methods)}.")


def _flat_row(entry: Entry, point: CurvePoint) -> dict[str, Cell]:
    audit = entry.audit
    return {
        "model": entry.method,
        "data": audit.subject.data,
        "samples": audit.samples,
        "norm": audit.threat.norm + ", any order" * audit.threat.asynchronous,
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
        "certified": percent(point.certified),
        "complete": str(audit.complete).lower(),
        "bits": audit.subject.bits,
        "audit": entry.label,
        "median_breaking_eps": audit.median_breaking_eps,
        "notes": " ".join(audit.notes),
        **{
            f"class_{each.label}_{key}": getattr(each, key)
            for each in (audit.per_class if point.eps == entry.points[-1].eps else ())
            for key in ("samples", "clean", "robust", "certified")
        },
    }


def _stressed(entry: Entry, tests: Sequence[StressEntry]) -> dict[str, Cell]:
    sweeps = (item for test in tests if test.model == entry.model for item in test.record.conditions.items())
    return {f"stress_{name}={p.strength:g}": percent(p) for name, sweep in sweeps for p in sweep.points}


def _named_scores(point: CurvePoint) -> dict[str, float]:
    return {a.name: a.accuracy for a in point.attacks if a.role == "named" and a.accuracy is not None}


def _attack_scores(entry: Entry) -> dict[str, float]:
    """The accuracy under each attack that ran on every sample: the literature's, and those asked for by name."""
    literature = entry.audit.literature
    named = {name: score for name, score in _named_scores(entry.points[-1]).items() if name not in literature}
    return {literature_name(key): score for key, score in literature.items()} | named


def _median(method: Method) -> str | None:
    if len(method.budgets) < 2:
        return None
    median = method.median_breaking_eps
    return f"> {eps_text(method.budgets[-1])}" if median == inf else eps_text(median)


def _uncertainties(methods: Sequence[Method]) -> str:
    kinds = {len(method.seeds) > 1 for method in methods}
    words = {
        True: "as mean ± standard deviation over seeds",
        False: "with 95% intervals over samples in brackets",
    }
    return " or ".join(text for several, text in words.items() if several in kinds)


def _conditions(method: Method) -> dict[str, Cell]:
    audit = method.audits[0]
    return {
        "Data": audit.subject.data,
        "Samples": audit.samples,
        "Threat": threat_text(audit.threat),
        "Level": audit.level or "named attacks only",
        "Seeds": len(method.seeds),
    }


def _marks(method: Method) -> list[str]:
    applies = {
        "†": any(not audit.trusted and audit.complete for audit in method.audits),
        "‡": any(audit.randomized for audit in method.audits),
        "§": any(audit.level is None for audit in method.audits),
        "¶": any(not audit.complete for audit in method.audits),
    }
    return [mark for mark in FOOTNOTES if applies[mark]]


def marked_label(method: Method) -> str:
    return f"{method.label} {''.join(_marks(method))}".rstrip()


def _footnotes(methods: Sequence[Method]) -> list[str]:
    used = {mark for method in methods for mark in _marks(method)}
    return [f"{mark} {note}" for mark, note in FOOTNOTES.items() if mark in used]
