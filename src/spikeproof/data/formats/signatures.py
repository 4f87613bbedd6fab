"""Telling a file's format from its first bytes, whatever it is called."""

import re
import zipfile
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Literal

from spikeproof.data.formats.limits import reading

Format = Literal["image", "aedat", "prophesee", "npy", "npz", "parquet", "hdf5", "idx", "zip", "tar", "other"]

_SIGNATURES: dict[Format, bytes] = {
    "image": rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|II[*+]\0|MM\0[*+]|RIFF....WEBP|BM....\0\0\0\0|P[1-6]\s",
    "aedat": rb"#!AER-DAT",
    "prophesee": rb"(% [^\n]*\n)*% (evt \d|format EVT|system_ID |Data file containing|Version [12]\s)",
    "npy": rb"\x93NUMPY",
    "parquet": rb"PAR1",
    "hdf5": rb"\x89HDF\r\n",
    "zip": rb"PK\x03\x04|PK\x05\x06",
    "tar": rb"\x1f\x8b|\xfd7zXZ\0|BZh[1-9]1AY|.{257}ustar",
    "idx": rb"\0\0[\x08\x09\x0b-\x0e][\x01-\x05]",
}


def format_of(path: Path) -> Format:
    """An N-MNIST recording has no signature, and so is "other"."""
    with reading(path), path.open("rb") as file:
        head = file.read(4096)
    if head.startswith(b"\x1f\x8b"):
        with suppress(zlib.error):
            if (inner := _match(zlib.decompressobj(wbits=31).decompress(head, 512))) in ("idx", "hdf5"):
                return inner
    found = _match(head)
    return "npz" if found == "zip" and _holds_only_arrays(path) else found


def _match(head: bytes) -> Format:
    return next(
        (found for found, pattern in _SIGNATURES.items() if re.match(pattern, head, re.DOTALL)), "other"
    )


def _holds_only_arrays(path: Path) -> bool:
    with reading(path), zipfile.ZipFile(path) as archive:
        return all(name.endswith(".npy") and "/" not in name for name in archive.namelist())
