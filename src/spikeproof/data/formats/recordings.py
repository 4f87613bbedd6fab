"""One event recording from any format, and its frames."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from spikeproof.data.events.frames import Events, Framing
from spikeproof.data.formats.aedat import Reading, read_aedat
from spikeproof.data.formats.kinds import kind_of
from spikeproof.data.formats.limits import MAX_RECORDING_BYTES, MAX_SENSOR_SIDE, check_limit, damaged, reading
from spikeproof.data.formats.nmnist import read_nmnist
from spikeproof.data.formats.npy import read_npy, read_npz
from spikeproof.errors import InputError

FIELDS = ("t", "x", "y", "p")


class Window(NamedTuple):
    """The events of a longer recording with start <= t < end."""

    path: str
    start: int
    end: int

    def __str__(self) -> str:
        return self.path


def read_events(path: Path, how: Reading = "inivation") -> Events:
    with reading(path):
        check_limit(path.stat().st_size, MAX_RECORDING_BYTES, "bytes", path)
        kind = kind_of(path)
        if kind == "aedat":
            events = read_aedat(path, how)
        elif kind in ("npy", "npz"):
            events = as_events(read_npy(path) if kind == "npy" else read_npz(path), path)
        elif path.suffix.lower() in (".aedat", ".aedat4", ".npy", ".npz"):
            raise damaged(path, f"it does not start as a {path.suffix} file does")
        else:
            events = read_nmnist(path)
    events.check_within(events.sensor or events.reach, path)
    return events


def holds_events(arrays: Any) -> bool:
    """Whether this is a structured array or a mapping with the fields t, x, y and p, or wraps one."""
    return _fields(arrays) is not None


def as_events(arrays: Any, where: object) -> Events:
    """Events in time order. Polarity is ON where p > 0; a mapping may give `sensor` as (height, width)."""
    fields = _fields(arrays)
    if fields is None:
        raise InputError(
            f"{where} has no fields named x, y, t and p, and the order of unnamed columns cannot be told. "
            "Save the events with np.savez(path, x=x, y=y, t=t, p=p)."
        )
    t, x, y, p = columns = [np.asarray(fields[name]).ravel() for name in FIELDS]
    if any(len(c) != len(t) or c.dtype.kind not in "biuf" or not np.isfinite(c).all() for c in columns):
        raise InputError(f"{where}: x, y, t and p must be finite numbers, and as many of each.")
    if any(((c < 0) | (c % 1 != 0)).any() or int(c.max(initial=0)) >= MAX_SENSOR_SIDE for c in (x, y)):
        raise InputError(f"{where}: x and y must be whole pixel positions from 0 to {MAX_SENSOR_SIDE - 1}.")
    if set(np.unique(p).tolist()) - {-1, 0, 1}:
        raise InputError(f"{where}: p must be 0 or -1 for OFF and 1 for ON. Are the fields mixed up?")
    is_whole = t.dtype.kind != "f" or ((t % 1 == 0) & (abs(t) < 2.0**62)).all()
    order = t.argsort(kind="stable")
    t = t[order].astype(np.int64 if is_whole else np.float64)
    height, width = map(int, fields["sensor"]) if "sensor" in fields else (0, 0)
    sensor = (height, width) if height else None
    return Events(t, x[order].astype(np.int64), y[order].astype(np.int64), p[order] > 0, sensor)


def sensor_of(how: Reading, source: str | Window) -> np.ndarray:
    """(height, width, whether the recording states them)."""
    events = read_events(Path(str(source)), how)
    return np.array([*(events.sensor or events.reach), events.sensor is not None])


@dataclass
class FrameDecoder:
    """Keeps the last recording, since the windows of one follow each other."""

    framing: Framing
    how: Reading
    last: dict[str, Events] = field(default_factory=dict, repr=False)

    def __call__(self, source: str | Window) -> np.ndarray:
        path = str(source)
        if path not in self.last:
            self.last = {path: read_events(Path(path), self.how)}
        events = self.last[path]
        if isinstance(source, Window):
            events = events.between(source.start, source.end)
            if not len(events):
                raise InputError(
                    f"{path} has no events from {source.start} to {source.end} µs, where its label table "
                    "puts a sample. The recording is truncated, or the times are in another unit."
                )
        return self.framing.compact(events, path)


def _fields(arrays: Any) -> Mapping[str, Any] | None:
    if isinstance(arrays, np.ndarray):
        arrays = {name: arrays[name] for name in arrays.dtype.names or ()}
    if not isinstance(arrays, Mapping):
        return None
    fields = {str(name).lower(): value for name, value in arrays.items()}
    if all(name in fields for name in FIELDS):
        return fields
    return _fields(next(iter(fields.values()))) if len(fields) == 1 else None
