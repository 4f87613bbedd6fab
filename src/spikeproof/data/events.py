"""Event recordings, and how they become frames."""

from dataclasses import dataclass, replace

import numpy as np

from spikeproof.data.formats.limits import MAX_FRAME_CELLS, MAX_SENSOR_SIDE
from spikeproof.errors import InputError

Sensor = tuple[int, int]
MAX_COUNT = np.iinfo(np.int16).max


@dataclass(frozen=True, eq=False)
class Events:
    """Times, columns, rows and polarities (True for ON), with the sensor's (H, W) if the source states it.

    Rows count from the top, unless `upwards` is set. Such rows are turned over when they become frames, since the
    sensor's height may be known only from the whole set.
    """

    t: np.ndarray
    x: np.ndarray
    y: np.ndarray
    p: np.ndarray
    sensor: Sensor | None = None
    upwards: bool = False

    def __len__(self) -> int:
        return len(self.t)

    @property
    def reach(self) -> Sensor:
        """The smallest sensor that could have recorded these events."""
        return int(self.y.max(initial=0)) + 1, int(self.x.max(initial=0)) + 1

    def between(self, start: int, end: int) -> "Events":
        inside = (self.t >= start) & (self.t < end)
        return replace(self, t=self.t[inside], x=self.x[inside], y=self.y[inside], p=self.p[inside])

    def check_within(self, sensor: Sensor, where: object) -> None:
        height, width = self.reach
        if max(sensor) > MAX_SENSOR_SIDE:
            raise InputError(
                f"{where} needs a sensor of {sensor[1]}×{sensor[0]} pixels, and the limit is "
                f"{MAX_SENSOR_SIDE} a side. It is probably corrupt."
            )
        if height > sensor[0] or width > sensor[1]:
            raise InputError(
                f"{where} has events up to x = {width - 1} and y = {height - 1}, outside the "
                f"{sensor[1]}×{sensor[0]} sensor. It is corrupt, or from another camera than the rest."
            )


@dataclass(frozen=True)
class Framing:
    """How recordings from one sensor become frames [T, 2, H, W]; channel 0 is OFF and channel 1 is ON."""

    sensor: Sensor
    frames: int
    binning: str = "count"
    binary: bool = False
    size: int | None = None

    @property
    def shape(self) -> tuple[int, int, int, int]:
        height, width = (self.size, self.size) if self.size else self.sensor
        return self.frames, 2, height, width

    def __call__(self, events: Events, where: object = "The recording") -> np.ndarray:
        """int64 counts that sum to the number of events, or zeros and ones if `binary`."""
        events.check_within(self.sensor, where)
        frames, _, height, width = self.shape
        cells = frames * 2 * height * width
        if cells > MAX_FRAME_CELLS:
            raise InputError(
                f"{where} would become frames of shape {list(self.shape)}, and the limit is "
                f"{MAX_FRAME_CELLS:,} values. Lower the data option frames or size."
            )
        frame = (
            frame_by_time(events.t, frames) if self.binning == "time" else frame_by_count(len(events), frames)
        )
        y = events.y.astype(np.int64)
        row = (self.sensor[0] - 1 - y if events.upwards else y) * height // self.sensor[0]
        column = events.x.astype(np.int64) * width // self.sensor[1]
        counts = np.bincount(((frame * 2 + events.p) * height + row) * width + column, minlength=cells)
        return (counts.clip(max=1) if self.binary else counts).reshape(self.shape)

    def compact(self, events: Events, where: object) -> np.ndarray:
        """The frames in the type that the cache holds."""
        counts = self(events, where)
        if counts.max() > MAX_COUNT:
            raise InputError(
                f"{where} has {counts.max():,} events at one pixel of one frame, and the limit is "
                f"{MAX_COUNT:,}. Raise the data option frames, or set binary=true."
            )
        return counts.astype(np.uint8 if self.binary else np.int16)


def frame_by_count(count: int, frames: int) -> np.ndarray:
    """Each event's frame. Every frame has floor(count / frames) events, and the last the remainder too."""
    if count < frames:
        return np.full(count, frames - 1)
    return np.minimum(np.arange(count) // (count // frames), frames - 1)


def frame_by_time(t: np.ndarray, frames: int) -> np.ndarray:
    """Each event's frame. Every frame lasts floor(span / frames) ticks, and the last runs to the end."""
    if not len(t):
        return np.zeros(0, np.int64)
    elapsed = t - t.min()
    duration = elapsed.max() / frames if t.dtype.kind == "f" else elapsed.max() // frames
    return np.clip(elapsed // (duration or 1), 0, frames - 1).astype(np.int64)
