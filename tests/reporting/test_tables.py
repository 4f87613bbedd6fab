import csv
import io
import shutil
import subprocess
from dataclasses import replace
from html.parser import HTMLParser

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from spikeproof.reporting.document.blocks import Document, Section
from spikeproof.reporting.document.tables import Percent, Table, cell_text
from spikeproof.reporting.formats import html, latex, markdown, spreadsheet

AWKWARD = [
    r"<script>alert(1)</script> &amp; $x^2$ \input{secret} 50% #1 a_b ~",
    "[1em] a | b **c** `d` ![e](f) --g",
    '* "naïve" 模型 ε ≤ 8/255 § 🙂',
    "1. two\nlines",
]
SCORES = Table(
    ["Model", "Robust", "Mean", "Seeds"],
    [
        ["a", Percent(0.25, (0.2, 0.314), strong=True), Percent(0.5, deviation=0.012), 1200],
        ["b", Percent(0.0), None, 3],
    ],
)


class Cells(HTMLParser):
    """The text of each body cell, and every tag, as a browser would see them."""

    def __init__(self, page):
        super().__init__()
        self.texts, self.tags, self._inside = [], set(), False
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag == "td":
            self.texts.append("")
            self._inside = True

    def handle_endtag(self, tag):
        self._inside &= tag != "td"

    def handle_data(self, data):
        if self._inside:
            self.texts[-1] += data


def rendered(text):
    return MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(text)


@pytest.mark.parametrize(
    ("cell", "text"),
    [
        (1234567, "1,234,567"),
        (0.5, "0.500"),
        (132.4, "132"),
        (4270.3, "4,270"),
        (2.5e-5, "2.50e-05"),
        (None, "–"),
    ],
)
def test_numbers_are_written_with_three_digits_or_in_full(cell, text):
    assert cell_text(cell) == text


def test_markdown_table():
    assert markdown.table(SCORES).splitlines()[1:] == [
        "| :--- | ---: | ---: | ---: |",
        "| a | **25.0** (20.0–31.4) | 50.0 ± 1.2 | 1,200 |",
        "| b | 0.0 | – | 3 |",
    ]


def test_latex_table():
    row = r"a & \textbf{25.0}\,{\scriptsize (20.0--31.4)} & 50.0\,{\scriptsize $\pm$1.2} & 1,200 \\"
    assert {row, r"\begin{tabular}{lrrr}", r"\toprule"} <= set(latex.table(SCORES).splitlines())


def test_csv_has_bare_fractions_and_a_column_for_each_uncertainty():
    assert spreadsheet.table(SCORES).splitlines() == [
        "Model,Robust,Robust_low,Robust_high,Mean,Mean_deviation,Seeds",
        "a,0.25,0.2,0.314,0.5,0.012,1200",
        "b,0.0,,,,,3",
    ]


@pytest.mark.parametrize("text", ["=1+1", "+1", "-cmd", "@SUM(A1)", "\t=1", " \r=1"])
def test_csv_text_is_never_a_formula_and_a_negative_number_stays_a_number(text):
    (_, row) = csv.reader(io.StringIO(spreadsheet.table(Table(["a", "b"], [[text, -0.5]]))))
    assert row == [f"'{text.strip()}", "-0.5"]


@settings(max_examples=100, derandomize=True, database=None, deadline=None)
@given(st.sampled_from(AWKWARD) | st.text("ab1 \\`*_[]()<>|&~$#!-+=.:;\"'", min_size=1, max_size=12))
def test_text_stays_text_in_markdown(text):
    plain = " ".join(text.split())
    assert Cells(rendered(markdown.table(Table(["a", "b"], [[text, "end"]])))).texts == [plain, "end"]
    assert Cells(rendered(markdown.escape(text))).tags <= {"p"}


def test_text_stays_text_in_html():
    table = Table([AWKWARD[0]], [[text] for text in AWKWARD], AWKWARD[0], AWKWARD)
    page = Cells(html.document(Document(AWKWARD[0], AWKWARD[0], [Section(AWKWARD[0], [table, AWKWARD[0]])])))
    assert [text.strip() for text in page.texts] == AWKWARD
    assert "script" not in page.tags


def test_latex_spells_out_commands_and_what_pdflatex_cannot_set():
    assert latex.escape("\\x_1 [模] --é") == r"\texttt{\char92}x\_1 {[}{[U+6A21]}{]} -{}-é"


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex and booktabs")
def test_latex_compiles_whatever_the_text(tmp_path):
    texts = [*AWKWARD, "".join(map(chr, range(0x250))), "".join(latex._REPLACEMENTS)]
    awkward = Table(["[x]", "y"], [[text, 1] for text in texts], AWKWARD[0], texts)
    (tmp_path / "tables.tex").write_text(
        latex.tables([SCORES, replace(awkward, asides=texts)], AWKWARD[0]), encoding="utf-8"
    )
    paper = r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{tables}\end{document}"
    (tmp_path / "paper.tex").write_text(paper)
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "-no-shell-escape", "paper.tex"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stdout[-1500:]


def test_a_row_of_the_wrong_length_is_refused():
    with pytest.raises(ValueError, match="one cell for each"):
        Table(["a", "b"], [[1]])
