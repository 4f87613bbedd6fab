"""What the audits found, in sentences."""

from collections.abc import Sequence
from statistics import mean, stdev

from spikeproof.records.audit import Accuracy, AuditRecord
from spikeproof.reporting.audits.entries import Entry
from spikeproof.reporting.audits.methods import Method, methods_of, mismatches, ranking_of
from spikeproof.reporting.audits.names import claimed_key, literature_name, threat_text
from spikeproof.reporting.document.blocks import Notice
from spikeproof.reporting.ranking import finding, listed

ATTACKERS = {
    "linf": "An attacker may change each value of a test input by at most ε, in the input's own units.",
    "l2": "An attacker may make any change to a test input whose length is at most ε, in the input's own units.",
    "l0": "An attacker may change at most ε values of each test input.",
    "shift": "An attacker may move each event by at most ε frames, but may neither add nor remove one.",
}
ANY_ORDER = "Under “any order”, events run one by one, and the attacker also orders those of each frame in every layer."
CUT_SHORT = (
    "Its time ran out before all attacks had run. Give the same command more --minutes, and it goes on."
)


def verdict(entries: Sequence[Entry]) -> str:
    if not entries:
        return "No audit was found, so this report says nothing about robustness."
    if mismatches(entries):
        return f"These {len(entries)} audits were made under different conditions, so they are not ranked."
    methods = methods_of(entries)
    if len(methods) == len(methods[0].seeds) == 1:
        return _single_verdict(methods[0]) + _bracket(methods[0].audits[0])
    trusted = sorted((method for method in methods if method.trusted), key=lambda method: -method.robust)
    if not trusted:
        return "Every row rests on an audit that cannot be trusted, so none is ranked."
    return _ranking(trusted, everyone=len(trusted) == len(methods)) + _best_proof(trusted)


def notices(entries: Sequence[Entry]) -> list[Notice]:
    found = [_distrust(entry) for entry in entries if not entry.audit.trusted]
    if lines := mismatches(entries):
        found.append(Notice("caution", "These rows are not directly comparable.", lines))
    if lines := repeats(entries):
        found.append(Notice("caution", "Some audits are no further seeds.", lines))
    if lines := remarks(entries):
        found.append(Notice("neutral", "Read the figures with these notes.", lines))
    return found


def remarks(entries: Sequence[Entry]) -> list[str]:
    """Each of the audits' notes once, with the rows that it is about unless it is about all."""
    lines = []
    for note in dict.fromkeys(note for entry in entries for note in entry.audit.notes):
        without = {entry.method for entry in entries if note not in entry.audit.notes}
        about = (e.label if e.method in without else e.method for e in entries if note in e.audit.notes)
        lines.append(
            f"{', '.join(f'“{name}”' for name in dict.fromkeys(about))}: {note}" if without else note
        )
    return lines


def repeats(entries: Sequence[Entry]) -> list[str]:
    counted = {id(entry) for method in methods_of(entries) for entry in method.seeds}
    return [
        f"“{entry.label}” is not counted: another audit with its label is of the same model."
        for entry in entries
        if id(entry) not in counted
    ]


def _single_verdict(method: Method) -> str:
    (audit,) = method.audits
    kept = f"{_with_interval(audit.robust)} at {threat_text(audit.threat)}"
    if not audit.complete:
        return f"This audit was cut short: so far it has left “{method.label}” {kept}, and the truth may be far lower."
    if not audit.trusted:
        return (
            f"This audit cannot be trusted: it left “{method.label}” {kept}, and the truth may be far lower."
        )
    scope = "" if audit.level else " under the named attacks alone"
    return f"“{method.label}” keeps {kept}{scope}, from {audit.clean.accuracy:.1%} on clean inputs{_claim(method)}."


def _bracket(audit: AuditRecord) -> str:
    if not (audit.certified and audit.certified.accuracy):
        return ""
    least, most = audit.certified.accuracy, audit.robust.accuracy
    if least == most:
        return " Every surviving sample is certified, so no attack can lower that."
    return f" The certificates put the truth on these samples between {least:.1%} and {most:.1%}."


def _best_proof(methods: Sequence[Method]) -> str:
    proved = {m.label: mean(a.certified.accuracy if a.certified else 0 for a in m.audits) for m in methods}
    if not (most := max(proved.values())):
        return ""
    labels = [label for label, accuracy in proved.items() if accuracy == most]
    return f" The highest certified accuracy is {most:.1%}, for {listed(labels)}."


def _ranking(methods: Sequence[Method], everyone: bool) -> str:
    """`methods` are the trusted ones, the highest first."""
    best, scope = methods[0], "" if everyone else " among the trusted audits"
    threat, values = threat_text(best.audits[0].threat), [audit.robust.accuracy for audit in best.audits]
    if best.robust == 0:
        return f"No model{scope} keeps any accuracy at {threat}."
    if len(values) > 1:
        kept = f"{100 * best.robust:.1f} ± {stdev(values):.1%} accuracy over {len(values)} seeds"
    else:
        kept = _with_interval(best.audits[0].robust)
    figure = f"“{best.label}” keeps {kept} at {threat}{_claim(best)}."
    if ranking := ranking_of(methods):
        return f"{finding(ranking)} {figure}" + ("" if everyone else " Only trusted audits are ranked.")
    if len(methods) > 1:
        return (
            "These audits are not ranked: a paired test needs each sample's result, and two samples or more."
        )
    return figure if everyone else f"{figure} No other row can be trusted."


def _claim(method: Method) -> str:
    key = claimed_key(method.audits[0].literature)
    claims = [audit.literature[key] for audit in method.audits if key in audit.literature] if key else []
    return f"; {literature_name(key)} alone would report {mean(claims):.1%}" if key else ""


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
