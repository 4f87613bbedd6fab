"""A camera's clock has a fixed number of bits, and starts again from zero when they run out."""

import numpy as np


def unwrapped(ticks: np.ndarray, bits: int) -> np.ndarray:
    """int64 times that go on past each wrap. As in OpenEB, a fall by less than half the range is none."""
    ticks, span = ticks.astype(np.int64), 1 << bits
    steps = np.diff(ticks, prepend=ticks[:1])
    # Events that come slightly out of order may cross a wrap backwards.
    wraps = (steps <= -span // 2).astype(np.int64) - (steps > span - (span >> 10))
    counts = wraps.cumsum()
    return ticks + span * (counts - counts.min(initial=0))
