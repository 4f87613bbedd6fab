"""The names that a report may have, and writing one over nothing but an earlier report."""

from pathlib import Path

from spikeproof.errors import InputError
from spikeproof.records.outputs import write_output
from spikeproof.reporting.document.figures import CREATOR
from spikeproof.reporting.formats import html, latex, markdown

PAGES, TABLES, FIGURES = (".html", ".md"), (".tex", ".csv"), (".pdf", ".svg")
SUFFIXES = (*PAGES, *TABLES, *FIGURES)
SIGNATURE_COLUMNS = 10


def output_suffix(out: Path) -> str:
    if out.is_dir() or out.suffix.lower() not in SUFFIXES:
        found = "a folder" if out.is_dir() else "not named as a report"
        raise InputError(
            f"{out} is {found}. Give a file that ends in {', '.join(SUFFIXES)}, such as report.html."
        )
    return out.suffix.lower()


def write(out: Path, content: str | bytes, overwrite: bool) -> None:
    """Only an earlier report gives up its name unasked. Whatever was edited, or is no report, is kept."""
    header = content.partition("\n")[0].split(",") if isinstance(content, str) else []
    if out.exists() and not (overwrite or is_report(out, ",".join(header[:SIGNATURE_COLUMNS]))):
        raise InputError(
            f"{out} exists and is not a report of this kind that spikeproof wrote. "
            "Choose another name, or pass --overwrite to set it aside."
        )
    write_output(out, content.encode() if isinstance(content, str) else content)


def is_report(path: Path, csv_start: str = "") -> bool:
    """Whether the file is empty or bears spikeproof's mark. CSV has none, and is known by its header."""
    if path.suffix.lower() in FIGURES:
        return not path.stat().st_size or CREATOR.encode() in path.read_bytes()
    marks = {".html": html.SIGNATURE, ".md": markdown.SIGNATURE, ".tex": latex.SIGNATURE, ".csv": csv_start}
    mark = marks[path.suffix.lower()]
    with path.open(encoding="utf-8-sig", errors="replace") as existing:
        return existing.read(len(mark) or 1) in ("", mark)
