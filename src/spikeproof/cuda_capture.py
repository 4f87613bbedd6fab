"""Capturing work on a GPU as CUDA graphs, which launch all its kernels in one call.

A replay runs no Python. It reads and writes the very tensors that the capture did, so whoever captures keeps
those alive, and copies each new input into them.
"""

import gc
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch.cuda import CUDAGraph


class Recorder:
    """Captures on one stream, since a backward pass runs on the stream that its forward pass ran on."""

    def __init__(self, device: torch.device) -> None:
        # An earlier run's graph, if freed in the middle of a capture, would spoil it.
        gc.collect()
        self._device, self._stream, self._graphs = device, torch.cuda.Stream(device), list[CUDAGraph]()

    @contextmanager
    def capturing(
        self, generators: Iterable[torch.Generator] = (), after: CUDAGraph | None = None
    ) -> Iterator[CUDAGraph]:
        """The block's kernels are recorded and not run. A replay draws from where the `generators` then stand.

        A graph that is only ever replayed `after` another one shares its memory.
        """
        pool = None if after is None else after.pool()
        # This makes the stream's device current, and puts the caller's stream back even if the capture fails.
        with torch.cuda.stream(self._stream):
            self._graphs.append(graph := torch.cuda.CUDAGraph())
            # From 2.14 on, PyTorch registers each generator when it draws, and this call only warns.
            for generator in generators if torch.__version__ < "2.14.0a0" else ():
                graph.register_generator_state(generator)
            with (
                torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local"),
                _never_waiting(),
            ):
                yield graph
        # A capture resets the generators on its own stream, which could else follow the first replay's seeding.
        torch.cuda.synchronize(self._device)

    def release(self) -> None:
        """Free every graph. One cannot go alone, since it takes the stream's cuBLAS workspace with it."""
        while self._graphs:
            self._graphs.pop().reset()


@contextmanager
def _never_waiting() -> Iterator[None]:
    """A wait for the device then fails in PyTorch. CUDA's own refusal can leave the process unfit to go on."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(before)
