"""Label tables, as spreadsheets and editors save them."""

import csv
import io
import re
import unicodedata
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

from spikeproof.data.formats.limits import MAX_TABLE_BYTES, check_limit, reading
from spikeproof.errors import InputError
from spikeproof.records.text import read_text

SEPARATORS = "\t;,| "
LINES_TO_JUDGE_BY, LONGEST_LINE = 50, 500
COMMENTS = ("# ", "sep=", "```")
SMALLEST_ROUNDED = 100_000
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\x1a\0"))


class Row(NamedTuple):
    line: int
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


def read_rows(path: Path) -> list[Row]:
    """The rows that are neither empty nor comments, with their cells trimmed."""
    with reading(path):
        check_limit(path.stat().st_size, MAX_TABLE_BYTES, "bytes", path)
        text = unicodedata.normalize("NFC", read_text(path)).translate(_INVISIBLE)
        # A title may stand above the table, so its last lines are the ones to judge by.
        lines = [line[:LONGEST_LINE] for line in text.splitlines() if re.search(r"\w", line)][
            -LINES_TO_JUDGE_BY:
        ]
        reader = csv.reader(io.StringIO(text), delimiter=_separator(lines), skipinitialspace=True)
        rows = (Row(reader.line_num, [cell.strip() for cell in cells]) for cells in reader)
        return [row for row in rows if any(row.cells) and not row.cells[0].startswith(COMMENTS)]


def heading(cell: str) -> str:
    """A column's name without case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", cell.casefold())


def as_whole(text: str) -> int | None:
    """7 from 07, 7.0, 7,00 or 7.000e+00. None for anything else, and for a number that was rounded: 8.01E+07."""
    found = re.fullmatch(r"['+]?(\d{1,18}([.,]\d{1,30})?([eE]\+?\d{1,2})?)", text)
    if not found:
        return None
    value = Decimal(found[1].replace(",", "."))
    is_rounded = value >= SMALLEST_ROUNDED and int(value.as_tuple().exponent) > 0
    return int(value) if value == int(value) and not is_rounded else None


def whole_number(row: Row, column: int, path: Path) -> int:
    """Like `as_whole`, but digits may be grouped in thousands, and anything else is an error."""
    text = row.cell(column)
    if grouped := re.fullmatch(r"([1-9]\d{0,2}([,.'’\s])\d{3}(\2\d{3}){0,4})((?!\2)[.,]0+)?", text):
        return int(re.sub(r"\D", "", grouped[1]))
    if (number := as_whole(text)) is not None:
        return number
    raise InputError(
        f"{path}, line {row.line}: expected a whole number in column {column + 1}, found {row.cell(column)!r}. "
        "Write it in plain digits, and check that no column is missing."
    )


def _separator(lines: list[str]) -> str:
    sniffer = csv.Sniffer()
    sniffer.preferred = list(SEPARATORS)
    try:
        return sniffer.sniff(
            "\n".join(line for line in lines if not line.startswith(COMMENTS)), SEPARATORS
        ).delimiter
    except csv.Error:
        return ","
