"""The errors that a user is meant to read."""

import errno
import re
from collections.abc import Iterable, Iterator, Mapping
from difflib import get_close_matches
from importlib import import_module
from typing import Any, TypeVar

Entry = TypeVar("Entry")

# PyTorch has a class only for a GPU's memory. Its other allocators, and safetensors, tell by their text.
_NO_MEMORY = re.compile(
    r"out of memory|can't allocate memory|not enough memory|std::bad_alloc", re.IGNORECASE
)
_NO_SPACE = re.compile(r"No space left on device|quota exceeded|File too large|not enough space on the disk")


class InputError(ValueError):
    """Bad input. The message says what was found, where, what was expected and what to do."""


def unknown(kind: str, name: str, known: Iterable[str]) -> InputError:
    """The error for a name that is not among `known`, with the nearest one that is."""
    choices = list(known)
    lowered = {choice.lower(): choice for choice in choices}
    nearest = get_close_matches(name.lower(), lowered, n=1)
    hint = f" Did you mean {lowered[nearest[0]]!r}?" if nearest else ""
    return InputError(f"Unknown {kind} {name!r}.{hint} Choose from: {', '.join(choices) or '(none)'}.")


def look_up(kind: str, name: str, table: Mapping[str, Entry]) -> Entry:
    if name not in table:
        raise unknown(kind, name, table)
    return table[name]


def is_out_of_memory(error: BaseException) -> bool:
    """Whether memory ran out, on any device, in `error` or in what caused it."""
    return any(
        isinstance(cause, MemoryError)
        or type(cause).__name__ == "OutOfMemoryError"
        or getattr(cause, "errno", None) == errno.ENOMEM
        or (isinstance(cause, RuntimeError) and _NO_MEMORY.search(str(cause)))
        for cause in _causes(error)
    )


def is_disk_full(error: BaseException) -> bool:
    """Whether a write found no room, in `error` or in what caused it."""
    return any(
        getattr(cause, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        or _NO_SPACE.search(str(cause))
        for cause in _causes(error)
    )


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def needed(module: str, extra: str, why: str) -> Any:
    """A module that comes with one of spikeproof's extras. `why` begins the refusal, as in "a.h5 is HDF5"."""
    try:
        return import_module(module)
    except ImportError:
        raise InputError(f"{why}, which needs: pip install 'spikeproof[{extra}]'") from None
