"""NumPy's .npy and .npz. Each header is checked against the file before its array is allocated."""

import math
import warnings
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from spikeproof.data.formats.limits import MAX_ARRAY_BYTES, check_expansion, check_limit, damaged, reading
from spikeproof.data.formats.signatures import format_of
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


def read_sample(path: Path) -> np.ndarray:
    """The one array of a .npy or .npz. Of several, SpikingJelly's `frames`, or `x`."""
    if format_of(path) == "npy":
        return read_npy(path)
    arrays = read_npz(path)
    keys = sorted(arrays.keys() & {"frames", "x"})[:1] or list(arrays)
    if len(keys) != 1:
        raise InputError(
            f"{path} holds {', '.join(arrays) or 'nothing'}. Expected one sample under the key x."
        )
    return arrays[keys[0]]


@dataclass(frozen=True)
class ArrayDecoder:
    """Checks that a file holds one sample like the others, and gives it the cache's type."""

    shape: tuple[int, ...]
    dtype: str
    range: tuple[float, float]

    def __call__(self, source: str) -> np.ndarray:
        array = read_sample(Path(source))
        if array.shape != self.shape or array.dtype.kind not in "biuf":
            raise InputError(
                f"{source} holds {array.dtype} {list(array.shape)}, and the first file numbers of shape "
                f"{list(self.shape)}. Save every sample with the same shape, and so with as many frames."
            )
        low, high = float(array.min()), float(array.max())
        if not (self.range[0] <= low <= high <= self.range[1] and max(-low, high) <= np.finfo("f4").max):
            raise InputError(
                f"{source} ranges from {low:.4g} to {high:.4g}. Expected finite values from {self.range[0]:g} to "
                f"{self.range[1]:g}. Give the true range, as in --range -1,1."
            )
        if self.dtype == "int16" and not fits_int16(array):
            raise InputError(
                f"{source} holds other values than the first file's whole counts. Make them alike."
            )
        return array.astype(self.dtype)


def fits_int16(array: np.ndarray) -> bool:
    with np.errstate(invalid="ignore"):
        return array.dtype.kind in "biuf" and np.array_equal(array.astype("int16"), array)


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
