"""Accuracy for each class, since an average can hide a class that the attacker takes whole."""

from spikeproof.records.audit import AuditRecord
from spikeproof.records.intervals import wilson
from spikeproof.reporting.audits.entries import Entry
from spikeproof.reporting.audits.names import threat_text
from spikeproof.reporting.document.tables import Percent, Table, percent

MOST_CLASSES = 20


def class_name(audit: AuditRecord, label: int) -> str:
    name = audit.subject.classes[label] if 0 <= label < len(audit.subject.classes) else str(label)
    return f"class {name}" if name.isdecimal() else name


def class_table(entry: Entry) -> Table | None:
    """The weakest classes come first. Older records have no figures by class."""
    audit = entry.audit
    weakest = sorted(audit.per_class, key=lambda each: each.robust)[:MOST_CLASSES]
    rows = [
        [
            class_name(audit, each.label),
            each.samples,
            Percent(each.clean),
            percent(wilson(each.robust, each.samples), strong=True),
            percent(each.certified),
        ]
        for each in weakest
    ]
    caption = (
        f"Accuracy of “{entry.label}” in % for each class at {threat_text(audit.threat)}, weakest first."
    )
    notes = []
    if others := len(audit.per_class) - len(weakest):
        notes.append(f"The other {others:,} classes are in audit.json, and in a report as CSV.")
    table = Table(["Class", "Samples", "Clean", "Audited", "Certified"], rows, caption, notes)
    return table.without_empty_columns() if rows else None
