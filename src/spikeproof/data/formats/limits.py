"""The sizes past which a file is refused before anything is allocated for it, and how damage is reported."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

from spikeproof.errors import InputError

GIB = 1 << 30
MAX_PIXELS = 80_000_000
MAX_UNPACKED_BYTES = 256 * GIB
MAX_ARRAY_BYTES = 16 * GIB
MAX_MEMBERS = 5_000_000
MAX_RECORDING_BYTES = 4 * GIB
MAX_SENSOR_SIDE = 4096
MAX_FRAME_CELLS = 1 << 28
MAX_TABLE_BYTES = 256 << 20
MAX_CLASSES = 100_000
# Deflate packs zeros 1,000-fold, and real samples far less. Small files may do as they like.
MAX_EXPANSION = 500
FREE_EXPANSION_BYTES = GIB // 2


def check_limit(found: int, limit: int, what: str, where: object) -> None:
    if found > limit:
        raise InputError(
            f"{where} declares {found:,} {what}, and the limit is {limit:,}. "
            "If the file is not damaged, make it smaller or split it."
        )


def check_expansion(unpacked: int, packed: int, limit: int, where: object) -> None:
    """Refuse a compression bomb: past `limit`, or both large and implausibly well compressed."""
    plausible = max(FREE_EXPANSION_BYTES, MAX_EXPANSION * packed)
    check_limit(unpacked, min(limit, plausible), "bytes when unpacked", where)


def damaged(where: object, cause: object) -> InputError:
    return InputError(f"{where} is truncated or corrupt ({cause}). Replace it with a good copy.")


@contextmanager
def reading(where: object) -> Iterator[None]:
    """Name the file in whatever goes wrong. On damaged input, parsers raise errors of every kind."""
    try:
        yield
    except InputError:
        raise
    except BaseException as error:
        # A panic of a library that is written in Rust is no Exception.
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
            raise
        if isinstance(error, FileNotFoundError | PermissionError | IsADirectoryError):
            raise InputError(f"Cannot read {where}: {error.strerror}.") from None
        if isinstance(error, OSError) and error.errno == errno.ENOSPC:
            raise
        raise damaged(where, str(error)[:200].strip() or type(error).__name__) from None
