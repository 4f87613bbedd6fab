"""What the audits found, in sentences."""

import re
from collections.abc import Callable, Sequence

from spikeproof.records.audit import Accuracy, AuditRecord, ThreatRecord
from spikeproof.reporting.audits.entries import Entry
from spikeproof.reporting.document.blocks import Notice

NORMS = {"linf": "L∞", "l2": "L2", "l0": "L0", "shift": "shift in frames"}
ATTACKERS = {
    "linf": "An attacker may change each value of a test input by at most ε, in the input's own units.",
    "l2": "An attacker may make any change to a test input whose length is at most ε, in the input's own units.",
    "l0": "An attacker may change at most ε values of each test input.",
    "shift": "An attacker may move each event by at most ε frames, but may neither add nor remove one.",
}
CUT_SHORT = (
    "Its time ran out before all attacks had run. Give the same command more --minutes, and it goes on."
)


def eps_text(eps: float) -> str:
    """ε as a fraction such as 8/255 if it is one, and otherwise as a decimal."""
    levels = eps * 255
    in_levels = abs(levels - round(levels)) < 1e-4 and abs(eps - round(eps, 3)) > 1e-7
    return f"{round(levels)}/255" if in_levels else f"{eps:g}"


def threat_text(threat: ThreatRecord) -> str:
    return f"ε = {eps_text(threat.eps)} ({NORMS[threat.norm]})"


def literature_name(key: str) -> str:
    """The name that papers use, such as PGD-7 for pgd7."""
    return re.sub(r"(?<=[A-Z])(?=\d+$)", "-", key.upper())


def claimed_key(literature: dict[str, float]) -> str | None:
    """The attack whose figure a paper would lead with."""
    return next((key for key in ("pgd20", "pgd7", *literature) if key in literature), None)


def verdict(entries: Sequence[Entry]) -> str:
    if not entries:
        return "No audit was found, so this report says nothing about robustness."
    if len(entries) == 1:
        return _single_verdict(entries[0]) + _bracket(entries[0].audit)
    if mismatches(entries):
        return f"These {len(entries)} audits were made under different conditions, so they are not ranked."
    ranked = sorted((e for e in entries if e.audit.trusted), key=lambda e: -e.audit.robust.accuracy)
    if not ranked:
        return f"None of these {len(entries)} audits can be trusted, so they are not ranked."
    return _ranking(ranked, everyone=len(ranked) == len(entries)) + _best_proof(ranked)


def notices(entries: Sequence[Entry]) -> list[Notice]:
    found = [_distrust(entry) for entry in entries if not entry.audit.trusted]
    if lines := mismatches(entries):
        found.append(Notice("caution", "These rows are not directly comparable.", lines))
    if lines := remarks(entries):
        found.append(Notice("neutral", "Read the figures with these notes.", lines))
    return found


def remarks(entries: Sequence[Entry]) -> list[str]:
    """Each of the audits' notes once, with the rows that it is about unless it is about all."""
    lines = []
    for note in dict.fromkeys(note for entry in entries for note in entry.audit.notes):
        about = [f"“{entry.label}”" for entry in entries if note in entry.audit.notes]
        lines.append(note if len(about) == len(entries) else f"{', '.join(about)}: {note}")
    return lines


def mismatches(entries: Sequence[Entry]) -> list[str]:
    """One line for each condition that the audits do not share."""
    conditions: dict[str, Callable[[AuditRecord], str]] = {
        "The data differ": lambda audit: audit.subject.data or "unnamed",
        "The threats differ": lambda audit: threat_text(audit.threat),
        "The numbers of samples differ": lambda audit: f"{audit.samples:,}",
        "The audit levels differ": lambda audit: audit.level or f"only {_named_attacks(audit)}",
    }
    lines = [
        f"{title}: {'; '.join(values)}."
        for title, read in conditions.items()
        if len(values := dict.fromkeys(read(entry.audit) for entry in entries)) > 1
    ]
    subjects = [entry.audit.subject for entry in entries]
    if len({subject.split_hash for subject in subjects} - {None}) > 1:
        lines.append("The test splits differ.")
    if len({tuple(sorted(entry.audit.sample_ids)) for entry in entries} - {()}) > 1:
        lines.append("Different samples were audited. The same --samples and --seed choose the same ones.")
    elif len({subject.data_hash for subject in subjects} - {None}) > 1:
        lines.append("The audited samples differ in content or preprocessing.")
    return lines


def _named_attacks(audit: AuditRecord) -> str:
    return (
        ", ".join(sorted(attack.name for attack in audit.attacks if attack.role == "named"))
        or "named attacks"
    )


def _single_verdict(entry: Entry) -> str:
    audit = entry.audit
    kept = f"{_with_interval(audit.robust)} at {threat_text(audit.threat)}"
    if not audit.complete:
        return f"This audit was cut short: so far it has left “{entry.label}” {kept}, and the truth may be far lower."
    if not audit.trusted:
        return (
            f"This audit cannot be trusted: it left “{entry.label}” {kept}, and the truth may be far lower."
        )
    scope = "" if audit.level else " under the named attacks alone"
    return f"“{entry.label}” keeps {kept}{scope}, from {audit.clean.accuracy:.1%} on clean inputs{_claim(audit)}."


def _bracket(audit: AuditRecord) -> str:
    if not (audit.certified and audit.certified.accuracy):
        return ""
    least, most = audit.certified.accuracy, audit.robust.accuracy
    if least == most:
        return " Every surviving sample is certified, so no attack can lower that."
    return f" The certificates put the truth on these samples between {least:.1%} and {most:.1%}."


def _best_proof(entries: Sequence[Entry]) -> str:
    proved = {e.label: e.audit.certified.accuracy for e in entries if e.audit.certified}
    if not any(proved.values()):
        return ""
    most = max(proved.values())
    labels = [label for label, accuracy in proved.items() if accuracy == most]
    return f" The highest certified accuracy is {most:.1%}, for {_listed(labels)}."


def _ranking(ranked: Sequence[Entry], everyone: bool) -> str:
    best, *others = ranked
    robust, threat = best.audit.robust, threat_text(best.audit.threat)
    scope = "" if everyone else " among the trusted audits"
    if robust.accuracy == 0:
        return f"No model{scope} keeps any accuracy at {threat}."
    if level := [entry.label for entry in others if entry.audit.robust.accuracy == robust.accuracy]:
        return f"{_listed([best.label, *level])} keep the most{scope}: {_with_interval(robust)} at {threat}."
    sentence = (
        f"“{best.label}” keeps the most{scope}: {_with_interval(robust)} at {threat}{_claim(best.audit)}."
    )
    if others and others[0].audit.robust.high >= robust.low:
        sentence += f" Its interval overlaps that of “{others[0].label}”."
    return sentence


def _listed(labels: Sequence[str]) -> str:
    return " and ".join(f"“{label}”" for label in labels)


def _claim(audit: AuditRecord) -> str:
    key = claimed_key(audit.literature)
    return f"; {literature_name(key)} alone would report {audit.literature[key]:.1%}" if key else ""


def _with_interval(accuracy: Accuracy) -> str:
    return f"{accuracy.accuracy:.1%} accuracy (95% interval {100 * accuracy.low:.1f}–{accuracy.high:.1%})"


def _distrust(entry: Entry) -> Notice:
    lines = [
        f"{check.name}: {check.detail}" + (f" What to do: {check.remedy}" if check.remedy else "")
        for check in entry.audit.checks
        if check.in_doubt
    ]
    unexplained = ["The notes below say why."] if entry.audit.complete else [CUT_SHORT]
    return Notice("bad", f"Do not quote the figure for “{entry.label}”.", lines or unexplained)
