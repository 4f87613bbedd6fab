"""A study's tables and plots: the published figure, ours under the same attack, and ours under the audit."""

from collections.abc import Callable, Container, Iterator, Sequence
from functools import partial
from pathlib import Path
from statistics import mean

from spikeproof.records.outputs import write_output
from spikeproof.records.study import Measured, RowRecord, StudyRecord, TableRecord
from spikeproof.reporting.audits.comparison import BRACKET
from spikeproof.reporting.document.blocks import Block, Document, Plot, Plots, Section
from spikeproof.reporting.document.plots import Series, line_plot
from spikeproof.reporting.document.tables import (
    Cell,
    Percent,
    Table,
    accuracy_over_seeds,
    over_seeds,
    percent,
)
from spikeproof.reporting.formats import html, latex, markdown, spreadsheet
from spikeproof.reporting.formats.files import is_report
from spikeproof.reporting.ranking import BOLD, differences_table, finding, how_tested
from spikeproof.reporting.stress.tables import BY_CHANCE

NOT_AVAILABLE = "not available"
# A model whose clean accuracy may lie within this of chance says nothing about its defense.
NEAR_CHANCE = 0.05
SCALES = {
    "small": "Small scale: a run of this size neither confirms nor refutes a full-size one.",
    "medium": "Medium scale: all of the data, with a short schedule and a network that two cores can train.",
    "paper": "Paper scale: the study's full recipe.",
}
CLIPPED = (
    "Clipped: the STOD authors' code attacks normalized images and clips them to [0, 1], which changes an image even "
    "at ε = 0. That is no valid attack, and the audited figure leaves it out. Whether the paper's tables came from "
    "that code is not known."
)


def study_files(stem: Path) -> list[Path]:
    return [stem.with_name(stem.name + end) for end in (".html", ".md", ".tex", ".csv")]


def is_study_table(path: Path) -> bool:
    return is_report(path, csv_start="Data,Scale,Method,")


def write_study(record: StudyRecord, stem: Path) -> None:
    """The study as HTML, Markdown, LaTeX and CSV, in files named `stem` plus the suffix.

    The caller has made sure, with `is_study_table`, that no other file has one of these names.
    """
    tables = [study_table(record, table, compact=False) for table in record.tables]
    rows = [
        [_data_name(record, part), record.scale, *row]
        for part, t in zip(record.tables, tables, strict=True)
        for row in t.rows
    ]
    flat = Table(["Data", "Scale", *tables[0].columns], rows)
    _write(stem, _document(record), [study_table(record, table) for table in record.tables], flat)


def write_scales(records: Sequence[StudyRecord], stem: Path) -> None:
    """Write one study at several scales, in the formats of `write_study`."""
    names = dict.fromkeys(table.data for record in records for table in record.tables)
    sections = [Section(data, [scales_table(records, data)]) for data in names]
    document = Document(f"Study {records[0].name}", records[0].title, sections, "Every scale that has run.")
    tables = {data: scales_table(records, data, compact=False) for data in names}
    rows = [[data, scale, method, *rest] for data, t in tables.items() for method, scale, *rest in t.rows]
    columns = ["Data", "Scale", "Method", *next(iter(tables.values())).columns[2:]]
    _write(stem, document, [scales_table(records, data) for data in names], Table(columns, rows))


def _write(stem: Path, page: Document, printed: Sequence[Table], flat: Table) -> None:
    texts = (
        html.document(page),
        markdown.document(page),
        latex.tables(printed, stem.name),
        spreadsheet.table(flat),
    )
    for path, text in zip(study_files(stem), texts, strict=True):
        write_output(path, text.encode())


def study_table(record: StudyRecord, table: TableRecord, compact: bool = True) -> Table:
    """With `compact`, columns that say nothing are left out."""
    sides = ("published", "ours") if record.source else ("ours",)
    names = [f"{column}, {side}" if record.source else column for column in record.columns for side in sides]
    winners = {ranking.winner for ranking in table.rankings}
    closing = _closing_columns([record], compact, winners)
    rows = [[row.name, *_cells(record, row), *(cell(row) for cell in closing.values())] for row in table.rows]
    found = [measured for row in table.rows for measured in _measured(row)]
    audits = f", audited at {_audits(found)}" if found else ""
    caption = f"{record.title} Accuracy in % on {_data_name(record, table)}{audits}. {_scale(record)}".strip()
    notes = [*_conditions(record, found), *_tests(table), *_meanings(found), *record.notes, *_failures(table)]
    whole = Table(["Method", *names, *closing], rows, caption, notes)
    return whole.without_empty_columns() if compact else whole


def scales_table(records: Sequence[StudyRecord], data: str, compact: bool = True) -> Table:
    """For each method, a row for every scale at which it was measured on `data`, and one as it was published."""
    parts = [(record, table) for record in records for table in record.tables if table.data == data]
    names = [*dict.fromkeys(column for record in records for column in record.columns)]
    closing = _closing_columns(records, compact)
    ours: dict[str, list[list[Cell]]] = {}
    published: dict[str, list[Cell]] = {}
    for record, row in ((record, row) for record, table in parts for row in table.rows):
        places = [record.columns.index(name) if name in record.columns else None for name in names]
        if found := _measured(row):
            figures = [None if n is None else _column(found, n) for n in places]
            ours.setdefault(row.name, []).append(
                [record.scale, *figures, *(cell(row) for cell in closing.values())]
            )
        if row.published:
            figures = [None if n is None else percent(row.published[n]) for n in places]
            published[row.name] = ["published", *figures, *[None] * len(closing)]
    rows = [[name, *row] for name, own in ours.items() for row in (*own, published.get(name)) if row]
    notes = [f"Published: {source}." for source in dict.fromkeys(r.source for r in records) if source]
    everything: list[Measured] = []
    for record, table in parts:
        if found := [measured for row in table.rows for measured in _measured(row)]:
            conditions = [line for line in _conditions(record, found) if not line.startswith("Published")]
            opening = _scale(record) or f"{record.scale.capitalize()} scale."
            notes.append(
                " ".join([opening, f"On {_data_name(record, table)}, at {_audits(found)}.", *conditions])
            )
            everything += found
    caption = f"{records[0].title} Accuracy in % on {data}, by scale.".strip()
    whole = Table(["Method", "Scale", *names, *closing], rows, caption, [*notes, *_meanings(everything)])
    return whole.without_empty_columns() if compact and rows else whole


def summary(record: StudyRecord) -> str:
    done = sum(outcome.measured is not None and not outcome.error for outcome in record.outcomes)
    failed = sum(outcome.error is not None for outcome in record.outcomes)
    return f"{done} of {len(record.outcomes)} cells are done" + (f", and {failed} failed." if failed else ".")


def _data_name(record: StudyRecord, table: TableRecord) -> str:
    """What was measured on, which `--data` may have changed; or the study's name for it, if two are alike."""
    names = {
        t.data: next((measured.data for row in t.rows for measured in _measured(row)), t.data)
        for t in record.tables
    }
    return names[table.data] if [*names.values()].count(names[table.data]) == 1 else table.data


def _measured(row: RowRecord) -> list[Measured]:
    return [outcome.measured for outcome in row.outcomes if outcome.measured]


def _scale(record: StudyRecord) -> str:
    """What a scale means for a built-in study. A user's own defines its scales itself."""
    return SCALES[record.scale] if record.built_in else ""


def _cells(record: StudyRecord, row: RowRecord) -> Iterator[Cell]:
    found = _measured(row)
    for number in range(len(record.columns)):
        if record.source:
            published = row.published[number] if row.published else None
            yield NOT_AVAILABLE if published is None else f"{100 * published:.2f}"
        yield _column(found, number)


def _closing_columns(
    records: Sequence[StudyRecord], compact: bool, winners: Container[str | None] = ()
) -> dict[str, Callable[[RowRecord], Cell]]:
    """The columns that follow the study's own, each with the way to get a row's cell."""
    found = [o.measured for record in records for o in record.outcomes if o.measured]
    plots = {record.plot for record in records}
    columns: dict[str, Callable[[RowRecord], Cell]] = {
        "Audited": lambda row: accuracy_over_seeds([m.audited for m in _measured(row)], row.name in winners),
        "Certified": lambda row: accuracy_over_seeds([m.certified for m in _measured(row)]),
    }
    for name in dict.fromkeys(name for measured in found for name in measured.clipped):
        columns[f"{name}, clipped"] = partial(_clipped, name)
    if "gtc" in plots or not compact:
        columns["GTC"] = lambda row: _mean([m.gtc[-1] for m in _measured(row) if m.gtc])
    if "spikes" in plots or not compact or any(m.certified and m.certified.accuracy for m in found):
        columns["Spikes per image"] = lambda row: None if (count := _spikes(row)) is None else round(count)
    return {**columns, "Status": partial(_status, max(map(_most_seeds, records)))}


def _column(found: list[Measured], number: int) -> Percent | None:
    return over_seeds([score for measured in found if (score := measured.columns[number]) is not None])


def _clipped(name: str, row: RowRecord) -> Percent | None:
    return over_seeds([measured.clipped[name] for measured in _measured(row) if name in measured.clipped])


def _spikes(row: RowRecord) -> float | None:
    return _mean([measured.spikes for measured in _measured(row) if measured.spikes is not None])


def _mean(values: list[float]) -> float | None:
    return mean(values) if values else None


def _meanings(found: list[Measured]) -> Iterator[str]:
    if any(measured.certified for measured in found):
        yield BRACKET
    if any(measured.clipped for measured in found):
        yield CLIPPED


def _status(most_seeds: int, row: RowRecord) -> str | None:
    found, seeds = _measured(row), len(row.outcomes)
    failed = sum(outcome.error is not None for outcome in row.outcomes)
    counts = {
        "failed": failed,
        "earlier figures, not checked again": sum(bool(o.error and o.measured) for o in row.outcomes),
        "not run": sum(not (outcome.error or outcome.measured) for outcome in row.outcomes),
        "one checkpoint": int(seeds == 1 < most_seeds),
        "uninformative": sum(m.clean.low < 1 / m.classes + NEAR_CHANCE for m in found),
        "not trusted": sum(not measured.trusted for measured in found),
    }
    return (
        "; ".join(w if n == seeds else f"{w} ({n} of {seeds} seeds)" for w, n in counts.items() if n) or None
    )


def _conditions(record: StudyRecord, found: list[Measured]) -> Iterator[str]:
    if record.source:
        yield f"Published: {record.source}."
    if not found:
        return
    seeds = _most_seeds(record)
    spread = f"mean ± deviation over {seeds} seeds" if seeds > 1 else "one seed, with a 95% interval"
    yield f"Audited: the worst case per sample; {spread}."
    if record.by_chance:
        yield f"{'; '.join(record.by_chance)}. {BY_CHANCE}"
    for name, reason in dict.fromkeys(item for measured in found for item in measured.left_out.items()):
        yield f"A row without {name}: {reason}"
    if models := dict.fromkeys(measured.model for measured in found if measured.model):
        yield f"{'Ours' if record.source else 'Models'}: {'; '.join(models)}."


def _most_seeds(record: StudyRecord) -> int:
    return max(len(row.outcomes) for table in record.tables for row in table.rows)


def _audits(found: list[Measured]) -> str:
    levels = (f"level {m.level or 'named attacks only'} on {m.samples:,} samples" for m in found)
    return " and ".join(dict.fromkeys(levels))


def _tests(table: TableRecord) -> Iterator[str]:
    if any(ranking.winner for ranking in table.rankings):
        yield BOLD
    yield from map(finding, table.rankings)
    yield from map(how_tested, table.rankings[:1])


def _failures(table: TableRecord) -> list[str]:
    return [
        f"{row.name}, seed {o.seed}, failed: {o.error}" for row in table.rows for o in row.outcomes if o.error
    ]


def _document(record: StudyRecord) -> Document:
    sections = []
    for table in record.tables:
        blocks: list[Block] = [study_table(record, table), *map(differences_table, table.rankings)]
        if record.plot and (plots := PLOTS[record.plot](record, table)):
            blocks.append(Plots(plots))
        sections.append(Section(table.data, blocks))
    return Document(
        f"Study {record.name}",
        f"{record.title} {summary(record)}".strip(),
        sections,
        _scale(record) or f"Scale: {record.scale}.",
    )


def _lines(
    table: TableRecord, x: Callable[[RowRecord], float | None], y: Callable[[Measured], float | None]
) -> list[Series]:
    points: dict[str, list[tuple[float, float]]] = {}
    for row in table.rows:
        scores = [score for score in map(y, _measured(row)) if score is not None]
        if scores and (place := x(row)) is not None:
            points.setdefault(row.series, []).append((place, 100 * mean(scores)))
    return [
        Series(name, [x for x, _ in sorted(at)], [y for _, y in sorted(at)]) for name, at in points.items()
    ]


def _accuracy_plots(record: StudyRecord, table: TableRecord) -> list[Plot]:
    scores: dict[str, Callable[[Measured], float | None]] = {
        column: lambda measured, number=number: measured.columns[number]  # type: ignore[misc]
        for number, column in enumerate(record.columns)
    }
    scores["Audited"] = lambda measured: measured.audited.accuracy
    lines = {column: _lines(table, lambda row: row.x, score) for column, score in scores.items()}
    return [
        line_plot(
            name,
            [Series(column, s.x, s.y) for column in lines for s in lines[column] if s.label == name],
            record.x_label,
            "Accuracy, %",
            _scale(record),
            y_range=(0, None),
        )
        for name in (series.label for series in lines["Audited"])
    ]


def _gtc_plots(record: StudyRecord, table: TableRecord) -> list[Plot]:
    series = []
    for row in table.rows:
        if curve := [mean(values) for values in zip(*(m.gtc for m in _measured(row)), strict=True)]:
            series.append(Series(row.name, range(1, len(curve) + 1), curve))
    curves = [line_plot("GTC during training", series, "Epoch", "GTC", _scale(record))] if series else []
    return [*curves, *_accuracy_plots(record, table)]


def _spike_plots(record: StudyRecord, table: TableRecord) -> list[Plot]:
    series = _lines(table, _spikes, lambda measured: measured.audited.accuracy)
    axes = ("Spikes per image", "Audited accuracy, %")
    return [line_plot("Robustness against cost", series, *axes, _scale(record))] if series else []


PLOTS = {"accuracy": _accuracy_plots, "gtc": _gtc_plots, "spikes": _spike_plots}
