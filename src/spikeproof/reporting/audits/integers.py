"""What integer weights cost: each integer network beside the float one that it was made from."""

from collections.abc import Iterator, Sequence

from spikeproof.records.audit import Accuracy
from spikeproof.reporting.audits.comparison import marked_label
from spikeproof.reporting.audits.entries import Entry
from spikeproof.reporting.audits.methods import Method, mismatches
from spikeproof.reporting.document.tables import Cell, Points, Table, percent


def integer_table(entries: Sequence[Entry]) -> Table | None:
    rows = [
        row
        for original in entries
        if (rounded := [entry for entry in entries if _is_made_from(entry, original)])
        for row in _rows(original, rounded)
    ]
    caption = "Integer networks beside their float originals, on the same samples. Accuracy in %."
    table = Table(["Model", "Weights", "Clean", "Audited", "Certified"], rows, caption)
    return table.without_empty_columns() if rows else None


def _is_made_from(entry: Entry, original: Entry) -> bool:
    """Whether the two audits are of one run's weights, and differ in nothing but the bits."""
    ours, theirs = entry.audit.subject, original.audit.subject
    return (
        bool(ours.bits and not theirs.bits and ours.weights_hash)
        and ours.weights_hash == theirs.weights_hash
        and {**ours.settings, "bits": ""} == {**theirs.settings, "bits": ""}
        and not mismatches([entry, original])
    )


def _rows(original: Entry, rounded: Sequence[Entry]) -> Iterator[list[Cell]]:
    before = _scores(original)
    yield [_name(original), "Float", *map(percent, before)]
    for entry in rounded:
        after, bits = _scores(entry), entry.audit.subject.bits
        yield [_name(entry), f"{bits} bits", *map(percent, after)]
        changes = (
            Points(new.accuracy - old.accuracy) if new and old else None
            for new, old in zip(after, before, strict=True)
        )
        yield ["", "Change in points", *changes]


def _name(entry: Entry) -> str:
    return marked_label(Method(entry.label, [entry]))


def _scores(entry: Entry) -> list[Accuracy | None]:
    return [entry.audit.clean, entry.audit.robust, entry.audit.certified]
