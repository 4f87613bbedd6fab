"""The report on one or several audits."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from spikeproof.errors import InputError
from spikeproof.records.ranking import Ranking
from spikeproof.reporting.audits import comparison, verdicts
from spikeproof.reporting.audits.curves import training_plots
from spikeproof.reporting.audits.details import audit_parts, curve_table
from spikeproof.reporting.audits.entries import Entry, History, StressEntry
from spikeproof.reporting.audits.figure import eps_panel, methods_plot
from spikeproof.reporting.audits.finding import Source, gather
from spikeproof.reporting.audits.integers import integer_table
from spikeproof.reporting.audits.methods import methods_of, mismatches, ranking_of
from spikeproof.reporting.document.blocks import Block, Document, Heading, Notice, Plots, Section
from spikeproof.reporting.document.figures import figure_bytes
from spikeproof.reporting.document.tables import Percent, Table
from spikeproof.reporting.formats import files, html, latex, markdown, spreadsheet
from spikeproof.reporting.ranking import differences_table
from spikeproof.reporting.stress import page as stress_page
from spikeproof.reporting.stress import tables as stress_tables

CLAIMED = "“Claimed” is the accuracy under the short attack that papers usually report."
AUDITED = (
    "“Audited” scores each sample on the worst input that any attack found. "
    "It is an upper bound, not a proof: a better attack may lower it."
)
CERTIFIED = "“Certified” counts the samples that are proved to withstand every attack. It is a lower bound."


@dataclass(frozen=True, repr=False)
class Report:
    entries: list[Entry]
    histories: list[History]
    tests: list[StressEntry]
    columns: list[stress_tables.Column]

    @classmethod
    def of(
        cls, sources: Sequence[Source], labels: Sequence[str] | None = None, conditions: Sequence[str] = ()
    ) -> "Report":
        """`conditions` choose the columns of stress tests."""
        entries, histories, tests = gather(sources, labels)
        return cls(entries, histories, tests, stress_tables.chosen_columns(tests, conditions))

    @property
    def verdict(self) -> str:
        return (
            stress_page.verdict(self.tests)
            if self.tests and not self.entries
            else verdicts.verdict(self.entries)
        )

    @property
    def table(self) -> Table:
        """The one table that a paper would print."""
        if not self.entries:
            return stress_tables.methods_table(self.tests, self.columns)
        table = comparison.comparison_table(self.entries)
        methods = [method.seeds[0].method for method in methods_of(self.entries)]
        return stress_tables.with_columns(table, methods, self.tests, self.columns) if self.tests else table

    @property
    def notices(self) -> list[Notice]:
        return [*verdicts.notices(self.entries), *stress_page.notices(self.tests)]

    @property
    def ranking(self) -> Ranking | None:
        return ranking_of(methods_of(self.entries))

    @property
    def warnings(self) -> list[str]:
        return [
            *mismatches(self.entries),
            *verdicts.repeats(self.entries),
            *stress_tables.differences(self.tests),
        ]

    def __repr__(self) -> str:
        return "\n".join([self.verdict, *self.warnings])

    def _repr_html_(self) -> str:
        entries, tests = self.entries, self.tests
        tables = _overview_tables(self) if entries or len(tests) > 1 else []
        if len(entries) + len(tests) == 1:
            tables += [curve_table(entry) for entry in entries if len(entry.points) > 1]
            tables += [stress_tables.points_table(test.label, test.record) for test in tests]
        return html.fragment([self.verdict, *tables, *self.notices])


def write_report(
    sources: Sequence[Source],
    out: Path,
    *,
    labels: Sequence[str] | None = None,
    conditions: Sequence[str] = (),
    overwrite: bool = False,
    preface: Sequence[Section] = (),
) -> Report:
    """The suffix of `out` picks the format. Without `overwrite`, it must not name another file than a report."""
    suffix, found = files.output_suffix(out), Report.of(sources, labels, conditions)
    entries, tests = found.entries, found.tests
    if suffix in files.PAGES:
        writer = html if suffix == ".html" else markdown
        content: str | bytes = writer.document(_document(found, preface, pictures=writer is html))
    elif not (entries or found.columns):
        raise InputError(
            f"A {suffix} report holds audit results, and {sources[0]} has none. "
            f"Run `spikeproof audit {sources[0]}` first, or name the audit's own folder."
        )
    elif suffix in files.FIGURES:
        names = [name for name, _ in found.columns]
        panels = [eps_panel(entries)] if entries and not conditions else stress_page.panels(tests, names)
        content = figure_bytes(panels, suffix[1:])
    elif suffix == ".csv":
        flat = comparison.flat_table(entries, tests) if entries else stress_tables.flat_table(tests)
        content = spreadsheet.table(flat)
    else:
        asides = [found.verdict, *(line for notice in found.notices for line in notice.lines)]
        content = latex.tables([replace(found.table, asides=asides)], out.stem)
    files.write(out, content, overwrite)
    return found


def _document(found: Report, preface: Sequence[Section], pictures: bool) -> Document:
    entries, tests = found.entries, found.tests
    sections = [_summary(found, pictures)] if entries else []
    shared = stress_page.sections(tests, found.columns, pictures) if tests else []
    shared += [_training(found.histories, pictures)] if found.histories else []
    if len(entries) == 1:
        *findings, setup = (Section(*part) for part in audit_parts(entries[0], pictures).items())
        sections += [*findings, *shared, setup]
    else:
        sections += [*shared, *(_audit_section(entry, pictures, len(entries) > 4) for entry in entries)]
    if entries:
        title, subtitle = "Robustness audit", comparison.shared_conditions(entries)
    else:
        title, subtitle = (
            ("Stress test", f"{stress_tables.setting(tests)}.") if tests else ("Training report", "")
        )
    return Document(title, found.verdict, [*preface, *sections], subtitle, found.notices)


def _summary(found: Report, pictures: bool) -> Section:
    entries = found.entries
    audits = [entry.audit for entry in entries]
    sentences = [
        *dict.fromkeys(verdicts.ATTACKERS[audit.threat.norm] for audit in audits),
        *([verdicts.ANY_ORDER] if any(audit.threat.asynchronous for audit in audits) else []),
        *([CLAIMED] if any(audit.literature for audit in audits) else []),
        AUDITED,
        *([CERTIFIED] if any(audit.certified for audit in audits) else []),
    ]
    blocks: list[Block] = [comparison.accuracy_bars(entries), " ".join(sentences), *_overview_tables(found)]
    if pictures and len(entries) > 1 and any(len(entry.points) > 1 for entry in entries):
        # Audits that make no common figure still have their own curves further down.
        with suppress(InputError):
            blocks.append(Plots([methods_plot(entries)]))
    return Section("Claimed against audited", blocks)


def _overview_tables(found: Report) -> list[Table]:
    differences = differences_table(ranking) if (ranking := found.ranking) else None
    return [table for table in (found.table, differences, integer_table(found.entries)) if table]


def _audit_section(entry: Entry, pictures: bool, folded: bool) -> Section:
    blocks: list[Block] = [verdicts.verdict([entry])]
    for title, part in audit_parts(entry, pictures).items():
        blocks += [Heading(title), *part]
    return Section(entry.label, blocks, folded)


def _training(histories: Sequence[History], pictures: bool) -> Section:
    known = [history for history in histories if history.epochs]
    blocks: list[Block] = []
    if known:
        blocks = [Plots(training_plots(known) if pictures else []), _last_epochs(known)]
    blocks += [
        f"No training history of “{history.label}” was found: its run folder has moved, or holds no epoch."
        for history in histories
        if not history.epochs
    ]
    return Section("Training", blocks)


def _last_epochs(histories: Sequence[History]) -> Table:
    rows = [
        (h.label, last.epoch, last.loss, Percent(last.accuracy), last.gtc, sum(e.seconds for e in h.epochs))
        for h in histories
        for last in h.epochs[-1:]
    ]
    columns = ["Run", "Epochs", "Loss", "Validation accuracy, %", "GTC", "Seconds"]
    return Table(columns, rows, "After the last epoch, as the run folder now stands.").without_empty_columns()
