import os
import platform
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is tuned")

# Prints whether the allocator was tuned, and whether a freed block of 64 MiB was used again without faults.
PROBE = """
from resource import RUSAGE_SELF, getrusage
from spikeproof.cli.process import tune_allocator

tuned = tune_allocator()
bytearray(2**26)
before = getrusage(RUSAGE_SELF).ru_minflt
bytearray(2**26)
print(tuned, getrusage(RUSAGE_SELF).ru_minflt - before < 16)
"""


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, "True True"),
        ({"MALLOC_MMAP_THRESHOLD_": "65536"}, "False False"),
        ({"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "-1"}, "False True"),
    ],
)
def test_large_blocks_are_reused_unless_the_user_chose_otherwise(settings, expected):
    clean = {name: value for name, value in os.environ.items() if not name.startswith(("MALLOC_", "GLIBC_"))}
    printed = subprocess.check_output([sys.executable, "-c", PROBE], env=clean | settings, text=True)
    assert printed.strip() == expected


# Prints the policy that PyTorch's OpenMP would find, at the moment when a command first imports it.
AT_IMPORT = """
import os, sys
from spikeproof.cli.app import main

def watch(event, arguments):
    if event == "import" and arguments[0] in ("torch", "numba", "numpy"):
        print(os.environ.get("OMP_WAIT_POLICY"), file=sys.__stdout__, flush=True)
        os._exit(0)

sys.addaudithook(watch)
main(["list"])
"""


@pytest.mark.parametrize(
    ("settings", "expected"),
    [({}, "passive"), ({"OMP_WAIT_POLICY": "active"}, "active"), ({"GOMP_SPINCOUNT": "99"}, "None")],
)
def test_threads_wait_passively_unless_the_user_chose_otherwise(settings, expected):
    clean = {name: value for name, value in os.environ.items() if "OMP_" not in name and "KMP_" not in name}
    printed = subprocess.check_output([sys.executable, "-c", AT_IMPORT], env=clean | settings, text=True)
    assert printed.strip() == expected
