from pathlib import Path
from typing import Annotated

import typer

from spikeproof.cli.options import Json
from spikeproof.cli.output import emit


def command(
    folders: Annotated[list[Path], typer.Argument(help="Audit folders, or run folders.")],
    out: Annotated[Path, typer.Option(help="The file to write: .html, .md, .tex or .csv.")],
    label: Annotated[
        list[str] | None, typer.Option(help="A row's name. Repeat for each audit, in order.")
    ] = None,
    overwrite: Annotated[
        bool,
        typer.Option(
            "--overwrite",
            help="If the file is not an earlier report, keep it as FILE.1.bak and take its name.",
        ),
    ] = False,
    as_json: Json = False,
) -> None:
    """Write a page, or tables for a paper, from one or several audits."""
    from spikeproof.reporting.audits.page import write_report
    from spikeproof.reporting.audits.verdicts import mismatches, verdict

    entries = write_report(folders, out, labels=label, overwrite=overwrite)
    audits = [{"label": entry.label, "folder": str(entry.folder)} for entry in entries]
    record = {"report": str(out), "audits": audits, "warnings": mismatches(entries)}
    emit(record, "\n".join([verdict(entries), *mismatches(entries), f"Wrote {out}"]), as_json)
