"""Running cores event by event, on whole numbers."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from spikeproof.errors import InputError
from spikeproof.graph.chip.core import Core, Shape
from spikeproof.graph.layers import Pair
from spikeproof.nn.step import HIGHEST

# For one sample, into or out of one core.
MOST_EVENTS = 1 << 25


class Stream(NamedTuple):
    """Events in the order in which they arrive: the flat address of each, and the frame that it belongs to."""

    addresses: np.ndarray
    frames: np.ndarray

    @staticmethod
    def of(counts: np.ndarray) -> "Stream":
        """The events of `counts` [T, ...]. Frames have lost the order within them, so it is a fixed shuffle."""
        if counts.sum() > MOST_EVENTS:
            raise InputError(f"A sample has {counts.sum():,.0f} events, and the limit is {MOST_EVENTS:,}.")
        places = np.flatnonzero(counts)
        places = np.random.default_rng(0).permutation(places.repeat(counts.ravel()[places].astype(np.int64)))
        frames, addresses = np.divmod(places, counts[0].size)
        order = np.argsort(frames, kind="stable")
        return Stream(addresses[order], frames[order])

    def sorted_by(self, priority: np.ndarray) -> "Stream":
        """Within each frame, the events with the highest `priority` [T, addresses] come first."""
        order = np.lexsort((-priority[self.frames, self.addresses], self.frames))
        return Stream(self.addresses[order], self.frames[order])

    def counts(self, frames: int, addresses: int) -> np.ndarray:
        flat = np.bincount(self.frames * addresses + self.addresses, minlength=frames * addresses)
        return flat.reshape(frames, addresses)


class Synapses(NamedTuple):
    """Those from `starts[a]` to `starts[a + 1]` lead from the pooled address a to one of `size` places in the map.

    A tap is a place in the kernel. Every channel has the same synapses.
    """

    starts: np.ndarray
    places: np.ndarray
    taps: np.ndarray
    size: int

    @staticmethod
    def of(core: Core) -> "Synapses":
        return _synapses(core.pooled, core.weight.shape[2:], core.padding, core.stride)


@functools.lru_cache(16)
def _synapses(shape: Shape, kernel: Pair, padding: Pair, stride: Pair) -> Synapses:
    # Numbered from one, so that zero is the padding.
    numbers = torch.arange(1, math.prod(shape) + 1, dtype=torch.float64).view(1, *shape)
    windows = F.unfold(numbers, kernel, padding=padding, stride=stride)[0].long().numpy()
    taps, places = windows.nonzero()
    order = np.argsort(windows[taps, places], kind="stable")
    taps, places = taps[order], places[order]
    starts = np.searchsorted(windows[taps, places], np.arange(1, numbers.numel() + 2))
    return Synapses(
        starts.astype(np.uint32), places.astype(np.uint32), taps.astype(np.uint32), windows.shape[1]
    )


class RunningCore:
    """A core with the table of its synapses. Calling it takes a `Stream` from rest, and gives its spikes."""

    def __init__(self, core: Core) -> None:
        self.core, self.size = core, math.prod(core.neurons)
        self._weights = core.weight.detach().flatten(1).T.contiguous().to("cpu", torch.int32).numpy()
        starts, self._places, self._taps, _ = Synapses.of(core)
        # Addresses are numbered from one, so that zero, which has no synapses, is what pooling leaves over.
        self._starts = np.insert(starts, 0, 0)
        numbers = torch.arange(1, math.prod(core.pooled) + 1).view(core.pooled)
        spread = numbers.repeat_interleave(core.pool, 1).repeat_interleave(core.pool, 2)
        left_over = (0, core.inputs[2] - spread.shape[2], 0, core.inputs[1] - spread.shape[1])
        self._sources = F.pad(spread, left_over).flatten().numpy()

    def __call__(self, stream: Stream) -> Stream:
        core, room = self.core, 4 * len(stream.addresses) + 1024
        tables = self._sources[stream.addresses], self._starts, self._places, self._taps, self._weights
        while True:
            membranes = np.zeros((self.size // len(core.weight), len(core.weight)), np.int32)
            fired, causes = np.empty((2, room), np.int64)
            count = _compiled()(
                *tables, membranes, int(core.threshold), int(core.floor), core.hard_reset, fired, causes
            )
            if count <= room:
                return Stream(fired[:count], stream.frames[causes[:count]])
            if count > MOST_EVENTS:
                raise InputError(
                    f"{core.name} fires {count:,} spikes for one sample, and the limit is {MOST_EVENTS:,}."
                )
            room = count


def _take_events(
    sources: np.ndarray,
    starts: np.ndarray,
    places: np.ndarray,
    taps: np.ndarray,
    weights: np.ndarray,
    membranes: np.ndarray,
    threshold: int,
    floor: int,
    hard_reset: bool,
    fired: np.ndarray,
    causes: np.ndarray,
) -> int:
    """The number of spikes. As far as there is room, `fired` gets their neurons and `causes` their events."""
    count, (positions, channels) = 0, membranes.shape
    for event, source in enumerate(sources):
        for synapse in range(starts[source], starts[source + 1]):
            row, added, peak = membranes[places[synapse]], weights[taps[synapse]], floor
            # Most events fire nothing, and without a branch this loop runs on vectors.
            for channel in range(channels):
                row[channel] = min(max(row[channel] + added[channel], floor), HIGHEST)
                peak = max(peak, row[channel])
            for channel in range(channels if peak >= threshold else 0):
                if row[channel] >= threshold:
                    row[channel] = 0 if hard_reset else row[channel] - threshold
                    if count < len(fired):
                        fired[count], causes[count] = channel * positions + places[synapse], event
                    count += 1
    return count


@functools.cache
def _compiled() -> Callable[..., int]:
    import numba

    return numba.njit(_take_events, nogil=True)
