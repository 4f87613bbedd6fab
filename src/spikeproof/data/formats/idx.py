"""The idx files of the MNIST family, plain or gzipped."""

import gzip
import math
import struct
from pathlib import Path

import numpy as np

from spikeproof.data.formats.limits import MAX_ARRAY_BYTES, check_expansion, damaged, reading

TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
BYTES_PER_READ = 1 << 24


def read_idx(path: Path) -> np.ndarray:
    """Two zero bytes, the type, the number of axes, each axis as a big-endian uint32, then the values."""
    with reading(path), path.open("rb") as raw:
        file = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
        zeros, code, axes = struct.unpack(">HBB", file.read(4))
        if zeros or code not in TYPES or not axes:
            raise damaged(path, "it does not start as an idx file does")
        shape = struct.unpack(f">{axes}I", file.read(4 * axes))
        declared = math.prod(shape) * np.dtype(TYPES[code]).itemsize
        check_expansion(declared, path.stat().st_size, MAX_ARRAY_BYTES, path)
        content = bytearray()
        while len(content) <= declared and (piece := file.read(BYTES_PER_READ)):
            content += piece
        if len(content) != declared:
            raise damaged(path, f"its header declares {declared:,} bytes and {len(content):,} follow")
        return np.frombuffer(content, TYPES[code]).reshape(shape)
