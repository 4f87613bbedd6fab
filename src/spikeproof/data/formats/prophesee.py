"""Prophesee's recordings: RAW files in EVT 2.0 or EVT 3.0, and DAT files, as OpenEB's decoders read them."""

import re
from pathlib import Path

import numpy as np

from spikeproof.data.events import Events, Sensor
from spikeproof.data.formats.clocks import unwrapped
from spikeproof.data.formats.limits import MAX_RECORDING_BYTES, check_expansion, damaged
from spikeproof.errors import InputError

# The data may begin like a line of the header, so the keyword "end" closes it.
HEADER = re.compile(rb"(?:% (?!end\r?\n)[^\n\0]*\n)*(?:% end\r?\n)?")
VGA, HD = (480, 640), (720, 1280)
# Older headers give only the camera's system_ID, which stands for an encoding and a sensor.
SYSTEMS = {
    **dict.fromkeys((0x15, 0x17, 0x19, 0x1C, 0x1D, 0x21, 0x22, 0x23, 0x29), ("2", VGA)),
    **dict.fromkeys((0x1A, 0x1F, 0x27), ("2", HD)),
    0x28: ("3", VGA),
    **dict.fromkeys((0x1E, 0x2E, 0x30, 0x31, 0x32), ("3", HD)),
}
THROUGH_A_KIT = 0x80  # Added to the system_ID.
# A word's top four bits are its type.
DEFINED = {"2": (0, 1, 8, 10, 14, 15), "3": (0, 1, 2, 3, 4, 5, 6, 7, 8, 10, 13, 14, 15)}
ROW, GREY_ROW, COLUMN, VECTOR_BASE, VECTOR_12, VECTOR_8, TIME_LOW, TIME_HIGH = 0, 1, 2, 3, 4, 5, 6, 8
MAX_SHARE_UNDEFINED = 0.1
BYTES_PER_EVENT = 13
DAT_EVENT_BYTES, DAT_CAMERA_TYPES = 8, (0, 12)

Columns = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]  # t, x, y and p


def read_prophesee(path: Path) -> Events:
    """The changes of brightness in time order, without external triggers."""
    content = path.read_bytes()
    header = next(HEADER.finditer(content))[0]
    lines = re.findall(r"^% +(\S+)(.*)", header.decode("latin1"), re.MULTILINE)
    fields, body = {key: value.strip() for key, value in lines}, memoryview(content)[len(header) :]
    named = fields.get("format") or fields.get("evt")
    if "Data" in fields or ("Version" in fields and not named):
        sensor, columns = None, _dat(body, fields.get("Version"), path)
    else:
        system = (
            int(fields["system_ID"]) & ~THROUGH_A_KIT if fields.get("system_ID", "").isdecimal() else None
        )
        implied, sensor = SYSTEMS[system] if system in SYSTEMS and not named else ("", None)
        if not (named or implied):
            raise InputError(f"{path} names neither its encoding nor a known camera. Convert it to DAT.")
        encoding = (named or implied).partition(";")[0].removeprefix("EVT").removesuffix(".0")
        if encoding not in DEFINED or b"endianness=big" in header:
            raise InputError(f"{path} is in the encoding {encoding}. Convert it to EVT 2.0, EVT 3.0 or DAT.")
        words, types = _timed_words(body, encoding, path)
        columns = _evt2(words, types) if encoding == "2" else _evt3(words, types, path)
    order = columns[0].argsort(kind="stable")
    t, x, y, p = (column[order] for column in columns)
    return Events(t, x.astype(np.int32), y.astype(np.int32), p & 1 == 1, _stated_sensor(fields) or sensor)


def _stated_sensor(fields: dict[str, str]) -> Sensor | None:
    sides = {key.lower(): value for key, value in fields.items()}
    sides |= dict(zip(("width", "height"), re.findall(r"\d+", fields.get("geometry", "")), strict=False))
    sides |= dict(re.findall(r"(\w+)=(\d+)", fields.get("format", "")))
    return (int(sides["height"]), int(sides["width"])) if {"height", "width"} <= sides.keys() else None


def _dat(body: memoryview, version: str | None, path: Path) -> Columns:
    """Two bytes give the type and the size of the events."""
    if len(body) % DAT_EVENT_BYTES != 2 or body[1] != DAT_EVENT_BYTES:
        raise damaged(path, "it ends within its header or within an event")
    if body[0] not in DAT_CAMERA_TYPES:
        raise InputError(
            f"{path} holds no events of a camera, but those of type {body[0]}, such as triggers."
        )
    t, data = np.frombuffer(body, "<u4", offset=2).reshape(-1, 2).T
    x_bits, y_bits = (9, 8) if version in ("0", "1") else (14, 14)
    return unwrapped(t, 32), data % 2**x_bits, (data >> x_bits) % 2**y_bits, data >> x_bits + y_bits


def _timed_words(body: memoryview, encoding: str, path: Path) -> tuple[np.ndarray, np.ndarray]:
    """The words from the first time stamp on, and their types. Earlier events have no time."""
    size = 4 if encoding == "2" else 2
    if len(body) % size:
        raise damaged(path, "it ends within an event")
    words = np.frombuffer(body, f"<u{size}")
    types = (words >> 8 * size - 4).astype(np.uint8)
    if not (types == TIME_HIGH).any():
        raise damaged(path, "it has no time stamp")
    if np.isin(types, DEFINED[encoding], invert=True).mean() > MAX_SHARE_UNDEFINED:
        raise damaged(path, "many of its words are of no type that its encoding has")
    first = (types == TIME_HIGH).argmax()
    return words[first:], types[first:]


def _evt2(words: np.ndarray, types: np.ndarray) -> Columns:
    """An event's type is its polarity, and it holds the lowest six bits of its time."""
    stamps, at = np.flatnonzero(types == TIME_HIGH), np.flatnonzero(types <= 1)
    high, events = unwrapped(words[stamps] % 2**28, 28)[_latest(stamps, at)], words[at]
    return high << 6 | events >> 22 & 63, events >> 11 & 2047, events & 2047, types[at]


def _evt3(words: np.ndarray, types: np.ndarray, path: Path) -> Columns:
    """The time, the row and the first column of a vector each hold until another word sets them."""
    values = words & 4095
    rows, bases = np.flatnonzero(types <= GREY_ROW), np.flatnonzero(types == VECTOR_BASE)
    vectors = np.flatnonzero((types == VECTOR_12) | (types == VECTOR_8))
    vectors = vectors[_latest(bases, vectors) >= 0]
    widths = np.where(types[vectors] == VECTOR_12, 12, 8)
    masks, base = values[vectors] % 2**widths, bases[_latest(bases, vectors)]
    check_expansion(
        BYTES_PER_EVENT * int(np.bitwise_count(masks).sum()), words.nbytes, MAX_RECORDING_BYTES, path
    )
    # Each vector begins where the one before it ended, counted from the first after its base.
    passed = widths.cumsum() - widths
    starts = (values[base] & 2047) + passed - passed[vectors.searchsorted(base)]
    bits = np.unpackbits(masks.astype("<u2").view(np.uint8).reshape(-1, 2), axis=1, bitorder="little")
    vector, bit = bits.nonzero()
    singles = np.flatnonzero(types == COLUMN)
    at = np.concatenate([singles, vectors[vector]])
    x = np.concatenate([values[singles] & 2047, starts[vector] + bit])
    p = np.concatenate([values[singles], values[base[vector]]]) >> 11
    row = np.append(rows, 0)[_latest(rows, at)]  # Before any row this is the first word, a time stamp.
    kept = np.flatnonzero(types[row] == ROW)
    kept = kept[at[kept].argsort(kind="stable")]
    return _evt3_times(values, types, at[kept]), x[kept], values[row[kept]] & 2047, p[kept]


def _evt3_times(values: np.ndarray, types: np.ndarray, at: np.ndarray) -> np.ndarray:
    """Cameras repeat the high half of the time. Only a new one puts the low half back to zero."""
    stamps = np.flatnonzero(types == TIME_HIGH)
    high = unwrapped(values[stamps], 12)
    lows = np.union1d(stamps[np.diff(high, prepend=-1) != 0], np.flatnonzero(types == TIME_LOW))
    low = np.where(types[lows] == TIME_LOW, values[lows], 0)
    return high[_latest(stamps, at)] << 12 | low[_latest(lows, at)]


def _latest(places: np.ndarray, at: np.ndarray) -> np.ndarray:
    """For each of `at`, the index of the last of the sorted `places` before it, or -1."""
    return places.searchsorted(at) - 1
