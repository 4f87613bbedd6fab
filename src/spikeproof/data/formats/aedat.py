"""iniVation's AEDAT recordings, versions 2.0, 3.1 and 4."""

import re
import struct
from pathlib import Path
from typing import Any, Literal

import numpy as np

from spikeproof.data.events import Events, Sensor
from spikeproof.data.formats.clocks import unwrapped
from spikeproof.data.formats.limits import MAX_RECORDING_BYTES, check_expansion, damaged, reading
from spikeproof.data.storage.workers import Crash, isolated
from spikeproof.errors import InputError, needed

# An orientation, or the reading of the first release, which stored runs may need. See `editions`.
Convention = Literal["inivation", "cifar10-dvs", "first"]

DVS128 = (128, 128)
DAVIS_SENSORS = {
    "128": (128, 128),
    "208": (192, 208),
    "240": (180, 240),
    "346": (260, 346),
    "640": (480, 640),
}
DVS128_TRIGGER, DAVIS_TRIGGER, NOT_DVS = 1 << 15, 1 << 10, 1 << 31
HEADER_LINE = re.compile(rb"#[^\x00-\x08\x0a-\x1f]*\r?\n")
PACKET_HEADER = struct.Struct("<HHIIIIII")
POLARITY_PACKET = 1
VERSION_4 = b"#!AER-DAT4.0\r\n"


def read_aedat(path: Path, convention: Convention) -> Events:
    content = path.read_bytes()
    version = content[9:12].decode("latin1")
    if version == "2.0":
        return _read_version_2(content, path, convention)
    if version == "3.1":
        return _read_version_3(content, path, merge=convention == "first")
    if version == "4.0":
        return _read_version_4(content, path)
    raise InputError(f"{path} is AEDAT version {version!r}. Convert it to 2.0, 3.1 or 4.0.")


def _read_version_2(content: bytes, path: Path, convention: Convention) -> Events:
    """Big-endian pairs of address and time. The chip that the header names, or else the addresses, tell the layout."""
    start = last_line = 0
    while line := HEADER_LINE.match(content, start):
        last_line, start = line.span()
    if start - last_line < 8 and (len(content) - last_line) % 8 == 0:
        start = last_line  # The first event happens to begin like a header line.
    if not start or (len(content) - start) % 8:
        raise damaged(path, "it ends within its header or within an event")
    address, t = np.frombuffer(content, ">u4", offset=start).astype(np.int64).reshape(-1, 2).T
    t = unwrapped(t, 32)
    named = re.search(rb"AEChip: *(\S+)", content[:start])
    chip = named[1].decode("latin1").rpartition(".")[2] if named else ""
    if convention == "first" and (not chip or "128" in chip):
        return _from_dvs128(address, t, "cifar10-dvs")
    davis = re.match(r"davis(\d*)", chip, re.IGNORECASE)
    if chip and ("stereo" in chip.lower() or not (davis or re.search(r"(dvs|tmpdiff)128", chip.lower()))):
        raise InputError(
            f"{path} is from the camera {chip}, and AEDAT 2.0 is read only from one DVS128 or one DAVIS. "
            "Convert it to AEDAT 4, or to arrays x, y, t and p."
        )
    dvs = address[address & NOT_DVS == 0]
    # jAER puts a trigger's kind, such as a rising edge, into its lowest three bits.
    spare = np.where(dvs & DAVIS_TRIGGER, dvs & ~7, dvs) & DAVIS_TRIGGER - 1
    fits_dvs128, fits_davis = not (dvs >> 16).any(), not spare.any()
    if not davis and (fits_dvs128 or (convention == "cifar10-dvs" and not fits_davis)):
        is_pixel = address & (NOT_DVS | DVS128_TRIGGER) == 0
        return _from_dvs128(address[is_pixel], t[is_pixel], convention)
    if fits_davis and (davis or not chip):
        is_pixel = address & (NOT_DVS | DAVIS_TRIGGER) == 0
        return _from_davis(address[is_pixel], t[is_pixel], DAVIS_SENSORS.get(davis[1]) if davis else None)
    raise InputError(
        f"{path} has addresses that {f'a {chip} does not write' if chip else 'neither a DVS128 nor a DAVIS writes'}. "
        "It is corrupt, or from another camera: convert that to AEDAT 4, or to arrays x, y, t and p."
    )


def _from_dvs128(address: np.ndarray, t: np.ndarray, convention: Convention) -> Events:
    """iniVation counts y from the bottom. CIFAR10-DVS lies on its side, and is turned as SpikingJelly turns it."""
    x, y, p = address >> 1 & 127, address >> 8 & 127, address & 1 == 1
    return (
        Events(t, 127 - y, 127 - x, ~p, DVS128)
        if convention == "cifar10-dvs"
        else Events(t, x, 127 - y, p, DVS128)
    )


def _from_davis(address: np.ndarray, t: np.ndarray, sensor: Sensor | None) -> Events:
    return Events(t, address >> 12 & 1023, address >> 22 & 511, address >> 11 & 1 == 1, sensor, upwards=True)


def _read_version_3(content: bytes, path: Path, merge: bool) -> Events:
    header = re.search(rb"#!END-HEADER\r?\n", content)
    if not header:
        raise damaged(path, "its header does not end")
    text = content[: header.end()].decode("latin1")
    if (packing := re.search(r"#Format: *(\S+)", text)) and "SerializedTS" in packing[1]:
        raise InputError(f"{path} is in the compressed format {packing[1]}. Save it in the format RAW.")
    position, packets, cameras = header.end(), [np.zeros((0, 2), np.int64)], set()
    while position < len(content):
        if position + PACKET_HEADER.size > len(content):
            raise damaged(path, f"it ends within the packet header at byte {position:,}")
        kind, source, size, _, overflow, capacity, number, valid = PACKET_HEADER.unpack_from(
            content, position
        )
        position += PACKET_HEADER.size
        if position + size * capacity > len(content) or number > capacity:
            raise damaged(path, f"the packet at byte {position:,} declares more events than follow")
        if kind == POLARITY_PACKET:
            if size != 8:
                raise damaged(path, f"the packet at byte {position:,} has events of {size} bytes, not 8")
            cameras.add(source)
            packet = np.frombuffer(content, "<u4", 2 * number, position).astype(np.int64).reshape(-1, 2)
            packet[:, 1] |= overflow << 31
            packets.append(packet if valid == number else packet[packet[:, 0] & 1 == 1])
        position += size * capacity
    data, t = np.concatenate(packets).T
    if len(cameras) > 1 and not merge:
        raise InputError(
            f"{path} has the events of {len(cameras)} cameras. Export one camera's events to a file."
        )
    # The header also lists sources that gave no events.
    own = re.search(rf"#Source {min(cameras, default=0)}: *((?:DVS|DAVIS).*)", text)
    name = own[1] if own and not merge else text
    davis = None if merge else re.match(r"DAVIS(\d+)", name)
    sensor = DAVIS_SENSORS.get(davis[1]) if davis else DVS128 if "DVS128" in name else None
    return Events(t, data >> 17 & 0x7FFF, data >> 2 & 0x7FFF, data & 2 != 0, sensor)


def _read_version_4(content: bytes, path: Path) -> Events:
    _check_packets(content, path)
    # The library trusts the offsets within a packet, so a damaged one can crash it.
    events = isolated(_decode_version_4, path)
    if isinstance(events, Crash):
        raise damaged(path, "the AEDAT 4 decoder stopped on it")
    return events


def _check_packets(content: bytes, path: Path) -> None:
    """The packets must end at the index, or at the file's end if there is none. The library does not look."""
    header = len(VERSION_4) + 4
    table = header + struct.unpack_from("<I", content, header)[0]
    fields = table - struct.unpack_from("<i", content, table)[0]
    (index_field,) = struct.unpack_from("<H", content, fields + 6)
    index = struct.unpack_from("<q", content, table + index_field)[0] if index_field else -1
    end = len(content) if index < 0 else index
    position = header + struct.unpack_from("<I", content, len(VERSION_4))[0]
    while position + 8 <= min(end, len(content)):
        position += 8 + struct.unpack_from("<I", content, position + 4)[0]
    if position != end or end > len(content):
        raise damaged(path, "its packets do not end where its header says")


def _decode_version_4(path: Path) -> Events:
    aedat = needed("aedat", "aedat", f"{path} is AEDAT 4")
    with reading(path):
        return _gather(aedat.Decoder(path), path)


def _gather(decoder: Any, path: Path) -> Events:
    cameras = [stream for stream in decoder.id_to_stream().values() if stream["type"] == "events"]
    if len(cameras) != 1:
        raise InputError(f"{path} has {len(cameras)} event streams. Export one camera's events to a file.")
    packets = [np.zeros(0, [("t", "<u8"), ("x", "<u2"), ("y", "<u2"), ("on", "?")])]
    unpacked, packed = 0, path.stat().st_size
    for packet in decoder:
        if "events" in packet:
            packets.append(packet["events"].astype(packets[0].dtype))
            unpacked += packets[-1].nbytes
            check_expansion(unpacked, packed, MAX_RECORDING_BYTES, path)
    events = np.concatenate(packets)
    sensor = (cameras[0]["height"], cameras[0]["width"])
    return Events(events["t"].astype(np.int64), events["x"], events["y"], events["on"], sensor)
