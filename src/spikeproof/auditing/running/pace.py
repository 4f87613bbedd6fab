"""When an audit's time is up."""

import math
from time import monotonic


class AttackInterrupted(BaseException):
    """The time is up. This is no `Exception`, so a user's attack that catches those cannot swallow it."""


class Pace:
    """The clock starts when this is made."""

    def __init__(self, minutes: float | None) -> None:
        self.limited, self._start = minutes is not None, monotonic()
        self._end = self._stop = math.inf if minutes is None else self._start + 60 * minutes

    @property
    def seconds(self) -> float:
        return monotonic() - self._start

    def begin_attacks(self, scoring_seconds: float) -> None:
        """Keep back the time that the last scoring will take."""
        self._end -= scoring_seconds

    def begin_eps(self, count: int) -> None:
        """Give the next of `count` values of ε its share of the time. A smaller ε has more survivors."""
        now = monotonic()
        self._stop = now + (self._end - now) * 2 / (count + 1)

    def before_pass(self) -> None:
        if monotonic() >= self._stop:
            raise AttackInterrupted
