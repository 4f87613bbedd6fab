"""Progress on standard error: bars on a terminal, plain lines in a log, nothing unless asked for."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from rich.console import Console
from rich.progress import BarColumn, Progress, Task, TextColumn, TimeRemainingColumn
from rich.text import Text

SECONDS_BETWEEN_LOG_LINES = 15

_shown: ContextVar[bool] = ContextVar("shown", default=False)
_bars: ContextVar[Progress | None] = ContextVar("bars", default=None)


def printable(text: str) -> str:
    """`text` with control characters spelled out, so that a file name cannot drive the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


@contextmanager
def shown(on: bool = True) -> Iterator[None]:
    """Show progress within the block. Under torchrun only the first rank does."""
    token = _shown.set(on and os.environ.get("RANK", "0") == "0")
    try:
        yield
    finally:
        _shown.reset(token)


def has_bars() -> bool:
    return _shown.get() and sys.stderr.isatty()


def say(message: str) -> None:
    if _shown.get():
        print(printable(message), file=sys.stderr, flush=True)


@contextmanager
def track(title: str, total: int, even: bool = True) -> Iterator[Callable[[int], None]]:
    """Yield `advance(count)` for a piece of work of `total` units. Blocks may nest.

    The time that is left is shown only where the units are `even`.
    """
    if not has_bars():
        yield _log_lines(title, total)
        return
    with _open_bars() as bars:
        task = bars.add_task(printable(title), total=total, even=even)
        try:
            yield lambda count: bars.advance(task, count)
        finally:
            bars.remove_task(task)


class _Status(TimeRemainingColumn):
    def render(self, task: Task) -> Text:
        count = Text(f"{task.completed:.0f}/{task.total:.0f} ")
        return count.append_text(super().render(task)) if task.fields["even"] else count


@contextmanager
def _open_bars() -> Iterator[Progress]:
    if (bars := _bars.get()) is not None:
        yield bars
        return
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), _Status())
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bars:
        token = _bars.set(bars)
        try:
            yield bars
        finally:
            _bars.reset(token)


def _log_lines(title: str, total: int) -> Callable[[int], None]:
    done, last_line = 0, time.monotonic()

    def advance(count: int) -> None:
        nonlocal done, last_line
        done += count
        if time.monotonic() - last_line >= SECONDS_BETWEEN_LOG_LINES:
            last_line = time.monotonic()
            say(f"{title}: {done}/{total}")

    return advance
