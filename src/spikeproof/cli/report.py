from pathlib import Path
from typing import Annotated

import typer

from spikeproof.cli.options import Json
from spikeproof.cli.output import emit


def command(
    folders: Annotated[
        list[Path], typer.Argument(help="Folders of audits, stress tests or runs, or a study's .json file.")
    ],
    out: Annotated[Path, typer.Option(help="The file to write: .html, .md, .tex, .csv, .pdf or .svg.")],
    label: Annotated[
        list[str] | None,
        typer.Option(help="A row's name, once for each folder. Audits with one label are seeds."),
    ] = None,
    condition: Annotated[
        list[str] | None,
        typer.Option(help="A stress test's column or curve, as NAME or NAME=1. Default: all."),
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
    """Compare audits, and write a page, or a table or a figure for a paper."""
    from spikeproof.reporting.audits.page import write_report

    found = write_report(folders, out, labels=label, conditions=condition or (), overwrite=overwrite)
    record = {
        "report": str(out),
        "audits": [{"label": entry.method, "folder": str(entry.folder)} for entry in found.entries],
        "verdict": found.verdict,
        "ranking": ranking.model_dump() if (ranking := found.ranking) else None,
        "warnings": found.warnings,
    }
    emit(record, f"{found}\nWrote {out}", as_json)
