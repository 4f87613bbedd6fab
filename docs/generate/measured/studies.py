"""A study's tables, as its own report has them but without what the manual says once for all studies."""

import re

from benchmarks import results
from docs.generate.markdown import paragraphs, percent, table
from spikeproof.records.study import Measured, RowRecord, StudyRecord, TableRecord, read_study
from spikeproof.reporting.audits import comparison
from spikeproof.reporting.document.tables import MISSING, cell_text, plain_rows, uncertainty_text
from spikeproof.reporting.formats.markdown import escape
from spikeproof.reporting.study import NOT_AVAILABLE, study_table

MOST_COLUMNS = 12
SAID_ONCE = {"At the small scale the attack in training has 3 steps."}


def study(name: str, scale: str) -> str:
    record = read(name, scale)
    parts = [part for each in record.tables for part in (_caption(record, each), _table(record, each))]
    return paragraphs(*parts, escape(" ".join(note for note in record.notes if note not in SAID_ONCE)))


def scales(name: str) -> str:
    """Each row of a study at the medium scale, above the paper's figures."""
    medium, lines = read(name, "medium"), []
    for row in medium.tables[0].rows:
        (found,) = measured(row)
        lines.append([row.series, *map(percent, found.columns), _audited(found), _gtc(found)])
        lines.append(["*published*", *map(percent, row.published), "", ""])
    head = ["Method", *medium.columns, "Audited", "GTC"]
    if not found.gtc:
        head, *lines = (line[:-1] for line in (head, *lines))
    size = f"Each is {found.model}, audited at `{found.level}` on {found.samples} images."
    return paragraphs(table(head, lines), " ".join([size, *map(escape, medium.notes)]))


def clipping(*names: str) -> str:
    """The STOD authors' attacks on normalized, clipped images."""
    lines = []
    for name in names:
        for row in read(name, "medium").tables[0].rows:
            (found,) = measured(row)
            figures = found.clipped.values()
            lines.append([f"`{name}`", row.name, *map(percent, figures)])
    clipped = [f"{attack}, clipped" for attack in found.clipped]
    return table(["Study", "Method", *clipped], lines)


def _audited(found: Measured) -> str:
    cell = comparison.percent(found.audited)
    figure = f"{cell_text(cell)} {uncertainty_text(cell)}"
    return figure if found.trusted else f"{figure}, not trusted"


def _gtc(found: Measured) -> str:
    return f"{found.gtc[-1]:.2f}" if found.gtc else MISSING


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
