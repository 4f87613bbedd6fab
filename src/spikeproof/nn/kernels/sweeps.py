"""The CPU kernels: what each thread does with its share of a tensor [T, ..., C].

Neurons are taken a window at a time: four pixels, which are a 2×2 square when pooling. One register's
worth of a window's channels goes through all T steps at once, so membranes never travel to main memory.
Threads take chunks of windows from a shared counter. The chunks depend on the shape alone and each has its
own partial sums, so no result depends on the threads.
"""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from numba.extending import register_jitable

from spikeproof.nn.adaptive import DEVIATIONS, FLOOR, UPDATE_RATE
from spikeproof.nn.kernels.dynamics import ARCTAN, ASSG, RAMP, SIGMOID, TRIANGLE
from spikeproof.nn.kernels.lanes import (
    WIDTH,
    Lanes,
    full,
    if_at_least,
    if_below,
    magnitude,
    multiply_add,
    power_of_two,
    sum_of_quarters,
)
from spikeproof.nn.kernels.memory import (
    array_at,
    clear,
    copied,
    fetch_ahead,
    lanes_at,
    load,
    store,
    take_ticket,
)

Job: TypeAlias = Any  # a record of `job_type`
Tile: TypeAlias = Any  # see memory.py

_ADDRESSES = (
    "x",
    "out",
    "upstream",
    "scale",
    "shift",
    "jitter",
    "centre",
    "means",
    "deviations",
    "sums",
    "scratch",
)
_STRIDES = ("step_size", "x_stride", "out_stride", "upstream_stride")
_COUNTS = (
    "next_thread",
    "next_chunk",
    "chunks",
    "windows",
    "steps",
    "height",
    "width",
    "channels",
    "surrogate",
)
FLOAT, BFLOAT = np.float32(0), np.uint16(0)
SCRATCH_PER_STEP = 32 * WIDTH  # bytes, for two `Lanes`
# A core fetches ahead within a page, and so takes lines from any other that writes there.
PAGE = 4096
_WHOLE = (WIDTH,) * 4
inlined = register_jitable(forceinline=True, error_model="numpy")


def job_type(element: type, *more_integers: str) -> np.dtype:
    """A kernel's arguments. `element` is how x, out and upstream are stored: float32, or uint16 for bfloat16."""
    return np.dtype(
        [(name, np.int64) for name in _ADDRESSES + _STRIDES + _COUNTS + more_integers]
        + [(name, np.float32) for name in ("leak", "threshold", "start", "setting")]
        + [(name, np.bool_) for name in ("pooled", "hard_reset", "detach_reset", "detach_membrane")]
        + [(name, np.bool_) for name in ("coarse_jitter", "coarse_means")]  # Whether those are bfloat16.
        + [("element", element)],
        align=True,
    )


@inlined
def _in_line(job: Job, window: int) -> Tile:
    """Four pixels that follow each other, with all their channels, cut off at the end of the step."""
    gap, a = job.channels, 4 * window * job.channels
    b, c, d, end = a + gap, a + 2 * gap, a + 3 * gap, job.step_size
    return (a, b, c, d), (min(gap, end - a), min(gap, end - b), min(gap, end - c), min(gap, end - d))


@inlined
def _same(at: int, count: int) -> Tile:
    """One pixel, in all four registers."""
    return (at, at, at, at), (count, count, count, count)


@inlined
def _locate(job: Job, window: int) -> tuple[Tile, Tile]:
    """Where a window's neurons lie, and where their outputs. One that hangs over an odd edge has none."""
    if not job.pooled:
        return _in_line(job, window), _in_line(job, window)
    line, column = divmod(window, (job.width + 1) // 2)
    sample, row = divmod(line, (job.height + 1) // 2)
    gap, right, lower = job.channels, 2 * column + 1 < job.width, 2 * row + 1 < job.height
    a = ((sample * job.height + 2 * row) * job.width + 2 * column) * gap
    c = a + job.width * gap
    pixels = (a, a + gap, c, c + gap), (gap, gap * right, gap * lower, gap * (right & lower))
    return pixels, _same(((sample * (job.height // 2) + row) * (job.width // 2) + column) * gap, pixels[1][3])


@inlined
def _tile(pixels: Tile, first: int) -> Tile:
    """One register's worth of these pixels' channels, from channel `first` on."""
    (a, b, c, d), (i, j, k, m) = pixels
    counts = min(WIDTH, i - first), min(WIDTH, j - first), min(WIDTH, k - first), min(WIDTH, m - first)
    return (a + first, b + first, c + first, d + first), counts


@inlined
def read(element: Any, address: int, first: int, tile: Tile) -> Lanes:
    fetch_ahead(element, address, first, tile)
    return load(element, address, first, tile)


@inlined
def _write(job: Job, step: int, tile: Tile, value: Lanes) -> None:
    fetch_ahead(job.element, job.out, step * job.out_stride, tile)
    store(job.element, job.out, step * job.out_stride, tile, value)


@inlined
def add_sums(job: Job, channels: Tile, first: Lanes, second: Lanes) -> None:
    store(FLOAT, job.sums, 0, channels, load(FLOAT, job.sums, 0, channels) + sum_of_quarters(first))
    at = job.channels
    store(FLOAT, job.sums, at, channels, load(FLOAT, job.sums, at, channels) + sum_of_quarters(second))


@inlined
def _start(job: Job, tile: Tile) -> Lanes:
    if job.coarse_jitter:
        return job.start + read(BFLOAT, job.jitter, 0, tile)
    return job.start + read(FLOAT, job.jitter, 0, tile) if job.jitter else full(job.start)


@inlined
def _carry(job: Job, membrane: Lanes) -> Lanes:
    """What `LIF` hands to the next step: the membrane, reset and leaked."""
    removed = membrane if job.hard_reset else full(job.threshold)
    return job.leak * (membrane - if_at_least(membrane, job.threshold, removed))


@inlined
def _statistics(job: Job, at: int, tile: Tile) -> tuple[Lanes, Lanes]:
    """ASSG's mean and deviation."""
    if job.coarse_means:
        return read(BFLOAT, job.means, at, tile), read(BFLOAT, job.deviations, at, tile)
    return read(FLOAT, job.means, at, tile), read(FLOAT, job.deviations, at, tile)


@inlined
def _track(job: Job, distance: Lanes, step: int, tile: Tile) -> None:
    """`DistanceStatistics.update`."""
    at, size = step * job.step_size, magnitude(distance)
    mean, deviation = _statistics(job, at, tile)
    mean = multiply_add(UPDATE_RATE, size - mean, mean)
    deviation = multiply_add(UPDATE_RATE, magnitude(size - mean) - deviation, deviation)
    for address, value in ((job.means, mean), (job.deviations, deviation)):
        if job.coarse_means:
            store(BFLOAT, address, at, tile, value)
        else:
            store(FLOAT, address, at, tile, value)


@inlined
def _decay(x: Lanes) -> Lanes:
    """exp(−x) for x ≥ 0, as 2^k·exp(r) with |r| ≤ ln(2)/2."""
    rounded = multiply_add(x, -1 / math.log(2), 1.5 * 2**23)
    r = multiply_add(1.5 * 2**23 - rounded, math.log(2), 0.0 - x)
    series = full(1 / 120)
    for coefficient in (1 / 24, 1 / 6, 1 / 2, 1.0, 1.0):
        series = multiply_add(series, r, coefficient)
    return if_below(x, 87.0, series * power_of_two(rounded))


@inlined
def _slope(job: Job, distance: Lanes, step: int, tile: Tile) -> Lanes:
    """The shapes of `nn/surrogates.py`."""
    setting = job.setting
    if job.surrogate == TRIANGLE:
        size = magnitude(distance)
        return if_below(size, setting, (setting - size) * (1.0 / (setting * setting)))
    if job.surrogate == SIGMOID:
        tail = _decay(setting * magnitude(distance))
        return setting * tail / ((1.0 + tail) * (1.0 + tail))
    if job.surrogate == ARCTAN or job.surrogate == ASSG:
        # ASSG's sharpness is ω/reach. Multiplied out, the slope still needs only one division.
        reach, at = full(1.0), step * job.step_size
        if job.surrogate == ASSG:
            mean, deviation = _statistics(job, at, tile)
            reach = mean + DEVIATIONS * deviation + FLOOR
        scaled = math.pi / 2 * setting * distance
        return setting / 2.0 * reach / (reach * reach + scaled * scaled)
    return if_below(magnitude(distance), setting / 2.0, 1.0 / setting)


@inlined
def _step_back(job: Job, membrane: Lanes, slope: Lanes, upstream: Lanes, later: Lanes) -> Lanes:
    """∂L/∂u[t] from ∂L/∂s[t] and ∂L/∂u[t+1] (STOD, Eq. 10)."""
    if job.detach_membrane:
        return upstream * slope
    later = job.leak * later
    if not job.detach_reset:
        upstream = upstream - (membrane if job.hard_reset else full(job.threshold)) * later
    return multiply_add(
        upstream, slope, if_below(membrane, job.threshold, later) if job.hard_reset else later
    )


@inlined
def _ramp(job: Job, membrane: Lanes) -> Lanes:
    inside = if_below(membrane, job.threshold, if_below(0.0, membrane, membrane))
    return inside + if_at_least(membrane, job.threshold, job.threshold)


@inlined
def _fire(job: Job, tile: Tile, out_tile: Tile, channels: Tile) -> None:
    """out = pool(LIF(scale·x + shift)). Updates ASSG's statistics if they are given."""
    scale, shift = load(FLOAT, job.scale, 0, channels), load(FLOAT, job.shift, 0, channels)
    carried = _start(job, tile)
    for step in range(job.steps):
        membrane = carried + multiply_add(read(job.element, job.x, step * job.x_stride, tile), scale, shift)
        carried = _carry(job, membrane)
        if job.means:
            _track(job, membrane - job.threshold, step, tile)
        spikes = _ramp(job, membrane) if job.surrogate == RAMP else if_at_least(membrane, job.threshold, 1.0)
        _write(job, step, out_tile, 0.25 * sum_of_quarters(spikes) if job.pooled else spikes)


@inlined
def _fire_backward(job: Job, tile: Tile, out_tile: Tile, channels: Tile) -> None:
    """out = scale·g for the currents' gradient g; Σg and Σg·(x − centre). Computes the membranes again."""
    scale, shift = load(FLOAT, job.scale, 0, channels), load(FLOAT, job.shift, 0, channels)
    membranes, carried = lanes_at(job.scratch), _start(job, tile)
    for step in range(job.steps):
        membrane = carried + multiply_add(read(job.element, job.x, step * job.x_stride, tile), scale, shift)
        membranes[step], carried = membrane, _carry(job, membrane)
    centre = load(FLOAT, job.centre, 0, channels) if job.sums else full(0.0)
    gradient = total = product = full(0.0)
    for step in range(job.steps - 1, -1, -1):
        membrane, upstream = (
            membranes[step],
            read(job.element, job.upstream, step * job.upstream_stride, out_tile),
        )
        if job.surrogate == RAMP:
            slope = if_below(0.0, membrane, if_below(membrane, job.threshold, 1.0))
        else:
            slope = _slope(job, membrane - job.threshold, step, tile)
        gradient = _step_back(job, membrane, slope, upstream * (0.25 if job.pooled else 1.0), gradient)
        total = total + gradient
        if job.sums:
            product = multiply_add(
                gradient, load(job.element, job.x, step * job.x_stride, tile) - centre, product
            )
        # Where one x served all steps, it gets the sum of their gradients.
        if job.out_stride or step == 0:
            _write(job, step, tile, scale * (gradient if job.out_stride else total))
    if job.sums:
        add_sums(job, channels, total, product)


@inlined
def _moments(job: Job, tile: Tile, out_tile: Tile, channels: Tile) -> None:
    """Σ(x − centre) and Σ(x − centre)² for each channel."""
    offset = read(job.element, job.x, 0, tile) - load(FLOAT, job.centre, 0, (channels[0], tile[1]))
    add_sums(job, channels, offset, offset * offset)


@inlined
def _add_affine(job: Job, tile: Tile, out_tile: Tile, channels: Tile) -> None:
    """out += scale·x + shift."""
    scale, shift = load(FLOAT, job.scale, 0, channels), load(FLOAT, job.shift, 0, channels)
    change = multiply_add(read(job.element, job.x, 0, tile), scale, shift)
    store(job.element, job.out, 0, tile, read(job.element, job.out, 0, tile) + change)


@inlined
def scratch_size(steps: int, channels: int) -> int:
    """A thread's bytes: its membranes, and then the sums of the chunk at hand."""
    return -(-(steps * SCRATCH_PER_STEP + 8 * channels) // PAGE) * PAGE


def over_tiles(visit: Callable[[Job, Tile, Tile, Tile], None]) -> Callable[[Job], None]:
    """What one thread runs: `visit` on every tile of each chunk that it can get."""

    def sweep(shared: Job) -> None:
        job = copied(shared)
        job.scratch += take_ticket(job.next_thread) * scratch_size(job.steps, job.channels)
        job.sums = job.scratch + job.steps * SCRATCH_PER_STEP if job.sums else 0
        chunk, summed = take_ticket(job.next_chunk), 2 * job.channels if job.sums else 0
        while chunk < job.chunks:
            clear(job.sums, 4 * summed)
            for window in range(chunk * job.windows // job.chunks, (chunk + 1) * job.windows // job.chunks):
                pixels, outputs = _locate(job, window)
                # The compiler makes far shorter code of a tile that it knows to be whole.
                whole = max(pixels[1][3], 0) // WIDTH * WIDTH
                for first in range(0, whole, WIDTH):
                    tile, channels = (_tile(pixels, first)[0], _WHOLE), _same(first, WIDTH)
                    if job.pooled:
                        visit(job, tile, _same(outputs[0][0] + first, WIDTH), channels)
                    else:
                        visit(job, tile, tile, channels)
                for first in range(whole, job.channels, WIDTH):
                    channels = _same(first, min(WIDTH, job.channels - first))
                    visit(job, _tile(pixels, first), _tile(outputs, first), channels)
            for at in range(summed):
                array_at(FLOAT, shared.sums)[chunk * summed + at] = array_at(FLOAT, job.sums)[at]
            chunk = take_ticket(job.next_chunk)

    sweep.__name__ = visit.__name__
    return sweep


forward, backward, moments, add_affine = map(over_tiles, (_fire, _fire_backward, _moments, _add_affine))
