"""Small pieces of Markdown. Unlike a report's text, the manual's own text may hold markup."""

import inspect
import re
from collections.abc import Iterable, Sequence
from typing import Any

NUMBER = re.compile(r"[*+−]*\d|–$|$")


def table(head: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """A column whose cells all begin with a number is aligned to the right."""
    cells = [[" ".join(str(cell).split()).replace("|", r"\|") for cell in row] for row in (head, *rows)]
    rule = ["--:" if all(map(NUMBER.match, column[1:])) else "---" for column in zip(*cells, strict=True)]
    first, *others = (f"| {' | '.join(row)} |" for row in cells)
    return "\n".join([first, f"|{'|'.join(rule)}|", *others])


def paragraphs(*parts: str | None) -> str:
    return "\n\n".join(part for part in parts if part)


def percent(fraction: float | None, digits: int = 1) -> str:
    return "" if fraction is None else f"{100 * fraction:.{digits}f}"


def with_interval(accuracy: float, low: float, high: float) -> str:
    return f"{percent(accuracy)} ({percent(low)}–{percent(high)})"


def codes(names: Iterable[object]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def source_link(text: str, defined: Any) -> str:
    """From a page in a folder of the manual to the file of a class or function."""
    return f"[{text}](../../src/{defined.__module__.replace('.', '/')}.py)"


def prose(docstring: str | None) -> str:
    """A docstring as Markdown. Outside backticks, a star or an angle bracket is a symbol."""
    text = inspect.cleandoc(docstring or "")
    return re.sub(r"(`[^`]*`|^    .*$)|[*<]", lambda found: found[1] or f"\\{found[0]}", text, flags=re.M)


def summary(documented: object) -> str:
    """The first paragraph of its docstring."""
    return prose(documented.__doc__).partition("\n\n")[0]
