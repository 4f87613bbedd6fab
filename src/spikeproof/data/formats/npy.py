"""NumPy's .npy and .npz. Each header is checked against the file before its array is allocated."""

import math
import warnings
import zipfile
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from spikeproof.data.formats.limits import MAX_ARRAY_BYTES, check_expansion, check_limit, damaged, reading
from spikeproof.errors import InputError


def read_npy(path: Path) -> np.ndarray:
    with reading(path), path.open("rb") as file:
        return _read_array(file, path.stat().st_size, str(path))


def read_npz(path: Path) -> dict[str, np.ndarray]:
    with reading(path), zipfile.ZipFile(path) as archive:
        members = archive.infolist()
        check_expansion(
            sum(member.file_size for member in members), path.stat().st_size, MAX_ARRAY_BYTES, path
        )
        arrays = {}
        for member in members:
            key = member.filename.removesuffix(".npy")
            with archive.open(member) as file:
                arrays[key] = _read_array(file, member.file_size, f"{path}: {key}")
        return arrays


def _read_array(file: IO[bytes], size: int, where: str) -> np.ndarray:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # About headers that Python 2 wrote.
        read_header = (
            npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        )
        shape, _, dtype = read_header(file)
        if dtype.hasobject:
            raise InputError(
                f"{where} holds pickled Python objects, which are never loaded. "
                "Save it as a regular array of numbers, with all samples of one size."
            )
        declared, present = math.prod(shape) * max(dtype.itemsize, 1), size - file.tell()
        check_limit(declared, MAX_ARRAY_BYTES, "bytes", where)
        if declared != present:
            raise damaged(where, f"its header declares {declared:,} bytes and {present:,} follow")
        file.seek(0)
        return npy.read_array(file, allow_pickle=False)
