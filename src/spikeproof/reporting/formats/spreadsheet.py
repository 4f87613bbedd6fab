"""Tables as CSV: bare numbers, accuracies as fractions, and text that no spreadsheet runs as a formula."""

import csv
import io
from collections.abc import Sequence

from spikeproof.reporting.document.tables import Cell, Percent, Table
from spikeproof.reporting.formats.markdown import one_line

FORMULA_STARTS = tuple("=+-@＝＋－＠")


def table(content: Table) -> str:
    """An interval adds the columns NAME_low and NAME_high, and a deviation NAME_deviation."""
    columns = [
        column
        for i, name in enumerate(content.columns)
        for column in _split_column(name, [row[i] for row in content.rows])
    ]
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(
        [_field(cell) for cell in row] for row in zip(*columns, strict=True)
    )
    return text.getvalue()


def _split_column(name: str, cells: Sequence[Cell]) -> list[list[Cell]]:
    intervals = [cell.interval if isinstance(cell, Percent) else None for cell in cells]
    deviations = [cell.deviation if isinstance(cell, Percent) else None for cell in cells]
    extras = {
        "low": [interval[0] if interval else None for interval in intervals],
        "high": [interval[1] if interval else None for interval in intervals],
        "deviation": deviations,
    }
    columns: list[list[Cell]] = [[name, *(c.value if isinstance(c, Percent) else c for c in cells)]]
    for suffix, values in extras.items():
        if any(value is not None for value in values):
            columns.append([f"{name}_{suffix}", *values])
    return columns


def _field(cell: Cell) -> Cell:
    if not isinstance(cell, str):
        return cell
    text = one_line(cell)
    return f"'{text}" if text.startswith(FORMULA_STARTS) else text
