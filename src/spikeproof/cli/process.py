"""Settings that make the whole process faster. A library must leave them alone, so only the command sets them."""

import ctypes
import os
import platform
import sys

# From glibc's malloc.h.
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def tune_allocator() -> bool:
    """Have glibc reuse large blocks, and say whether it now does.

    By default it hands each one back to the system, and the next step pays a page fault for every 4 KiB of
    every large tensor. A user's own malloc settings are left alone.
    """
    chosen = any(name.startswith("MALLOC_") and name.endswith("_") for name in os.environ)
    if platform.system() != "Linux" or chosen or "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", ""):
        return False
    libc = ctypes.CDLL(None)
    if not hasattr(libc, "gnu_get_libc_version"):
        return False
    return bool(libc.mallopt(_M_MMAP_MAX, 0) and libc.mallopt(_M_TRIM_THRESHOLD, -1))


def wait_passively() -> None:
    """Have OpenMP's idle threads sleep. By default they spin, and take the core that a busy machine has left.

    OpenMP reads this once, when PyTorch is imported. A user's own choice, in any runtime's variable, stands.
    """
    chosen = os.environ.keys() & {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT", "KMP_BLOCKTIME", "KMP_LIBRARY"}
    if not chosen and "torch" not in sys.modules:
        os.environ["OMP_WAIT_POLICY"] = "passive"
