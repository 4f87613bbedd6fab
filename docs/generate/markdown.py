"""Small pieces of Markdown. Unlike a report's text, the manual's own text may hold markup."""

import inspect
import re
from collections.abc import Iterable, Sequence

NUMBER = re.compile(r"[*+−]*\d|–$|$")


def table(head: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """A column whose cells all begin with a number is aligned to the right."""
    cells = [[" ".join(str(cell).split()).replace("|", r"\|") for cell in row] for row in (head, *rows)]
    rule = ["--:" if all(map(NUMBER.match, column[1:])) else "---" for column in zip(*cells, strict=True)]
    return "\n".join(f"| {' | '.join(row)} |" for row in (cells[0], rule, *cells[1:]))


def paragraphs(*parts: str | None) -> str:
    return "\n\n".join(part for part in parts if part)


def percent(fraction: float | None, digits: int = 1) -> str:
    return "" if fraction is None else f"{100 * fraction:.{digits}f}"


def codes(names: Iterable[object]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def prose(docstring: str | None) -> str:
    """A docstring as Markdown. Outside backticks, a star or an angle bracket is a symbol."""
    text = inspect.cleandoc(docstring or "")
    return re.sub(r"(`[^`]*`|^    .*$)|[*<]", lambda found: found[1] or f"\\{found[0]}", text, flags=re.M)


def summary(documented: object) -> str:
    """The first paragraph of its docstring."""
    return prose(documented.__doc__).partition("\n\n")[0]
