"""Small files of each format, written from the formats' descriptions and not with the readers' code."""

import gzip
import io
import json
import pickle
import struct
import tarfile
import zipfile

import numpy as np
import torch
from PIL import Image

from spikeproof.data.events import Events


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def put_all(folder, files):
    for name, content in files.items():
        put(folder / name, content)
    return folder


def everything(split):
    return split.take(slice(None))


def assert_same(one, other):
    assert (one.classes, one.split_hash, one.content_hash) == (
        other.classes,
        other.split_hash,
        other.content_hash,
    )
    assert torch.equal(everything(one.test), everything(other.test))


def pixels(seed, height=8, width=8):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


def encoded(image, format="PNG", **settings):
    file = io.BytesIO()
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(file, format, **settings)
    return file.getvalue()


def image_files(splits=("train", "test"), classes=("cat", "dog"), each=2):
    """File names and PNGs. The pixels depend on a file's position alone, so renamed sets stay equal."""
    names = [
        f"{split}/{label}/{n}.png".lstrip("/") for split in splits for label in classes for n in range(each)
    ]
    return {name: encoded(pixels(seed)) for seed, name in enumerate(names)}


def zipped(files, method=zipfile.ZIP_DEFLATED):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", method) as archive:
        for name, content in files.items():
            archive.writestr(zipfile.ZipInfo(name), content, method)
    return file.getvalue()


def tarred(files, compression="", links=()):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode=f"w:{compression}") as archive:
        for name, target in links:
            member = tarfile.TarInfo(name)
            member.type, member.linkname = tarfile.SYMTYPE, target
            archive.addfile(member)
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return file.getvalue()


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def npz(**arrays):
    return zipped({f"{key}.npy": npy(array) for key, array in arrays.items()}, zipfile.ZIP_STORED)


def idx(array):
    code = {"u1": 0x08, "i4": 0x0C, "f4": 0x0D}[array.dtype.str[1:]]
    return (
        struct.pack(f">2xBB{array.ndim}I", code, array.ndim, *array.shape)
        + array.astype(array.dtype.newbyteorder(">")).tobytes()
    )


def idx_files(x, y):
    """The last two samples are the test set."""
    parts = {"train": slice(-2), "t10k": slice(-2, None)}
    return {
        f"{split}-{kind}-ubyte.gz": gzip.compress(idx(array[rows]), mtime=0)
        for split, rows in parts.items()
        for kind, array in (("images-idx3", x), ("labels-idx1", y))
    }


def cifar_binary(x, y, classes=10):
    coarse = b"\x13" * (classes == 100)
    return b"".join(coarse + bytes([label]) + image.tobytes() for image, label in zip(x, y, strict=True))


def cifar_pickle(x, y, classes=10, protocol=2):
    labels = "labels" if classes == 10 else "fine_labels"
    return pickle.dumps({"data": x.reshape(len(x), -1), labels: y.tolist()}, protocol)


def parquet(images, labels, names=None, columns=("image", "label")):
    import pyarrow.parquet

    cells = [{"bytes": image, "path": None} for image in images]
    features = {"info": {"features": {columns[1]: {"names": names, "_type": "ClassLabel"}}}}
    table = pyarrow.table(dict(zip(columns, (cells, labels), strict=True)))
    file = io.BytesIO()
    described = table.replace_schema_metadata({"huggingface": json.dumps(features)} if names else None)
    pyarrow.parquet.write_table(described, file, row_group_size=3)
    return file.getvalue()


def random_events(seed, count=200, side=34, span=300_000):
    draws = np.random.default_rng(seed)
    x, y = draws.integers(0, side, (2, count))
    return Events(np.sort(draws.integers(0, span, count)), x, y, draws.random(count) < 0.5)


def each_event(events):
    return list(zip(*(column.tolist() for column in (events.t, events.x, events.y, events.p)), strict=True))


def nmnist(events):
    return b"".join(bytes([x, y]) + (p << 23 | t).to_bytes(3, "big") for t, x, y, p in each_event(events))


def aedat2_records(records, chip=None):
    header = b"#!AER-DAT2.0\r\n# Timestamps tick is 1 us\r\n" + (
        f"# AEChip: {chip}\r\n".encode() if chip else b""
    )
    return header + b"".join(struct.pack(">II", *record) for record in records)


def aedat2(events):
    """From a DVS128, by iniVation's specification: y counts from the bottom, and 1 is ON."""
    return aedat2_records(((127 - y) << 8 | x << 1 | p, t) for t, x, y, p in each_event(events))


def aedat3_packet(body, kind=1, source=1, size=8, overflow=0, number=None, valid=None):
    capacity = len(body) // size
    number = capacity if number is None else number
    return (
        struct.pack(
            "<HHIIIIII", kind, source, size, 4, overflow, capacity, number, number if valid is None else valid
        )
        + body
    )


def aedat3(events, per_packet=50):
    records = [struct.pack("<II", x << 17 | y << 2 | p << 1 | 1, t) for t, x, y, p in each_event(events)]
    packets = [
        aedat3_packet(b"".join(records[n : n + per_packet])) for n in range(0, len(records), per_packet)
    ]
    other = aedat3_packet(b"\xff" * 36, kind=3, size=36)
    return b"#!AER-DAT3.1\r\n#Source 1: DVS128\r\n#!END-HEADER\r\n" + other + b"".join(packets)


def aedat4(events, side=128):
    """Uncompressed and without an index, with its two FlatBuffers laid out by hand."""
    description = (
        '<dv version="2.0"><node name="outInfo" path="/"><node name="0" path="/0/">'
        '<attr key="typeIdentifier" type="string">EVTS</attr><node name="info" path="/0/info/">'
        f'<attr key="sizeX" type="int">{side}</attr><attr key="sizeY" type="int">{side}</attr>'
        "</node></node></node></dv>"
    ).encode()
    header = struct.pack("<I4s6x5HiiIqI", 24, b"IOHE", 10, 20, 4, 12, 8, 10, 0, 12, -1, len(description))
    header += description + b"\0"
    packet = struct.pack("<I4s2x3HiII", 16, b"EVTS", 6, 8, 4, 6, 4, len(events))
    packet += b"".join(struct.pack("<qhh?3x", *event) for event in each_event(events))
    framed = struct.pack("<III", 0, len(packet) + 4, len(packet)) + packet
    return b"#!AER-DAT4.0\r\n" + struct.pack("<I", len(header)) + header + framed


def evt2(events, header="% evt 2.0\n% geometry 128x128\n% end\n"):
    words = (
        word
        for t, x, y, p in each_event(events)
        for word in (8 << 28 | t >> 6, p << 28 | (t & 63) << 22 | x << 11 | y)
    )
    return header.encode() + np.fromiter(words, "<u4").tobytes()


def evt3(events, header="% format EVT3;height=128;width=128\n"):
    words = (
        word
        for t, x, y, p in each_event(events)
        for word in (8 << 12 | t >> 12, 6 << 12 | t & 4095, y, 2 << 12 | p << 11 | x)
    )
    return header.encode() + np.fromiter(words, "<u2").tobytes()


def dat(events, header="% Data file containing CD events\n% Version 2\n% Width 128\n% Height 128\n"):
    body = (struct.pack("<II", t, p << 28 | y << 14 | x) for t, x, y, p in each_event(events))
    return header.encode() + b"\x0c\x08" + b"".join(body)


def structured(events):
    """As tonic gives them."""
    array = np.zeros(len(events), [("x", "<i2"), ("y", "<i2"), ("t", "<i8"), ("p", "?")])
    array["x"], array["y"], array["t"], array["p"] = events.x, events.y, events.t, events.p
    return array


RECORDINGS = {
    "a.bin": nmnist,
    "v2.aedat": aedat2,
    "v3.aedat": aedat3,
    "a.aedat4": aedat4,
    "evt2.raw": evt2,
    "evt3.raw": evt3,
    "a.dat": dat,
    "a.npy": lambda events: npy(structured(events)),
    "a.npz": lambda events: npz(t=events.t, x=events.x, y=events.y, p=events.p),
}

GESTURE_TABLE = (
    "class,startTime_usec,endTime_usec\n1,1000,90000\n8,100000,180000\n8,180000,200000\n11,210000,299000\n"
)


def gesture_files(table=GESTURE_TABLE):
    files = {"trials_to_train.txt": b"user01_led.aedat\r\n\r\n", "trials_to_test.txt": b"user24_led.aedat\n"}
    for seed, trial in enumerate(("user01_led", "user24_led")):
        files[f"{trial}.aedat"] = aedat3(random_events(seed, side=128))
        files[f"{trial}_labels.csv"] = table.encode() if isinstance(table, str) else table
    return {f"DvsGesture/{name}": content for name, content in files.items()}
