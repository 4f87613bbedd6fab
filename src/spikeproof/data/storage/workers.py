"""A pool of worker processes for decoding.

multiprocessing will not do. A forked child dies in a numba kernel, and a spawned one runs the user's script
again, PyTorch import included. These workers are fresh interpreters that import only what their task needs,
and they end when their parent does. The pickles travel only through the pipes between the two.
"""

import os
import pickle
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any, TypeVar

Job = TypeVar("Job")
Result = TypeVar("Result")

MAX_DEFAULT_WORKERS = 16
JOBS_AHEAD_PER_WORKER = 2
_START = "import sys; sys.path[:] = sys.argv[1:]; from spikeproof.data.storage.workers import serve; serve()"
_serving = False


@dataclass(frozen=True)
class Crash:
    """What stands for the result of a job whose process died."""

    status: int


def default_workers() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)), MAX_DEFAULT_WORKERS))


def ordered_map(task: Callable[[Job], Result], jobs: Iterable[Job], workers: int) -> Iterator[Result | Crash]:
    """`map(task, jobs)`, a bounded number of jobs ahead of the consumer. A task's error is raised here."""
    if workers == 0:
        yield from map(task, jobs)
        return
    crew = [_Worker() for _ in range(workers)]
    idle: SimpleQueue[_Worker] = SimpleQueue()
    for worker in crew:
        idle.put(worker)

    def run(job: Job) -> Result | Crash:
        worker = idle.get()
        try:
            return worker.call(task, job)
        finally:
            idle.put(worker)

    threads = ThreadPoolExecutor(workers)
    pending: deque[Future[Result | Crash]] = deque()
    try:
        for job in jobs:
            pending.append(threads.submit(run, job))
            if len(pending) > JOBS_AHEAD_PER_WORKER * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        threads.shutdown(cancel_futures=True)
        for worker in crew:
            worker.stop()


def isolated(task: Callable[[Job], Result], job: Job) -> Result | Crash:
    """Run native code that may crash on a damaged file in a process that can be spared."""
    (result,) = ordered_map(task, [job], workers=0 if _serving else 1)
    return result


class _Worker:
    """One process, started at its first job and again after a crash."""

    def __init__(self) -> None:
        self.process: Any = None

    def call(self, task: Callable[[Job], Result], job: Job) -> Result | Crash:
        self.process = self.process or subprocess.Popen(
            [sys.executable, "-c", _START, *map(str, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={**os.environ, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
        )
        try:
            _send((task, job), self.process.stdin)
            result, error = pickle.load(self.process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(timeout=5)  # For its own exit status, rather than that of the kill.
            return Crash(self.stop())
        if error is not None:
            raise error
        return result

    def stop(self) -> int:
        process, self.process = self.process, None
        if process is None:
            return 0
        process.kill()
        with suppress(OSError):
            process.stdin.close()
        process.stdout.close()
        return process.wait()


def serve() -> None:
    """A worker's life: answer jobs until the parent closes the pipe."""
    global _serving
    _serving = True
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Whatever a library prints must stay out of the replies.
    while requests.peek(1):
        try:
            task, job = pickle.load(requests)
            result = task(job)
        except Exception as error:
            _send((None, error), replies)
        else:
            _send((result, None), replies)


def _send(message: object, pipe: Any) -> None:
    pickle.dump(message, pipe, pickle.HIGHEST_PROTOCOL)
    pipe.flush()
