"""A study's tables and plots: the published figure, ours under the same attack, and ours under the audit."""

from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import mean, stdev

from spikeproof.records.atomic import write_text
from spikeproof.records.study import Measured, RowRecord, StudyRecord, TableRecord
from spikeproof.reporting import spreadsheet
from spikeproof.reporting.blocks import Block, Document, Plot, Plots, Section
from spikeproof.reporting.files import is_report, write_document
from spikeproof.reporting.plots import Series, line_plot
from spikeproof.reporting.tables import Cell, Percent, Table

NOT_AVAILABLE = "not available"
# A model whose clean accuracy may lie within this of chance says nothing about its defense.
NEAR_CHANCE = 0.05
SCALES = {
    "small": "Small scale: a run of this size neither confirms nor refutes a full-size one.",
    "paper": "Paper scale: the study's full recipe.",
}


def study_files(stem: Path) -> list[Path]:
    return [stem.with_name(stem.name + end) for end in (".html", ".md", ".tex", ".csv")]


def is_study_table(path: Path) -> bool:
    return is_report(path, csv_start="Data,Scale,Method,")


def write_study(record: StudyRecord, stem: Path) -> list[Path]:
    """The study as HTML, Markdown, LaTeX and CSV, in files named `stem` plus the suffix.

    The caller has made sure, with `is_study_table`, that no other file has one of these names.
    """
    html, markdown, latex, csv = study_files(stem)
    write_document(_document(record, pictures=True), html)
    for path in (markdown, latex):
        write_document(_document(record, pictures=False), path)
    tables = [study_table(record, table, compact=False) for table in record.tables]
    rows = [
        [_data_name(record, part), record.scale, *row]
        for part, t in zip(record.tables, tables, strict=True)
        for row in t.rows
    ]
    write_text(csv, spreadsheet.table(Table(["Data", "Scale", *tables[0].columns], rows)))
    return [html, markdown, latex, csv]


def study_table(record: StudyRecord, table: TableRecord, compact: bool = True) -> Table:
    """With `compact`, columns that say nothing are left out."""
    sides = ("published", "ours") if record.source else ("ours",)
    names = [f"{column}, {side}" if record.source else column for column in record.columns for side in sides]
    rows = [[row.name, *_cells(record, row), _status(row)] for row in table.rows]
    found = [measured for row in table.rows for measured in _measured(row)]
    caption = f"{record.title} Accuracy in % on {_data_name(record, table)}. {SCALES[record.scale]}".strip()
    columns = ["Method", *names, "Audited", "GTC", "Spikes per image", "Status"]
    whole = Table(columns, rows, caption, [*_conditions(record, found), *record.notes, *_failures(table)])
    return whole.without_empty_columns() if compact else whole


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


def _over_seeds(values: list[float]) -> Percent | None:
    return Percent(mean(values), deviation=stdev(values) if len(values) > 1 else None) if values else None


def _cells(record: StudyRecord, row: RowRecord) -> Iterator[Cell]:
    found = _measured(row)
    for number in range(len(record.columns)):
        if record.source:
            published = row.published[number] if row.published else None
            yield NOT_AVAILABLE if published is None else f"{100 * published:.2f}"
        yield _over_seeds([measured.columns[number] for measured in found])
    if len(found) == 1:
        yield Percent(found[0].audited.accuracy, (found[0].audited.low, found[0].audited.high))
    else:
        yield _over_seeds([measured.audited.accuracy for measured in found])
    collinearities = [measured.gtc[-1] for measured in found if measured.gtc]
    yield mean(collinearities) if collinearities and record.plot == "gtc" else None
    spikes = [measured.spikes for measured in found if measured.spikes is not None]
    yield round(mean(spikes)) if spikes and record.plot == "spikes" else None


def _status(row: RowRecord) -> str | None:
    found, seeds = _measured(row), len(row.outcomes)
    failed = sum(outcome.error is not None for outcome in row.outcomes)
    counts = {
        "failed": failed,
        "earlier figures, not checked again": sum(bool(o.error and o.measured) for o in row.outcomes),
        "not run": sum(not (outcome.error or outcome.measured) for outcome in row.outcomes),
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
    audits = dict.fromkeys(f"{m.level or 'named attacks only'} on {m.samples:,} samples" for m in found)
    seeds = max(len(row.outcomes) for table in record.tables for row in table.rows)
    spread = f"mean ± deviation over {seeds} seeds" if seeds > 1 else "one seed, with a 95% interval"
    yield f"Audited: the worst case per sample; {', '.join(audits)}; {spread}."
    if models := dict.fromkeys(measured.model for measured in found if measured.model):
        yield f"Ours: {'; '.join(models)}."


def _failures(table: TableRecord) -> list[str]:
    return [
        f"{row.name}, seed {o.seed}, failed: {o.error}" for row in table.rows for o in row.outcomes if o.error
    ]


def _document(record: StudyRecord, pictures: bool) -> Document:
    sections = []
    for table in record.tables:
        blocks: list[Block] = [study_table(record, table)]
        if pictures and record.plot and (plots := PLOTS[record.plot](record, table)):
            blocks.append(Plots(plots))
        sections.append(Section(table.data, blocks))
    return Document(
        f"Study {record.name}", f"{record.title} {summary(record)}", sections, SCALES[record.scale]
    )


def _lines(
    table: TableRecord, x: Callable[[RowRecord], float | None], y: Callable[[Measured], float]
) -> list[Series]:
    points: dict[str, list[tuple[float, float]]] = {}
    for row in table.rows:
        if (found := _measured(row)) and (place := x(row)) is not None:
            points.setdefault(row.series, []).append((place, 100 * mean(map(y, found))))
    return [
        Series(name, [x for x, _ in sorted(at)], [y for _, y in sorted(at)]) for name, at in points.items()
    ]


def _accuracy_plots(record: StudyRecord, table: TableRecord) -> list[Plot]:
    scores: dict[str, Callable[[Measured], float]] = {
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
            SCALES[record.scale],
            y_range=(0, None),
        )
        for name in (series.label for series in lines["Audited"])
    ]


def _gtc_plots(record: StudyRecord, table: TableRecord) -> list[Plot]:
    series = []
    for row in table.rows:
        if curve := [mean(values) for values in zip(*(m.gtc for m in _measured(row)), strict=True)]:
            series.append(Series(row.name, range(1, len(curve) + 1), curve))
    curves = (
        [line_plot("GTC during training", series, "Epoch", "GTC", SCALES[record.scale])] if series else []
    )
    return [*curves, *_accuracy_plots(record, table)]


def _spike_plots(record: StudyRecord, table: TableRecord) -> list[Plot]:
    def spikes(row: RowRecord) -> float | None:
        counts = [measured.spikes for measured in _measured(row) if measured.spikes is not None]
        return mean(counts) if counts else None

    series = _lines(table, spikes, lambda measured: measured.audited.accuracy)
    axes = ("Spikes per image", "Audited accuracy, %")
    return [line_plot("Robustness against cost", series, *axes, SCALES[record.scale])] if series else []


PLOTS = {"accuracy": _accuracy_plots, "gtc": _gtc_plots, "spikes": _spike_plots}
