"""The page filler."""

import re
from importlib import import_module
from pathlib import Path

from spikeproof.records.atomic import write_text

ROOT = Path(__file__).parents[2]
PART = re.compile(r"^<!-- generated: (.*?) -->\n.*?^<!-- end -->$", re.MULTILINE | re.DOTALL)


def all_pages() -> list[Path]:
    return [ROOT / "README.md", ROOT / "results/README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def filled(text: str) -> str:
    """The page with every generated part made anew."""

    def fresh(marks: re.Match) -> str:
        path, *words = marks[1].split()
        module, _, function = path.rpartition(".")
        part = getattr(import_module(f"docs.generate.{module}"), function)(*words)
        return f"<!-- generated: {marks[1]} -->\n{part}\n<!-- end -->"

    return PART.sub(fresh, text)


def refresh(page: Path) -> bool:
    """Fill the page, and tell whether its text changed."""
    old = page.read_text(encoding="utf-8")
    new = filled(old)
    if new != old:
        write_text(page, new)
    return new != old
