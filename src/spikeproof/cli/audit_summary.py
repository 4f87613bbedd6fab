"""An audit's record as text for the terminal, and whether it meets what the user requires."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from spikeproof.cli.output import columns
from spikeproof.errors import InputError

if TYPE_CHECKING:
    from spikeproof.records.audit import Accuracy, AuditRecord

PROTOCOLS = {"known": "draw known", "redraw": "redraw", "fresh": "fresh draw per step"}


def summary(record: "AuditRecord") -> Iterator[str]:
    threat, layers = record.threat, record.spiking_layers
    eps = ":".join(f"{each:.4g}" for each in threat.channel_eps or [threat.eps])
    order = ", any order" * threat.asynchronous
    yield f"{record.subject.model}: {record.samples} samples, {threat.norm} eps {eps}{order}"
    yield columns(list(_rows(record)))
    if record.certified:
        least, most = record.certified.accuracy, record.robust.accuracy
        yield f"On these samples: certified {least:.1%} <= true <= audited {most:.1%}."
    if record.activity:
        yield f"No allowed input of a certified sample causes more than {record.activity}."
    yield f"Spiking layers: {layers.found} found, {layers.swapped} reached."
    yield from record.notes
    for check in record.checks:
        if not check.passed:
            advice = check.remedy if check.in_doubt else None
            yield " ".join(filter(None, [f"{check.name}:", check.detail, check.escalation, advice]))
    cause = "" if record.complete else "the audit was cut short, and "
    yield "Trusted." if record.trusted else f"NOT TRUSTED: {cause}the true accuracy may be lower."


def check_requirements(audited: float | None, certified: float | None) -> None:
    for flag, share in {"--require": audited, "--require-certified": certified}.items():
        if share is not None and not 0 <= share <= 1:
            raise InputError(f"{flag} is {share:g}. Give a fraction from 0 to 1, such as 0.3 for 30%.")


def shortfalls(record: "AuditRecord", audited: float | None, certified: float | None) -> Iterator[str]:
    """A certificate is a proof, so it can meet its requirement in an audit whose attacks are in doubt."""
    from spikeproof.records.checks import ABOUT_THE_SAMPLES

    if audited is not None and not record.trusted:
        yield "Requirement not met: the audit cannot be trusted."
    elif audited is not None and record.robust.low < audited:
        yield f"Requirement not met: the interval reaches down to {record.robust.low:.1%}, below {audited:.1%}."
    if certified is not None and any(
        check.name in ABOUT_THE_SAMPLES for check in record.checks if check.in_doubt
    ):
        yield "Requirement not met: the certificate may be about other samples than those that you mean."
    elif certified is not None and record.certified is None:
        yield "Requirement not met: the audit holds no certificate."
    elif certified is not None and record.certified and (low := record.certified.low) < certified:
        yield f"Requirement not met: the certified interval reaches down to {low:.1%}, below {certified:.1%}."


def _rows(record: "AuditRecord") -> Iterator[list[str]]:
    yield _row("clean", record.clean)
    for attack in record.attacks:
        if attack.role in ("literature", "named") and attack.accuracy is not None:
            yield [attack.name, f"{attack.accuracy:6.1%}", "this attack alone"]
    for key, name in PROTOCOLS.items():
        if accuracy := getattr(record.protocols, key, None):
            yield _row(name, accuracy)
    points = [(f" at {point.eps:.4g}", point.robust, point.certified) for point in record.curve[:-1]]
    for where, robust, certified in [*points, ("", record.robust, record.certified)]:
        yield _row(f"audited{where}", robust)
        if certified:
            yield _row(f"certified{where}", certified)
    for unbounded in record.unbounded:
        if unbounded.accuracy is not None:
            yield [unbounded.name, f"{unbounded.accuracy:6.1%}", "no bound on eps; not counted"]


def _row(name: str, accuracy: "Accuracy") -> list[str]:
    return [name, f"{accuracy.accuracy:6.1%}", f"95% interval {accuracy.low:.1%} to {accuracy.high:.1%}"]
