"""A study's tables, as its own report has them but without what the manual says once for all studies."""

import re

from benchmarks import results
from docs.generate.markdown import paragraphs, table
from spikeproof.records.study import Measured, RowRecord, StudyRecord, TableRecord, read_study
from spikeproof.reporting.document.tables import MISSING, plain_rows
from spikeproof.reporting.formats.markdown import escape
from spikeproof.reporting.study import NOT_AVAILABLE, study_table

MOST_COLUMNS = 12


def study(name: str, scale: str) -> str:
    record = read(name, scale)
    parts = [part for each in record.tables for part in (_caption(record, each), _table(record, each))]
    return paragraphs(*parts, escape(" ".join(record.notes)))


def read(name: str, scale: str) -> StudyRecord:
    return read_study(results.path(f"studies/{name}-{scale}"))


def measured(row: RowRecord) -> list[Measured]:
    return [outcome.measured for outcome in row.outcomes if outcome.measured]


def _caption(record: StudyRecord, part: TableRecord) -> str:
    found = [each for row in part.rows for each in measured(row)]
    models = "; ".join(dict.fromkeys(each.model for each in found))
    audits = ", ".join(dict.fromkeys(f"`{each.level}` on {each.samples:,} samples" for each in found))
    devices = " and ".join(dict.fromkeys("a CPU" if each.device == "cpu" else "a GPU" for each in found))
    seeds = len(part.rows[0].outcomes)
    place = re.search(r"(Table|Figure|section) .*", record.source or "")
    title = f"{record.title[:-1]} ({place[0]})." if place else record.title
    over = f", over {seeds} seeds" if seeds > 1 else ""
    return f"{title} {found[0].data}: {models}. Audited at {audits}{over}, on {devices}, with version {record.version}."


def _table(record: StudyRecord, part: TableRecord) -> str:
    columns = [
        [
            column[0].removesuffix(", ours"),
            *(MISSING if cell == NOT_AVAILABLE else cell for cell in column[1:]),
        ]
        for column in zip(*plain_rows(study_table(record, part)), strict=True)
        if set(column[1:]) != {NOT_AVAILABLE}
    ]
    head, *rows = zip(*columns, strict=True) if len(columns) <= MOST_COLUMNS else columns
    return table(head, rows)
