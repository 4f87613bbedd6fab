"""The headerless .bin recordings of N-MNIST and N-Caltech101."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from spikeproof.data.events import Events
from spikeproof.data.formats.limits import damaged

EVENT_BYTES = 5
NMNIST_SENSOR = (34, 34)
OVERFLOW_ROW = 240
OVERFLOW_MICROSECONDS = 1 << 13


def read_nmnist(path: Path) -> Events:
    """An event is x, y, a polarity bit and 23 bits of big-endian microseconds."""
    content = np.fromfile(path, np.uint8)
    if not len(content) or len(content) % EVENT_BYTES:
        raise damaged(path, f"its {len(content):,} bytes are not one or more {EVENT_BYTES}-byte events")
    x, y, high, middle, low = content.reshape(-1, EVENT_BYTES).astype(np.int64).T
    is_event = y != OVERFLOW_ROW
    t = ((high & 127) << 16 | middle << 8 | low) + np.cumsum(~is_event) * OVERFLOW_MICROSECONDS
    events = Events(t[is_event], x[is_event], y[is_event], high[is_event] > 127)
    # With no signature, the order of the times is all that tells a recording from any other bytes.
    if (np.diff(events.t) < 0).sum() > len(events) / 10:
        raise damaged(path, "its times run backwards, so it is no N-MNIST recording")
    return replace(events, sensor=NMNIST_SENSOR) if max(events.reach) <= NMNIST_SENSOR[0] else events
