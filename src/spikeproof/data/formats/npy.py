"""NumPy's .npy and .npz. No pickle in them is ever loaded."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from spikeproof.data.formats.limits import MAX_ARRAY_BYTES, check_expansion, check_limit, reading
from spikeproof.data.formats.signatures import format_of
from spikeproof.errors import InputError


def read_npy(path: Path) -> np.ndarray:
    with _loaded(path) as array:
        return array


def read_npz(path: Path) -> dict[str, np.ndarray]:
    with _loaded(path) as arrays:
        unpacked = sum(member.file_size for member in arrays.zip.infolist())
        check_expansion(unpacked, path.stat().st_size, MAX_ARRAY_BYTES, path)
        return {key: np.asarray(arrays[key]) for key in arrays}


@contextmanager
def _loaded(path: Path) -> Iterator[Any]:
    with reading(path), path.open("rb") as file:
        check_limit(path.stat().st_size, MAX_ARRAY_BYTES, "bytes", path)
        try:
            yield np.load(file, allow_pickle=False)
        except MemoryError:
            raise InputError(
                f"{path} declares an array that does not fit in memory, and the limit is {MAX_ARRAY_BYTES:,} bytes. "
                "If the file is not damaged, make it smaller or split it."
            ) from None
        except ValueError as error:
            if "Object arrays" not in str(error):
                raise
            raise InputError(
                f"{path} holds pickled Python objects, which are never loaded. "
                "Save regular arrays of numbers, with all samples of one size."
            ) from None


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
