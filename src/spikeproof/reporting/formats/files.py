"""Writing a report in the format that its file name asks for, over nothing but an earlier report."""

from collections.abc import Sequence
from pathlib import Path

from spikeproof.errors import InputError
from spikeproof.records.outputs import write_output
from spikeproof.reporting.document.blocks import Document
from spikeproof.reporting.document.figures import CREATOR, Panel, figure_bytes
from spikeproof.reporting.document.tables import Table
from spikeproof.reporting.formats import html, latex, markdown, spreadsheet

PAGES, TABLES, FIGURES = (".html", ".md"), (".tex", ".csv"), (".pdf", ".svg")
SUFFIXES = (*PAGES, *TABLES, *FIGURES)


def output_suffix(out: Path) -> str:
    if out.is_dir() or out.suffix.lower() not in SUFFIXES:
        found = "a folder" if out.is_dir() else "not named as a report"
        raise InputError(
            f"{out} is {found}. Give a file that ends in {', '.join(SUFFIXES)}, such as report.html."
        )
    return out.suffix.lower()


def write_document(document: Document, out: Path, *, overwrite: bool = False) -> None:
    """Write an .html or .md file."""
    _write(out, (html if output_suffix(out) == ".html" else markdown).document(document).encode(), overwrite)


def write_tables(tables: Sequence[Table], out: Path, *, overwrite: bool = False) -> None:
    """Write all the tables to a .tex file, or the first one to a .csv file."""
    if output_suffix(out) == ".tex":
        _write(out, latex.tables(tables, out.stem).encode(), overwrite)
    else:
        text = spreadsheet.table(tables[0])
        _write(out, text.encode(), overwrite, spreadsheet.signature(text))


def write_figure(panels: Sequence[Panel], out: Path, *, overwrite: bool = False) -> None:
    """Write a .pdf or .svg file."""
    _write(out, figure_bytes(panels, output_suffix(out)[1:]), overwrite)


def is_report(path: Path, csv_start: str = "") -> bool:
    """Whether the file is empty or bears spikeproof's mark. CSV has none, and is known by its header."""
    if path.suffix.lower() in FIGURES:
        return not path.stat().st_size or CREATOR.encode() in path.read_bytes()
    marks = {".html": html.SIGNATURE, ".md": markdown.SIGNATURE, ".tex": latex.SIGNATURE, ".csv": csv_start}
    mark = marks[path.suffix.lower()]
    with path.open(encoding="utf-8-sig", errors="replace") as existing:
        return existing.read(len(mark) or 1) in ("", mark)


def _write(out: Path, content: bytes, overwrite: bool, csv_start: str = "") -> None:
    """Only an earlier report gives up its name unasked. Whatever was edited, or is no report, is kept."""
    if out.exists() and not (overwrite or is_report(out, csv_start)):
        raise InputError(
            f"{out} exists and is not a report of this kind that spikeproof wrote. "
            "Choose another name, or pass --overwrite to set it aside."
        )
    write_output(out, content)
