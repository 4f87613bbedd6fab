"""Documents as GitHub-flavored Markdown. Plots and pictures are left to the HTML page."""

import re
from collections.abc import Iterable

from spikeproof.progress import printable
from spikeproof.reporting.document.blocks import Block, CheckCard, Document, Facts, Heading, Notice
from spikeproof.reporting.document.tables import Cell, Table, cell_text, is_strong, uncertainty_text

SIGNATURE = "<!-- Written by spikeproof. -->"
# Inline markup anywhere, and what would open a list or a rule at the start of a line.
MARKUP = re.compile(r"[\\`*_\[\]<>|&~$#]|^[-+=]|(?<=\d)[.)](?= )")


def one_line(text: str) -> str:
    return printable(" ".join(text.split()))


def escape(text: str) -> str:
    return MARKUP.sub(r"\\\g<0>", one_line(text))


def table(content: Table) -> str:
    lines = [
        _row(map(escape, content.columns)),
        _row("---:" if numeric else ":---" for numeric in content.numeric),
        *(_row(map(_cell, row)) for row in content.rows),
    ]
    return _paragraphs([escape(content.caption), "\n".join(lines), *map(escape, content.notes)])


def document(content: Document) -> str:
    parts = [SIGNATURE, f"# {escape(content.title)}", escape(content.subtitle), escape(content.verdict)]
    parts += map(_block, content.notices)
    for section in content.sections:
        if body := _paragraphs(map(_block, section.blocks)):
            parts += [f"## {escape(section.title)}", body]
    return _paragraphs(parts) + "\n"


def _block(block: Block) -> str:
    match block:
        case str():
            return escape(block)
        case Heading():
            return f"### {escape(block.text)}"
        case Table():
            return table(block)
        case Notice():
            return "\n".join([f"> **{escape(block.title)}**", *(f"> - {escape(s)}" for s in block.lines)])
        case CheckCard():
            sentences = (f"{label}: {text}" if label else text for label, text in block.lines)
            return f"- **{escape(block.name)}** ({block.status}). {escape(' '.join(sentences))}"
        case Facts():
            return "\n".join(f"- {escape(name)}: {escape(value)}" for name, value in block.pairs)
    return ""


def _cell(cell: Cell) -> str:
    text = escape(cell) if isinstance(cell, str) else cell_text(cell)
    return f"{f'**{text}**' if is_strong(cell) else text} {uncertainty_text(cell)}".strip()


def _row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _paragraphs(parts: Iterable[str]) -> str:
    return "\n\n".join(part for part in parts if part)
