"""The compiled loops of `peaks`, each for one sample. They take a `BLOCK` of channels at a time.

A place is a pixel of the core's map, and an arrival is what one address sends to one place in one frame. Peaks,
their times and their gradients are [blocks, 2 · places, BLOCK], with the lower ends first.
"""

from collections.abc import Callable
from contextlib import suppress

import numba
import numpy as np

from spikeproof.nn.kernels.lanes import WIDTH, Lanes, full, if_at_least, if_below, magnitude, multiply_add
from spikeproof.nn.kernels.memory import load, store
from spikeproof.nn.kernels.sweeps import FLOAT, inlined

BLOCK = 4 * WIDTH
_ROW = (0, WIDTH, 2 * WIDTH, 3 * WIDTH), (WIDTH, WIDTH, WIDTH, WIDTH)
_NEVER = -1e9  # The time of a peak if the charge stays below zero.


def _compiled(loop: Callable) -> Callable:
    kernel = numba.njit(loop, nogil=True, error_model="numpy")
    with suppress(RuntimeError):  # No folder can be written.
        kernel.enable_caching()
    return kernel


@inlined
def _get(address: int, row: int) -> Lanes:
    return load(FLOAT, address, row * BLOCK, _ROW)


@inlined
def _put(address: int, row: int, value: Lanes) -> None:
    store(FLOAT, address, row * BLOCK, _ROW, value)


@inlined
def _choose(a: Lanes, b: Lanes, at_least: Lanes, below: Lanes) -> Lanes:
    return if_at_least(a, b, at_least) + if_below(a, b, below)


@inlined
def _sum_at(sums: int, time: float, steps: int) -> Lanes:
    """A sum over the frames up to `time`, which may lie between two. Row 0 holds the sum before the first."""
    rows = min(max(time + 1, 0), steps)
    row = int(rows)
    earlier = _get(sums, row)
    return earlier if row == rows else multiply_add(_get(sums, row + 1) - earlier, rows - row, earlier)


@inlined
def _share(time: Lanes, frame: float) -> Lanes:
    """How much of that frame is in `_sum_at(time)`."""
    share = time - (frame - 1)
    return _choose(share, 1.0, 1.0, if_at_least(share, 0.0, share))


@_compiled
def list_arrivals(
    frames: np.ndarray, starts: np.ndarray, places: np.ndarray, taps: np.ndarray, size: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The tap and the count of each arrival, by place and then by frame, and where each [frame, place] begins."""
    steps, addresses = frames.shape
    # Indices are unsigned, since numba checks every other one for a minus sign.
    one, active = np.uint32(1), np.empty(addresses + 1, np.uint32)
    frames_in_use = np.zeros(addresses, np.uint32)
    for step in range(steps):
        for address in range(addresses):
            frames_in_use[address] += frames[step, address] != 0
    firsts = np.zeros((steps + 1, size), np.uint32)
    for address in range(addresses):
        for synapse in range(starts[address], starts[address + 1]):
            firsts[steps, places[synapse]] += frames_in_use[address]
    total = 0
    for place in range(size):
        firsts[0, place] = total
        total += firsts[steps, place]
    arriving, counts = np.empty(total, np.uint32), np.empty(total, np.float32)
    for step in range(steps):
        frame, free, found = frames[step], firsts[step + 1], np.uint32(0)
        for place in range(size):
            free[place] = firsts[step, place]
        for address in range(addresses):
            active[found] = address  # It is overwritten if it has no event, which spares a branch.
            found += np.uint32(frame[address] != 0)
        for source in active[:found]:
            for synapse in range(starts[source], starts[source + one]):
                arrival = free[places[synapse]]
                arriving[arrival], counts[arrival] = taps[synapse], frame[source]
                free[places[synapse]] = arrival + one
    return firsts, arriving, counts


@_compiled
def find_peaks(
    firsts: np.ndarray,
    taps: np.ndarray,
    counts: np.ndarray,
    weights: np.ndarray,
    slack: float,
    jitter: float,
    peaks: np.ndarray,
    times: np.ndarray,
    sums: np.ndarray,
) -> None:
    """`sums` [2, T + 1, BLOCK] starts at zero, and is room for one place's excitation and inhibition so far."""
    steps, places = len(firsts) - 1, firsts.shape[1]
    up, down = sums[0].ctypes.data, sums[1].ctypes.data
    for block in range(len(weights)):
        rows, peak, time = weights[block].ctypes.data, peaks[block].ctypes.data, times[block].ctypes.data
        for place in range(places):
            net = gross = full(0.0)
            for step in range(steps):
                for arrival in range(firsts[step, place], firsts[step + 1, place]):
                    weight = _get(rows, taps[arrival])
                    net = multiply_add(weight, counts[arrival], net)
                    gross = multiply_add(magnitude(weight), counts[arrival], gross)
                _put(up, step + 1, 0.5 * (gross + net))
                _put(down, step + 1, 0.5 * (gross - net))
            for row in (place, places + place):
                highest, when = full(0.0), full(_NEVER)
                for step in range(steps):
                    if row == place:  # By the end, all excitation has come.
                        excited, inhibited = step - jitter * (step < steps - 1), step + jitter
                    else:
                        excited, inhibited = step + jitter, step - jitter - slack
                    charge = _sum_at(up, excited, steps) - _sum_at(down, inhibited, steps)
                    when = _choose(charge, highest, step, when)
                    highest = _choose(charge, highest, charge, highest)
                _put(peak, row, highest)
                _put(time, row, when)


@_compiled
def add_gradient(
    firsts: np.ndarray,
    taps: np.ndarray,
    counts: np.ndarray,
    weights: np.ndarray,
    slack: float,
    jitter: float,
    of_peaks: np.ndarray,
    times: np.ndarray,
    of_weights: np.ndarray,
) -> None:
    """A weight's gradient is the number of its events that had come by the time of the peak."""
    steps, places = len(firsts) - 1, firsts.shape[1]
    for block in range(len(weights)):
        rows, of_rows = weights[block].ctypes.data, of_weights[block].ctypes.data
        of_peak, time = of_peaks[block].ctypes.data, times[block].ctypes.data
        for place in range(places):
            of_low, low = _get(of_peak, place), _get(time, place)
            of_high, high = _get(of_peak, places + place), _get(time, places + place)
            low_excited = low - if_below(low, steps - 1, jitter)
            for step in range(steps):
                first, end = firsts[step, place], firsts[step + 1, place]
                if first == end:
                    continue
                of_up = of_low * _share(low_excited, step) + of_high * _share(high, step - jitter)
                of_down = of_low * _share(low, step - jitter) + of_high * _share(high, step + jitter + slack)
                for arrival in range(first, end):
                    tap = taps[arrival]
                    slope = _choose(_get(rows, tap), 0.0, of_up, of_down)
                    _put(of_rows, tap, multiply_add(slope, counts[arrival], _get(of_rows, tap)))
