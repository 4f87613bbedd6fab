from pathlib import Path
from typing import Annotated, Any

import typer

from spikeproof.cli.options import (
    flag,
    with_flags,
)
from spikeproof.cli.output import emit


@with_flags(
    flag("out", Path, "The file to write: .html, .md, .tex, .csv, .pdf or .svg.", default=...),
    flag(
        "labels", list[str], "A row's name, once for each folder. Audits with one label are seeds.", "--label"
    ),
    flag(
        "conditions",
        list[str],
        "A stress test's column or curve, as NAME or NAME=1. Default: all.",
        "--condition",
    ),
    flag("overwrite", bool, "If the file is not an earlier report, keep it as FILE.1.bak and take its name."),
)
def command(
    folders: Annotated[
        list[Path], typer.Argument(help="Folders of audits, stress tests or runs, or a study's .json file.")
    ],
    out: Path,
    as_json: bool,
    **flags: Any,
) -> None:
    """Compare audits, and write a page, or a table or a figure for a paper."""
    from spikeproof.reporting.audits.page import write_report

    found = write_report(folders, out, **flags)
    record = {
        "report": str(out),
        "audits": [{"label": entry.method, "folder": str(entry.folder)} for entry in found.entries],
        "verdict": found.verdict,
        "ranking": ranking.model_dump() if (ranking := found.ranking) else None,
        "warnings": found.warnings,
    }
    emit(record, f"{found}\nWrote {out}", as_json)
