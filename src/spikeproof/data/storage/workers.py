"""Decoding samples in worker processes, with each fault and each crash traced to its sample.

multiprocessing will not do. A forked child dies in a numba kernel, and a spawned one runs the user's script again,
PyTorch import included. loky's workers are fresh interpreters that import only what their task needs.
"""

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice, tee
from multiprocessing import current_process
from typing import Any, TypeVar

import numpy as np

from spikeproof.data.formats.limits import damaged
from spikeproof.errors import InputError

Job = TypeVar("Job")
Result = TypeVar("Result")
Decoder = Callable[[Any], np.ndarray]
Decoded = np.ndarray | InputError

MAX_DEFAULT_WORKERS = 16
JOBS_AHEAD_PER_WORKER = 2
# PYTHONSAFEPATH keeps a file such as random.py in the user's folder from standing in for a module.
ENVIRONMENT = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "PYTHONSAFEPATH": "1"}
_is_worker = False


class Crash:
    """What stands for the result of a job during which a worker died."""


def default_workers() -> int:
    from loky import cpu_count

    return max(1, min(cpu_count() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)), MAX_DEFAULT_WORKERS))


def ordered_map(task: Callable[[Job], Result], jobs: Iterable[Job], workers: int) -> Iterator[Result | Crash]:
    """`map(task, jobs)`, a bounded number of jobs ahead of the consumer. A task's error is raised here.

    With several workers, a crash may be that of a later job. The jobs after it are given to a new pool.
    """
    if workers == 0 or current_process().daemon:  # A daemon may start no processes.
        yield from map(task, jobs)
        return
    from loky import BrokenProcessPool, ProcessPoolExecutor

    jobs, ahead = iter(jobs), deque[Job]()
    while True:
        futures: deque[Any] = deque()
        with ProcessPoolExecutor(workers, initializer=partial(_start, os.getpid()), env=ENVIRONMENT) as pool:
            try:
                while True:
                    ahead.extend(islice(jobs, JOBS_AHEAD_PER_WORKER * workers + 1 - len(ahead)))
                    if not ahead:
                        return
                    try:
                        futures.extend(pool.submit(task, job) for job in islice(ahead, len(futures), None))
                    except BrokenProcessPool:
                        if not futures:  # Otherwise the results from before the crash come first.
                            raise
                    result = futures.popleft().result()
                    ahead.popleft()
                    yield result
            except BrokenProcessPool:
                ahead.popleft()
        yield Crash()


def isolated(task: Callable[[Job], Result], job: Job) -> Result | Crash:
    """Run native code that may crash on a damaged file in a process that can be spared."""
    (result,) = ordered_map(task, [job], workers=0 if _is_worker else 1)
    return result


def _start(parent: int) -> None:
    """A worker keeps what libraries print off the user's terminal, and ends when its parent is killed."""
    global _is_worker
    _is_worker = True
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os._exit(1)

    if os.name == "posix":  # Windows keeps the number of a parent that has died.
        threading.Thread(target=watch, daemon=True).start()


def decode_chunks(decoder: Decoder, chunks: Iterable[Sequence[Any]], workers: int) -> Iterator[list[Decoded]]:
    """For each chunk, each sample's array or its fault. `decoder` must come from a module without PyTorch."""
    task = partial(_decode_chunk, decoder)
    sent, expected = tee(chunks)
    for result, chunk in zip(ordered_map(task, sent, workers), expected, strict=True):
        if not isinstance(result, Crash):
            yield result
            continue
        singles = ordered_map(task, [[sample] for sample in chunk], workers=1)
        yield [
            damaged(sample, "its decoder died on it") if isinstance(one, Crash) else one[0]
            for sample, one in zip(chunk, singles, strict=True)
        ]


def in_chunks(samples: Sequence[Any], size: int) -> Iterator[Sequence[Any]]:
    return (samples[start : start + size] for start in range(0, len(samples), size))


def thinned(samples: Sequence[Any], count: int) -> Sequence[Any]:
    """At most `count` of `samples`, evenly spaced."""
    return samples[:: -(-len(samples) // count)]


def with_skip_advice(fault: InputError) -> InputError:
    return InputError(f"{fault} To leave such files out, use --set dataset.skip_bad=true.")


def _decode_chunk(decoder: Decoder, chunk: Sequence[Any]) -> list[Decoded]:
    results: list[Decoded] = []
    for sample in chunk:
        try:
            results.append(decoder(sample))
        except InputError as fault:
            results.append(InputError(str(fault)))  # Without the traceback, which holds the file's content.
    return results
