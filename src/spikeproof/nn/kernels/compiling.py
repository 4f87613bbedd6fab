"""Compiling a numba kernel, which takes one record, and keeping its code for later processes."""

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np

# What kernels take code and constants from. Numba's cache watches only the function's own file.
_SOURCES = (
    *("sweeps", "count_sweeps", "lanes", "memory", "dynamics", "panels", "../adaptive"),
    *("winograd/blocks", "winograd/sweeps", "winograd/forms"),
)


@functools.cache
def compiled(sweep: Callable, job_type: np.dtype) -> Any:
    sources = (Path(__file__).parent / f"{name}.py" for name in _SOURCES)
    digest = hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()
    last_field = job_type[-1]  # For the neuron, that is the tensors' type.
    sweep.__qualname__ = (
        f"{sweep.__name__}_{last_field}_{digest[:12]}"  # The cache files its code under this.
    )
    signature = numba.void(numba.from_dtype(job_type))
    try:
        return numba.cfunc(signature, error_model="numpy", cache=True)(sweep)
    except (RuntimeError, OSError):
        # Neither the package's folder nor the user's cache can be written.
        return numba.cfunc(signature, error_model="numpy")(sweep)
