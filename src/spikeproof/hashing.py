"""Short digests that tell data sets and splits apart."""

import hashlib
from pathlib import Path

import numpy as np
from torch import Tensor


def digest(*parts: object) -> str:
    """16 hexadecimal digits that depend on every part: for an array, on its shape, type and values."""
    state = hashlib.sha256()
    for part in parts:
        part = part.cpu().numpy() if isinstance(part, Tensor) else part
        if isinstance(part, np.ndarray):
            state.update(f"{part.dtype}{part.shape}".encode())
            state.update(np.ascontiguousarray(part).reshape(-1).view(np.uint8).data)
        else:
            state.update(ascii(part).encode())
    return state.hexdigest()[:16]


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
