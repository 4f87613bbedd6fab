"""Progress on standard error: bars on a terminal, plain lines in a log, nothing unless asked for."""

import math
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
SECONDS_BEFORE_FIRST_ESTIMATE = 2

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


def say(message: str) -> None:
    if _shown.get():
        print(printable(message), file=sys.stderr, flush=True)


@contextmanager
def track(title: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yield `advance(count)` for a piece of work of `total` units. Blocks may nest."""
    if not (_shown.get() and sys.stderr.isatty()):
        yield _log_lines(title, total)
        return
    with _open_bars() as bars:
        task = bars.add_task(printable(title), total=total)
        try:
            yield lambda count: bars.advance(task, count)
        finally:
            bars.remove_task(task)


@contextmanager
def overall(title: str) -> Iterator[Callable[[float, float], None]]:
    """Yield `report(share done, seconds left)` for work whose size shows only on the way."""
    next_line = time.monotonic() + SECONDS_BEFORE_FIRST_ESTIMATE

    def log(share: float, seconds: float) -> None:
        nonlocal next_line
        if time.monotonic() >= next_line:
            next_line = time.monotonic() + SECONDS_BETWEEN_LOG_LINES
            say(f"{title}: {outlook(share, seconds)}")

    if not (_shown.get() and sys.stderr.isatty()):
        yield log
        return
    with _open_bars() as bars:
        task = bars.add_task(printable(title), total=1, outlook="")
        try:
            yield lambda share, seconds: bars.update(task, completed=share, outlook=outlook(share, seconds))
        finally:
            bars.remove_task(task)


def outlook(share: float, seconds: float) -> str:
    """No finer than an estimate deserves."""
    if seconds < 55:
        left = f"{5 * math.ceil(seconds / 5)} s"
    else:
        left = f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"
    return f"{share:.0%} done, about {left} left"


class _Status(TimeRemainingColumn):
    def render(self, task: Task) -> Text:
        if "outlook" in task.fields:
            return Text(task.fields["outlook"])
        return Text(f"{task.completed:.0f}/{task.total:.0f} ").append_text(super().render(task))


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
