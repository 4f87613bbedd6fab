"""One table type for every output format. A `str` cell is always text, whatever it looks like."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import mean, stdev

from spikeproof.records.audit import Accuracy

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
    asides: Sequence[str] = ()  # For the author of a paper and not for its readers: comments in LaTeX.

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
        return replace(self, columns=[self.columns[i] for i in kept], rows=rows)


def percent(score: Accuracy | float | None, strong: bool = False) -> Percent | None:
    """The cell for an accuracy with its interval, for a bare fraction, or for nothing."""
    if isinstance(score, Accuracy):
        return Percent(score.accuracy, (score.low, score.high), strong=strong)
    return None if score is None else Percent(score)


def over_seeds(values: Sequence[float], strong: bool = False) -> Percent | None:
    """The mean, with the standard deviation if there are several."""
    if not values:
        return None
    return Percent(mean(values), deviation=stdev(values) if len(values) > 1 else None, strong=strong)


def accuracy_over_seeds(seeds: Sequence[Accuracy | None], strong: bool = False) -> Percent | None:
    """One seed has its interval. A seed without a certificate has proved nothing, and counts as 0 beside others."""
    if len(seeds) == 1 or not any(seeds):
        return percent(next(iter(seeds), None), strong)
    return over_seeds([seed.accuracy if seed else 0.0 for seed in seeds], strong)


def cell_text(cell: Cell) -> str:
    """The cell's value, without its uncertainty."""
    match cell:
        case None:
            return MISSING
        case Points():
            return _signed(cell.value)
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
    if cell.interval and isinstance(cell, Points):
        return "({} to {})".format(*map(_signed, cell.interval))
    if cell.interval:
        return "({:.1f}–{:.1f})".format(*(100 * end for end in cell.interval))
    return "" if cell.deviation is None else f"± {100 * cell.deviation:.1f}"


def _signed(fraction: float) -> str:
    return f"{round(100 * fraction, 1) + 0.0:+.1f}".replace("-", "−")


def is_strong(cell: Cell) -> bool:
    return isinstance(cell, Percent) and cell.strong


def plain_rows(table: Table) -> list[list[str]]:
    """The header and the rows as text, for a terminal."""
    body = [[f"{cell_text(c)} {uncertainty_text(c)}".strip() for c in row] for row in table.rows]
    return [list(table.columns), *body]
