"""Other processes for a test, as forks of one that has done the slow imports and nothing else."""

import multiprocessing
import os
import runpy
import sys
from subprocess import CompletedProcess

import spikeproof

COMMAND_LINE = f"{spikeproof.__path__[0]}/__main__.py"
IMPORTS = [
    "torch.distributed.run",
    "torch._dynamo",
    "spikeproof.studies.measure",
    "spikeproof.nn.kernels.operators",
]
TWO_RANKS = (
    "--nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 "
    "--start-method fork --run-path"
)


def python(folder, module, *arguments, path=()):
    """As `python -m module` in `folder`, which also gets what it prints. Imports look in `path` first."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(IMPORTS)
    process = context.Process(target=_run, args=(folder, module, [*map(str, arguments)], [*map(str, path)]))
    process.start()
    process.join(600)
    process.terminate()
    return CompletedProcess(
        module, process.exitcode, *((folder / name).read_text() for name in ("out", "err"))
    )


def torchrun(folder, script, *arguments):
    """Two gloo ranks on this machine."""
    return python(folder, "torch.distributed.run", *TWO_RANKS.split(), "--", script, *arguments)


def _run(folder, module, arguments, path):
    os.chdir(folder)
    os.environ.update(GLOO_SOCKET_IFNAME="lo" if sys.platform == "linux" else "lo0", PYTEST_ADDOPTS="")
    for stream, name in enumerate(("out", "err"), 1):
        os.dup2(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND), stream)
    sys.argv[1:], sys.path[:0] = arguments, path
    runpy.run_module(module, run_name="__main__")
