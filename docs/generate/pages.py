"""The page filler."""

import hashlib
import re
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from spikeproof.records.atomic import replacing, write_text

if TYPE_CHECKING:
    from matplotlib.figure import Figure

ROOT = Path(__file__).parents[2]
PART = re.compile(r"^<!-- generated: (.*?) -->\n.*?^<!-- end -->$", re.MULTILINE | re.DOTALL)


class Drawing(NamedTuple):
    """A plot of `record`, kept as `file` beside its page."""

    file: str
    title: str
    record: Path
    draw: Callable[["Figure"], None]

    def __str__(self) -> str:
        # An SVG's bytes vary with matplotlib's version, so the record's hash tells whether it is stale.
        digest = hashlib.sha256(self.record.read_text(encoding="utf-8").encode()).hexdigest()[:12]
        return f"![{self.title}]({self.file}) <!-- record {digest} -->"


def all_pages() -> list[Path]:
    return [ROOT / "README.md", ROOT / "results/README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def filled(text: str, on_drawing: Callable[[Drawing], None] = lambda _: None) -> str:
    """The page with every generated part made anew."""

    def fresh(marks: re.Match) -> str:
        path, *words = marks[1].split()
        module, _, function = path.rpartition(".")
        part = getattr(import_module(f"docs.generate.{module}"), function)(*words)
        if isinstance(part, Drawing):
            on_drawing(part)
        return f"<!-- generated: {marks[1]} -->\n{part}\n<!-- end -->"

    return PART.sub(fresh, text)


def refresh(page: Path) -> bool:
    """Fill the page and draw its plots, and tell whether its text changed."""
    old = page.read_text(encoding="utf-8")
    new = filled(old, lambda drawing: _save(drawing, page.parent))
    if new != old:
        write_text(page, new)
    return new != old


def _save(drawing: Drawing, folder: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    from spikeproof.reporting.document.plots import STYLE

    with matplotlib.rc_context(STYLE), replacing(folder / drawing.file) as scratch:
        drawing.draw(figure := Figure(layout="constrained"))
        figure.savefig(scratch, format="svg", metadata={"Date": None, "Creator": None})
