"""How far an audit has come, how long the rest will take, and when its time is up."""

import math
from collections.abc import Callable
from time import monotonic

from torch import Tensor

from spikeproof.ranks import ranks

# Work is counted in forward passes of one sample. A call costs a little beyond its samples.
GRADIENT_WORK, CALL_WORK = 2.5, 8
# The first passes also load kernels and build copies. An estimate waits for this share of the work, or this long.
WARMING_SHARE, WARMING_SECONDS = 0.03, 30


class AttackInterrupted(BaseException):
    """The time is up. This is no `Exception`, so a user's attack that catches those cannot swallow it."""


def work_of(samples: float, batch_size: int) -> float:
    """The work of one forward pass over so many samples."""
    return samples + CALL_WORK * math.ceil(samples / batch_size)


class Pace:
    """The clock starts when this is made. `report` is told the share that is done and the seconds left."""

    def __init__(self, minutes: float | None, report: Callable[[float, float], None]) -> None:
        self.limited, self._report = minutes is not None, report
        self._started = monotonic()
        # The work done and the time, at the last two doublings of the work. The speed is taken since the first.
        self._marks = [(0.0, self._started)] * 2
        self._end = self._stop = math.inf if minutes is None else self._started + 60 * minutes
        self._done = self._in_task = self._after_task = self._share = 0.0

    def begin_attacks(self, scoring_seconds: float) -> None:
        """Keep back the time that the last scoring will take."""
        self._marks = [(0.0, monotonic())] * 2
        self._end -= scoring_seconds

    def begin_eps(self, count: int) -> None:
        """Give the next of `count` values of ε its share of the time. A smaller ε has more survivors."""
        now = monotonic()
        self._stop = now + (self._end - now) * 2 / (count + 1)

    def begin_task(self, work: float, later_work: float) -> None:
        self._in_task, self._after_task = work, later_work

    def before_pass(self, x: Tensor) -> None:
        now = monotonic()
        if now >= self._stop:
            raise AttackInterrupted
        if self._done > 2 * self._marks[1][0]:
            self._marks = [self._marks[1], (self._done, now)]
        (done_then, then), ahead = self._marks[0], self._in_task + self._after_task
        if self._done and (self._done > WARMING_SHARE * ahead or now - then > WARMING_SECONDS):
            left = ahead * (now - then) / (self._done - done_then)
            left = min(left, self._end - now)
            self._share = max(
                self._share, min(0.99, (now - self._started) / (now - self._started + left + 1e-9))
            )
            self._report(self._share, left)
        work = ranks() * (len(x) + CALL_WORK) * (GRADIENT_WORK if x.requires_grad else 1)
        self._done += work
        self._in_task = max(0.0, self._in_task - work)
