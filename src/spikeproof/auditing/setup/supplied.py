"""Reading adversarial inputs that a user made elsewhere."""

import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from spikeproof.data.arrays import as_tensor, inputs_like
from spikeproof.data.formats.npy import read_npy, read_npz
from spikeproof.errors import InputError
from spikeproof.records.input import InputSpec


def supplied_inputs(array: Any, spec: InputSpec, where: str) -> Tensor:
    """They may have the axes of the data or, as an audit's own have, those that the model takes."""
    x = as_tensor(array, where)
    is_taken = x.shape[1:] == spec.shape_in(spec.taken)
    return inputs_like(spec, x, spec.taken if is_taken else spec.given, where).cpu()


def read_supplied(path: Path, spec: InputSpec) -> tuple[Tensor, Tensor | None]:
    """The inputs of a .npy file, or `x` of a .npz file; and `index` if it has one."""
    if not zipfile.is_zipfile(path):
        return supplied_inputs(read_npy(path), spec, str(path)), None
    arrays = read_npz(path)
    if "x" not in arrays:
        raise InputError(f"{path} has no array x. Save it with numpy.savez(file, x=inputs, index=places).")
    index = arrays.get("index")
    if index is not None and not (index.dtype.kind in "iu" and index.ndim == 1 and (index >= 0).all()):
        raise InputError(f"index in {path} must be a list of places in the test set, counted from 0.")
    if index is not None and len(np.unique(index)) < len(index):
        raise InputError(f"index in {path} names a sample twice. Give one input per sample.")
    places = None if index is None else torch.from_numpy(index.astype(np.int64))
    return supplied_inputs(arrays["x"], spec, f"x in {path}"), places
