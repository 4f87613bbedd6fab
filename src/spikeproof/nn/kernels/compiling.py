"""Running a numba kernel, which takes one record, and keeping its compiled code for later processes."""

import ctypes
import functools
import hashlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numba
import numpy as np
from torch import Tensor

from spikeproof.nn.kernels.threads import run_on_threads

# What kernels take code and constants from. Numba's cache watches only the function's own file.
_SOURCES = (
    *("sweeps", "count_sweeps", "lanes", "memory", "dynamics", "panels", "../adaptive"),
    *("winograd/blocks", "winograd/sweeps", "winograd/forms"),
)


def launch(sweep: Callable, job_type: np.dtype, fields: Mapping[str, Any], threads: int) -> None:
    """A tensor stands for its address, and a field that is None or left out is zero.

    Each field whose name begins with next_ gets the address of a counter that the threads share.
    """
    places, shared = _layout(job_type)
    values, counters = [0] * len(places), (ctypes.c_int64 * len(shared))()
    for name, value in fields.items():
        if value is not None and name in places:
            values[places[name]] = value.data_ptr() if isinstance(value, Tensor) else value
    for number, place in enumerate(shared):
        values[place] = ctypes.addressof(counters) + 8 * number
    job = np.array(tuple(values), job_type)
    run_on_threads(compiled(sweep, job_type).address, job.ctypes.data, threads)


@functools.cache
def _layout(job_type: np.dtype) -> tuple[dict[str, int], list[int]]:
    places = {name: place for place, name in enumerate(job_type.names or ())}
    return places, [place for name, place in places.items() if name.startswith("next_")]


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
