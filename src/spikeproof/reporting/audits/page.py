"""The report on one or several audits."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from spikeproof.errors import InputError
from spikeproof.reporting.audits import comparison, verdicts
from spikeproof.reporting.audits.classes import class_table
from spikeproof.reporting.audits.curves import training_plots
from spikeproof.reporting.audits.details import audit_parts, curve_table, protocol_table
from spikeproof.reporting.audits.entries import Entry, History, gather
from spikeproof.reporting.audits.integers import integer_table
from spikeproof.reporting.document.blocks import Block, Document, Heading, Plots, Section
from spikeproof.reporting.document.tables import Percent, Table
from spikeproof.reporting.formats.files import output_suffix, write_document, write_tables

CLAIMED = "“Claimed” is the accuracy under the short attack that papers usually report."
AUDITED = (
    "“Audited” scores each sample on the worst input that any attack found. "
    "It is an upper bound, not a proof: a better attack may lower it."
)
CERTIFIED = "“Certified” counts the samples that are proved to withstand every attack. It is a lower bound."


def write_report(
    folders: Sequence[Path], out: Path, *, labels: Sequence[str] | None = None, overwrite: bool = False
) -> list[Entry]:
    """Report on audit folders and run folders, and return the audits found.

    The suffix of `out` picks the format. `labels` name the audits, in order. Without `overwrite`, the only
    file that is replaced is an earlier report.
    """
    suffix = output_suffix(out)
    entries, histories = gather(folders, labels)
    if suffix in (".html", ".md"):
        write_document(_document(entries, histories, pictures=suffix == ".html"), out, overwrite=overwrite)
    elif entries:
        tables = [comparison.flat_table(entries)] if suffix == ".csv" else _result_tables(entries)
        write_tables(tables, out, overwrite=overwrite)
    else:
        raise InputError(
            f"A {suffix} report holds audit results, and {folders[0]} has none. "
            f"Run `spikeproof audit {folders[0]}` first, or name the audit's own folder."
        )
    return entries


def _document(entries: Sequence[Entry], histories: Sequence[History], pictures: bool) -> Document:
    sections = [_summary(entries)] if entries else []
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


def _summary(entries: Sequence[Entry]) -> Section:
    audits = [entry.audit for entry in entries]
    sentences = [
        *dict.fromkeys(verdicts.ATTACKERS[audit.threat.norm] for audit in audits),
        *([CLAIMED] if any(audit.literature for audit in audits) else []),
        AUDITED,
        *([CERTIFIED] if any(audit.certified for audit in audits) else []),
    ]
    blocks: list[Block] = [comparison.accuracy_bars(entries), " ".join(sentences), *_overview_tables(entries)]
    return Section("Claimed against audited", blocks)


def _overview_tables(entries: Sequence[Entry]) -> list[Table]:
    tables = (
        comparison.comparison_table(entries),
        comparison.named_attacks_table(entries),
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


def _result_tables(entries: Sequence[Entry]) -> list[Table]:
    """The tables that a paper would print."""
    first, *others = _overview_tables(entries)
    tables = [replace(first, notes=[*first.notes, *verdicts.remarks(entries)]), *others]
    for entry in entries:
        if classes := class_table(entry):
            tables.append(classes)
        if len(entry.points) > 1:
            tables.append(curve_table(entry))
        if entry.audit.protocols:
            tables.append(protocol_table(entry.label, entry.audit.protocols))
    return tables
