"""Tables as LaTeX floats that need only booktabs, and that pdfLaTeX compiles whatever their text."""

import re
import unicodedata
from collections.abc import Iterable, Sequence

from spikeproof.reporting.document.tables import Cell, Table, cell_text, is_strong, uncertainty_text
from spikeproof.reporting.formats.markdown import one_line

SIGNATURE = r"% Written by spikeproof. Needs \usepackage{booktabs}."
ROOMY_COLUMNS, TIGHT = 5, r"\footnotesize\setlength{\tabcolsep}{3pt}"
# Shrinks a table that is too wide for its column, if the paper has graphicx. The tabular is in box 0.
FIT = r"\ifdim\wd0>\linewidth\ifdefined\resizebox\sbox0{\resizebox{\linewidth}{!}{\usebox0}}\fi\fi\usebox0"
ROOMIER = "On a page of two columns, table* gives this table more room."

_MATH = {
    "ε": "varepsilon", "α": "alpha", "β": "beta", "γ": "gamma", "δ": "delta", "θ": "theta", "λ": "lambda",
    "μ": "mu", "σ": "sigma", "τ": "tau", "Σ": "Sigma", "Δ": "Delta", "∞": "infty", "±": "pm", "×": "times",
    "≤": "le", "≥": "ge", "→": "to", "·": "cdot", "†": "dagger", "‡": "ddagger",
}  # fmt: skip
_REPLACEMENTS = {
    **{symbol: rf"$\{name}$" for symbol, name in _MATH.items()},
    **{special: "\\" + special for special in "&%$#_{}"},
    # After `\\` or a rule, LaTeX would take these for the start of an argument.
    **{opener: f"{{{opener}}}" for opener in "[]*"},
    # The default text font has other glyphs, or ligatures, in these places.
    **{glyph: rf"\texttt{{\char{ord(glyph)}}}" for glyph in '\\~^|"`'},
    **{sign: f"${sign}$" for sign in "<>"},
    "§": r"$\mathsection$",
    "¶": r"$\mathparagraph$",
    "–": "--",
    "—": "---",
    "−": "$-$",
    "²": "$^2$",
}
_LETTERS = set("ßæÆøØłŁœŒ’‘“”äöüÄÖÜáéíóúýÁÉÍÓÚàèìòùÀÈâêîôûãñõÑåÅçÇëïčČšŠžŽřěőűćńśźżğşİı")


def escape(text: str) -> str:
    """A character that pdfLaTeX cannot set is spelled as its code point."""
    text = unicodedata.normalize("NFC", one_line(text))
    return "{}".join("".join(map(_character, part)) for part in re.split(r"(?<=-)(?=-)", text))


def table(content: Table, label: str = "") -> str:
    alignment = "".join("r" if numeric else "l" for numeric in content.numeric)
    notes = escape(" ".join(content.notes))
    wide = len(content.columns) > ROOMY_COLUMNS
    lines = [
        *(f"% {one_line(aside)}" for aside in [*content.asides, *[ROOMIER] * wide]),
        r"\begin{table}[htbp]",
        r"\centering" + (TIGHT if wide else r"\small"),
        *([rf"\caption{{{escape(content.caption)}}}"] if content.caption else []),
        *([rf"\label{{tab:{label}}}"] if content.caption and label else []),
        r"\smallskip\sbox0{%",
        rf"\begin{{tabular}}{{{alignment}}}",
        r"\toprule",
        _row(map(escape, content.columns)),
        r"\midrule",
        *(_row(map(_cell, row)) for row in content.rows),
        r"\bottomrule",
        r"\end{tabular}}",
        FIT,
        *([rf"\par\smallskip{{\footnotesize\raggedright {notes}\par}}"] if notes else []),
        r"\end{table}",
    ]
    return "\n".join(lines)


def tables(contents: Sequence[Table], name: str) -> str:
    """The label of the first is `tab:NAME`, and that of the second `tab:NAME-2`."""
    name = "-".join(re.findall("[A-Za-z0-9_]+", name)) or "results"
    floats = (table(each, f"{name}-{n}" if n > 1 else name) for n, each in enumerate(contents, 1))
    return "\n\n".join([SIGNATURE, *floats]) + "\n"


def _character(character: str) -> str:
    if character in _REPLACEMENTS:
        return _REPLACEMENTS[character]
    return character if character.isascii() or character in _LETTERS else f"{{[U+{ord(character):04X}]}}"


def _cell(cell: Cell) -> str:
    text, uncertainty = escape(cell_text(cell)), uncertainty_text(cell)
    if is_strong(cell):
        text = rf"\textbf{{{text}}}"
    return rf"{text}\,{{\scriptsize {escape(uncertainty.replace('± ', '±'))}}}" if uncertainty else text


def _row(cells: Iterable[str]) -> str:
    return " & ".join(cells) + r" \\"
