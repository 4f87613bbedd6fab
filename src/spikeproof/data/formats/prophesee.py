"""Prophesee's recordings: RAW files in EVT 2.0 or EVT 3.0, and DAT files. The library faery decodes them."""

import re
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from spikeproof.data.events import Events, Sensor
from spikeproof.data.formats.limits import MAX_RECORDING_BYTES, MAX_SENSOR_SIDE, check_expansion, damaged
from spikeproof.errors import InputError


class Encoding(NamedTuple):
    """The type of a RAW file's words, and the values of their top four bits that Prophesee's documents define."""

    word: str
    types: tuple[int, ...]


ENCODINGS = {
    "2": Encoding("<u4", (0, 1, 8, 10, 14, 15)),
    "3": Encoding("<u2", (0, 2, 3, 4, 5, 6, 7, 8, 10, 14, 15)),
}
TIME_HIGH, OTHERS = 8, 14
MAX_SHARE_UNDEFINED = 0.1
DAT_EVENT_BYTES = 8
DAT_CAMERA_TYPES = (0, 12)
# The data may begin like a line of the header, so the keyword "end" closes it.
HEADER = re.compile(rb"(?:% (?!end\r?\n)[^\n\0]*\n)*(?:% end\r?\n)?")


def read_prophesee(path: Path) -> Events:
    """The changes of brightness, without external triggers."""
    try:
        import faery
    except ImportError:
        raise InputError(
            f"{path} is a Prophesee recording, which needs: pip install 'spikeproof[prophesee]'"
        ) from None
    content = path.read_bytes()
    header = next(HEADER.finditer(content))[0]
    text, body = header.decode("latin1"), memoryview(content)[len(header) :]
    widest = (MAX_SENSOR_SIDE, MAX_SENSOR_SIDE)
    if not (version := re.search(r"^% (?:evt |format )(?:EVT)?([\w.]+)", text, re.MULTILINE)):
        _check_dat(body, path)
        with faery.dat.Decoder(path, widest, "dat2") as decoder:
            return _gather(decoder, "payload", decoder.dimensions, path)
    number = version[1].removesuffix(".0")
    if number not in ENCODINGS or "endianness=big" in text:
        raise InputError(f"{path} is in the encoding {version[1]}. Convert it to EVT 2.0, EVT 3.0 or DAT.")
    with tempfile.TemporaryDirectory() as folder:
        with (copy := Path(folder, "events.raw")).open("wb") as file:
            file.writelines([header, *_timed_words(body, ENCODINGS[number], path)])
        with faery.evt.Decoder(copy, widest, None) as decoder:
            packets = (packet["events"] for packet in decoder if "events" in packet)
            return _gather(packets, "on", decoder.dimensions, path)


def _check_dat(body: memoryview, path: Path) -> None:
    """Two bytes give the type and the size of the events. The library would drop half an event in silence."""
    if len(body) % DAT_EVENT_BYTES != 2 or body[1] != DAT_EVENT_BYTES:
        raise damaged(path, "it ends within its header or within an event")
    if body[0] not in DAT_CAMERA_TYPES:
        raise InputError(
            f"{path} holds no events of a camera, but those of type {body[0]}, such as triggers."
        )


def _timed_words(body: memoryview, encoding: Encoding, path: Path) -> list[Any]:
    """The words from the first time stamp on, behind one that means nothing and cannot be taken for a header.

    The library would put earlier events at time zero, which may be hours before the rest.
    """
    size = np.dtype(encoding.word).itemsize
    if len(body) % size:
        raise damaged(path, "it ends within an event")
    words, shift = np.frombuffer(body, encoding.word), 8 * size - 4
    types = words >> shift
    if not (types == TIME_HIGH).any():
        raise damaged(path, "it has no time stamp")
    if np.isin(types, encoding.types, invert=True).mean() > MAX_SHARE_UNDEFINED:
        raise damaged(path, "many of its words are of no type that its encoding has")
    return [np.array([OTHERS << shift], encoding.word).data, words[(types == TIME_HIGH).argmax() :].data]


def _gather(packets: Any, polarity: str, dimensions: Sensor, path: Path) -> Events:
    """`dimensions` are (width, height), and the widest sensor stands for a header that gives none."""
    columns: list[list[np.ndarray]] = [[np.zeros(0, np.uint16)] * 4]
    unpacked, packed = 0, path.stat().st_size
    for packet in packets:
        columns.append([packet[name] for name in ("t", "x", "y", polarity)])
        check_expansion(unpacked := unpacked + packet.nbytes, packed, MAX_RECORDING_BYTES, path)
    t, x, y, p = map(np.concatenate, zip(*columns, strict=True))
    sensor = None if min(dimensions) == MAX_SENSOR_SIDE else (dimensions[1], dimensions[0])
    return Events(t.astype(np.int64), x, y, p & 1 == 1, sensor)
