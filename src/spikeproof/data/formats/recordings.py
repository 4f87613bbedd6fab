"""One event recording from any format, and its frames."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from spikeproof.data.events import Events, Framing
from spikeproof.data.formats.aedat import DVS128, Convention, read_aedat
from spikeproof.data.formats.limits import MAX_RECORDING_BYTES, MAX_SENSOR_SIDE, check_limit, damaged, reading
from spikeproof.data.formats.nmnist import read_nmnist
from spikeproof.data.formats.npy import read_npy, read_npz
from spikeproof.data.formats.prophesee import read_prophesee
from spikeproof.data.formats.signatures import format_of
from spikeproof.errors import InputError

FIELDS = ("t", "x", "y", "p")
SUFFIXES_WITH_SIGNATURES = (".aedat", ".aedat4", ".raw", ".dat", ".npy", ".npz")
# tonic's copy of DVS-Gesture has a file for each trial and label, with the columns x, y, p and milliseconds.
TONIC_GESTURE = re.compile(r".*ibmGesture(Train|Test)[/\\]user[^/\\]*[/\\](\d{1,2})\.npy")


class Window(NamedTuple):
    """The events of a longer recording with start <= t < end."""

    path: str
    start: int
    end: int

    def __str__(self) -> str:
        return self.path


def read_events(path: Path, convention: Convention = "inivation") -> Events:
    with reading(path):
        check_limit(path.stat().st_size, MAX_RECORDING_BYTES, "bytes", path)
        kind = format_of(path)
        if kind == "aedat":
            events = read_aedat(path, convention)
        elif kind == "prophesee":
            events = read_prophesee(path)
        elif kind == "npy" and TONIC_GESTURE.fullmatch(str(path.absolute())):
            x, y, p, t = read_npy(path).T
            events = as_events(
                {"t": (t * 1000).astype(np.int64), "x": x, "y": y, "p": p, "sensor": DVS128}, path
            )
        elif kind in ("npy", "npz"):
            events = as_events(read_npy(path) if kind == "npy" else read_npz(path), path)
        elif path.suffix.lower() in SUFFIXES_WITH_SIGNATURES:
            raise damaged(path, f"it does not start as a {path.suffix} file does")
        else:
            events = read_nmnist(path)
    events.check_within(events.sensor or events.reach, path)
    return events


def is_recording(path: Path) -> bool:
    """N-MNIST's files have no signature, and are known by their suffix."""
    kind = format_of(path)
    if kind in ("npy", "npz"):
        is_tonics = bool(TONIC_GESTURE.fullmatch(str(path.absolute())))
        return is_tonics or holds_events(read_npy(path) if kind == "npy" else read_npz(path))
    return kind in ("aedat", "prophesee") or (kind == "other" and path.suffix.lower() == ".bin")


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


def sensor_of(convention: Convention, source: str | Window) -> np.ndarray:
    """(height, width, whether the recording states them)."""
    events = read_events(Path(str(source)), convention)
    return np.array([*(events.sensor or events.reach), events.sensor is not None])


@dataclass
class FrameDecoder:
    """Keeps the last recording, since the windows of one follow each other."""

    framing: Framing
    convention: Convention
    last: dict[str, Events] = field(default_factory=dict, repr=False)

    def __call__(self, source: str | Window) -> np.ndarray:
        path = str(source)
        if path not in self.last:
            self.last = {path: read_events(Path(path), self.convention)}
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
