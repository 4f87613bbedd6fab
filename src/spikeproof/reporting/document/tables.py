"""One table type for every output format. A `str` cell is always text, whatever it looks like."""

from collections.abc import Sequence
from dataclasses import dataclass

MISSING = "–"


@dataclass(frozen=True)
class Percent:
    """A fraction, shown in percent with its interval or its standard deviation if it has one."""

    value: float
    interval: tuple[float, float] | None = None
    deviation: float | None = None
    strong: bool = False


@dataclass(frozen=True)
class Points(Percent):
    """A difference between two fractions, shown in points with its sign."""


Cell = str | int | float | Percent | None


@dataclass(frozen=True)
class Table:
    columns: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    caption: str = ""
    notes: Sequence[str] = ()

    def __post_init__(self) -> None:
        if any(len(row) != len(self.columns) for row in self.rows):
            raise ValueError(f"Each row needs one cell for each of {list(self.columns)}.")

    @property
    def numeric(self) -> list[bool]:
        """For each column, whether it holds no text and is therefore aligned to the right."""
        return [not any(isinstance(row[i], str) for row in self.rows) for i in range(len(self.columns))]

    def without_empty_columns(self) -> "Table":
        kept = [i for i in range(len(self.columns)) if any(row[i] is not None for row in self.rows)]
        rows = [[row[i] for i in kept] for row in self.rows]
        return Table([self.columns[i] for i in kept], rows, self.caption, self.notes)


def cell_text(cell: Cell) -> str:
    """The cell's value, without its uncertainty."""
    match cell:
        case None:
            return MISSING
        case Points():
            return f"{round(100 * cell.value, 1) + 0.0:+.1f}".replace("-", "−")
        case Percent():
            return f"{100 * cell.value:.1f}"
        case int():
            return f"{cell:,}"
        case float():
            return f"{cell:,.0f}" if 1e3 <= abs(cell) < 1e12 else f"{cell:#.3g}".rstrip(".") if cell else "0"
    return cell


def uncertainty_text(cell: Cell) -> str:
    if not isinstance(cell, Percent):
        return ""
    if cell.interval:
        return "({:.1f}–{:.1f})".format(*(100 * end for end in cell.interval))
    return "" if cell.deviation is None else f"± {100 * cell.deviation:.1f}"


def is_strong(cell: Cell) -> bool:
    return isinstance(cell, Percent) and cell.strong


def plain_rows(table: Table) -> list[list[str]]:
    """The header and the rows as text, for a terminal."""
    body = [[f"{cell_text(c)} {uncertainty_text(c)}".strip() for c in row] for row in table.rows]
    return [list(table.columns), *body]
