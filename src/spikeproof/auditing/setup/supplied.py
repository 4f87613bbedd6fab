"""Reading adversarial inputs that a user made elsewhere."""

import zipfile
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from spikeproof.data.arrays import as_inputs
from spikeproof.data.formats.npy import read_npy, read_npz
from spikeproof.data.options import DataOptions
from spikeproof.errors import InputError


def read_supplied(path: Path, options: DataOptions) -> tuple[Tensor, Tensor | None]:
    """The inputs of a .npy file, or `x` of a .npz file; and `index` if it has one."""
    if not zipfile.is_zipfile(path):
        return as_inputs(read_npy(path), str(path), options), None
    arrays = read_npz(path)
    if "x" not in arrays:
        raise InputError(f"{path} has no array x. Save it with numpy.savez(file, x=inputs, index=places).")
    index = arrays.get("index")
    if index is not None and not (index.dtype.kind in "iu" and index.ndim == 1 and (index >= 0).all()):
        raise InputError(f"index in {path} must be a list of places in the test set, counted from 0.")
    if index is not None and len(np.unique(index)) < len(index):
        raise InputError(f"index in {path} names a sample twice. Give one input per sample.")
    places = None if index is None else torch.from_numpy(index.astype(np.int64))
    return as_inputs(arrays["x"], f"x in {path}", options), places
