"""Speed and memory on a CPU, beside SpikingJelly, snnTorch and Norse.

python -m benchmarks.speed.cpu
"""

import argparse
import importlib
import itertools
import json
import multiprocessing
import platform
import sys
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from pathlib import Path

from benchmarks import results
from spikeproof.cli.process import tune_allocator
from spikeproof.records.atomic import write_json

# Each part's module.
PARTS = {
    **dict.fromkeys(("training", "attack", "memory"), "peers"),
    **dict.fromkeys(("products", "shares"), "rates"),
    **dict.fromkeys(("scaling", "levers"), "levers"),
}
ROUNDS = {"spiking-convnet": 9, "spiking-vgg11": 5}
ALLOCATORS = ["tuned", "default"]


def measure(part: str, network: str, allocator: str, rounds: int) -> dict:
    """Runs in a process of its own, since the allocator cannot be set back."""
    tuned = allocator == "tuned" and tune_allocator()
    module = importlib.import_module(f"benchmarks.speed.{PARTS[part]}")
    record = getattr(module, part)(network, rounds, "cpu")
    return {**record, "rounds": rounds, "allocator_tuned": tuned, "machine": _machine()}


def _machine() -> str:
    import torch

    from spikeproof.nn.kernels.processor import multiplies_bfloat16

    name = torch.cpu.get_capabilities().get("cpu_name", platform.processor())
    instructions = torch.backends.cpu.get_cpu_capability() + " and bfloat16" * multiplies_bfloat16()
    hardware = f"{name} with {instructions}, {torch.get_num_threads()} threads"
    packages = ("torch", "numba", "spikingjelly", "snntorch", "norse")
    return "; ".join([hardware, *(f"{package} {version(package)}" for package in packages)])


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.speed.cpu", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--networks", nargs="+", choices=ROUNDS, default=list(ROUNDS))
    parser.add_argument("--allocators", nargs="+", choices=ALLOCATORS, default=ALLOCATORS[:1])
    parser.add_argument("--rounds", type=int, help="timings of each step")
    parser.add_argument("--out", type=Path, default=results.path("speed/cpu"))
    arguments = parser.parse_args()
    if arguments.rounds is not None and arguments.rounds < 1:
        parser.error("--rounds must be at least 1.")
    return arguments


def _cases(
    parts: Iterable[str], networks: Iterable[str], allocators: Iterable[str]
) -> list[tuple[str, str, str]]:
    return [
        (part, network, allocator)
        for part, network, allocator in itertools.product(parts, networks, allocators)
        if (part, network) != ("scaling", "spiking-vgg11")
    ]


def main() -> None:
    arguments = _arguments()
    out = arguments.out
    records = json.loads(out.read_text(encoding="utf-8")) if out.exists() else {"format": 1}
    for case in _cases(arguments.parts, arguments.networks, arguments.allocators):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            record = process.submit(measure, *case, arguments.rounds or ROUNDS[case[1]]).result()
        print(*case, json.dumps(record, ensure_ascii=False), file=sys.stderr)
        records["/".join(case)] = record
        write_json(out, results.VERSION | records)


if __name__ == "__main__":
    main()
