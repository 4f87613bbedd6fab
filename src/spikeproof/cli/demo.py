from pathlib import Path

from spikeproof.cli.options import (
    DEVICE,
    OVERWRITE,
    flag,
    with_flags,
)
from spikeproof.cli.output import columns, emit


@with_flags(
    flag("out", Path, "Folder for the runs, the audits and the report.", default=Path("demo")),
    DEVICE,
    OVERWRITE,
)
def command(out: Path, device: str | None, overwrite: bool, as_json: bool) -> None:
    """Train small spiking networks, audit them, harden one and write a report. Needs no network."""
    from spikeproof.records.audit import REPORT
    from spikeproof.reporting.audits.comparison import comparison_table, shared_conditions
    from spikeproof.reporting.document.tables import plain_rows
    from spikeproof.studies.demo import run_demo

    entries = run_demo(out, device, overwrite)
    summary = {"clean", "robust", "certified", "literature", "trusted"}
    audits = [
        {"label": e.label, "folder": str(e.folder), **e.audit.model_dump(include=summary)} for e in entries
    ]
    compared = comparison_table(entries)
    table = "\n".join([columns(plain_rows(compared)), *compared.notes])
    text = f"\n{shared_conditions(entries)}\n\n{table}\n\nThe report: {out / REPORT}"
    emit({"report": str(out / REPORT), "audits": audits}, text, as_json)
