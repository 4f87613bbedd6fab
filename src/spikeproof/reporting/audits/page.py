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
from spikeproof.reporting.audits.entries import Entry, History, Source, gather
from spikeproof.reporting.audits.figure import eps_panel, methods_plot
from spikeproof.reporting.audits.integers import integer_table
from spikeproof.reporting.audits.methods import methods_of, mismatches, ranking_of
from spikeproof.reporting.document.blocks import Block, Document, Heading, Plots, Section
from spikeproof.reporting.document.tables import Percent, Table
from spikeproof.reporting.formats import files, html
from spikeproof.reporting.ranking import differences_table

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

    @classmethod
    def of(cls, sources: Sequence[Source], labels: Sequence[str] | None = None) -> "Report":
        return cls(*gather(sources, labels))

    @property
    def verdict(self) -> str:
        return verdicts.verdict(self.entries)

    @property
    def ranking(self) -> Ranking | None:
        return ranking_of(methods_of(self.entries))

    @property
    def warnings(self) -> list[str]:
        return [*mismatches(self.entries), *verdicts.repeats(self.entries)]

    def __repr__(self) -> str:
        return "\n".join([self.verdict, *self.warnings])

    def _repr_html_(self) -> str:
        entries = self.entries
        tables = _overview_tables(entries) if entries else []
        curves = [curve_table(entry) for entry in entries if len(entries) == 1 and len(entry.points) > 1]
        return html.fragment([self.verdict, *tables, *curves, *verdicts.notices(entries)])


def write_report(
    sources: Sequence[Source],
    out: Path,
    *,
    labels: Sequence[str] | None = None,
    overwrite: bool = False,
    preface: Sequence[Section] = (),
) -> Report:
    """The suffix of `out` picks the format. Without `overwrite`, it must not name another file than a report."""
    suffix, found = files.output_suffix(out), Report.of(sources, labels)
    entries = found.entries
    if suffix in files.PAGES:
        document = _document(entries, found.histories, pictures=suffix == ".html")
        files.write_document(
            replace(document, sections=[*preface, *document.sections]), out, overwrite=overwrite
        )
    elif not entries:
        raise InputError(
            f"A {suffix} report holds audit results, and {sources[0]} has none. "
            f"Run `spikeproof audit {sources[0]}` first, or name the audit's own folder."
        )
    elif suffix in files.FIGURES:
        files.write_figure([eps_panel(entries)], out, overwrite=overwrite)
    elif suffix == ".csv":
        files.write_tables([comparison.flat_table(entries)], out, overwrite=overwrite)
    else:
        asides = [found.verdict, *verdicts.repeats(entries), *verdicts.remarks(entries)]
        files.write_tables(
            [replace(comparison.comparison_table(entries), asides=asides)], out, overwrite=overwrite
        )
    return found


def _document(entries: Sequence[Entry], histories: Sequence[History], pictures: bool) -> Document:
    sections = [_summary(entries, pictures)] if entries else []
    training = [_training(histories, pictures)] if histories else []
    if len(entries) == 1:
        *findings, setup = (Section(*part) for part in audit_parts(entries[0], pictures).items())
        sections += [*findings, *training, setup]
    else:
        sections += [*training, *(_audit_section(entry, pictures, len(entries) > 4) for entry in entries)]
    return Document(
        "Robustness audit" if entries else "Training report",
        verdicts.verdict(entries),
        sections,
        comparison.shared_conditions(entries) if entries else "",
        verdicts.notices(entries),
    )


def _summary(entries: Sequence[Entry], pictures: bool) -> Section:
    audits = [entry.audit for entry in entries]
    sentences = [
        *dict.fromkeys(verdicts.ATTACKERS[audit.threat.norm] for audit in audits),
        *([CLAIMED] if any(audit.literature for audit in audits) else []),
        AUDITED,
        *([CERTIFIED] if any(audit.certified for audit in audits) else []),
    ]
    blocks: list[Block] = [comparison.accuracy_bars(entries), " ".join(sentences), *_overview_tables(entries)]
    if pictures and len(entries) > 1 and any(len(entry.points) > 1 for entry in entries):
        # Audits that make no common figure still have their own curves further down.
        with suppress(InputError):
            blocks.append(Plots([methods_plot(entries)]))
    return Section("Claimed against audited", blocks)


def _overview_tables(entries: Sequence[Entry]) -> list[Table]:
    ranking = ranking_of(methods_of(entries))
    tables = (
        comparison.comparison_table(entries),
        differences_table(ranking) if ranking else None,
        integer_table(entries),
    )
    return [table for table in tables if table]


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
