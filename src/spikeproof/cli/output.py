"""Printing results on standard output. Users' text is never read as markup."""

import json
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from contextvars import ContextVar
from typing import TextIO

from spikeproof.progress import printable

_results: ContextVar[TextIO | None] = ContextVar("results", default=None)


@contextmanager
def only_results() -> Iterator[None]:
    """Within the block, what a user's code prints goes to standard error, where it cannot spoil the results."""
    token = _results.set(sys.stdout)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        _results.reset(token)


@contextmanager
def plain_warnings() -> Iterator[None]:
    """Within the block, a warning is its message, without a line of our source."""
    original = warnings.formatwarning
    warnings.formatwarning = lambda message, *_, **__: f"warning: {printable(str(message))}\n"
    try:
        yield
    finally:
        warnings.formatwarning = original


def emit(record: object, text: str, as_json: bool) -> None:
    """Print `record` as one JSON object, or else `text`. Under torchrun only the first rank prints."""
    if os.environ.get("RANK", "0") == "0":
        print(json.dumps(record) if as_json else printable(text), file=_results.get())


def columns(rows: Sequence[Sequence[str]]) -> str:
    """Rows as aligned plain text."""
    widths = [max(len(cell) for cell in column) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
