"""The CPU kernels for bounds on spikes. They share the tiles and threads of `sweeps`.

x and radius are the centre and radius of the current, before a scale and a shift that make the threshold 1.
A stride of zero says that they are the same at every step.
"""

import numpy as np

from spikeproof.nn.kernels import sweeps
from spikeproof.nn.kernels.lanes import WIDTH, Lanes, full, if_at_least, if_below, magnitude, multiply_add
from spikeproof.nn.kernels.memory import lanes_at, load, store
from spikeproof.nn.kernels.sweeps import FLOAT, Job, Tile, inlined

_ADDRESSES = ("radius", "out_radius", "upstream_radius", "leaks", "of_leaks", "edges")
_SHARED = sweeps.job_type(np.float32, *_ADDRESSES, "levels", "summed", "joined")
_NUMBERS = ("initial", "most", "hard", "late", "synapse", "below", "above")
JOB_TYPE = np.dtype(
    [(name, _SHARED[name]) for name in _SHARED.names or ()] + [(name, np.float32) for name in _NUMBERS],
    align=True,
)
_WHOLE = 1.5 * 2**23  # Adding it rounds a float32 to a whole number.
_ONE_REGISTER = (0, 0, 0, 0), (WIDTH, WIDTH, WIDTH, WIDTH)


@inlined
def _least(a: Lanes, b: Lanes) -> Lanes:
    return if_below(a, b, a) + if_at_least(a, b, b)


@inlined
def _greatest(a: Lanes, b: Lanes) -> Lanes:
    return if_below(a, b, b) + if_at_least(a, b, a)


@inlined
def _between(x: Lanes, low: float, high: float) -> Lanes:
    return if_below(low, x, if_below(x, high, 1.0))


@inlined
def _spikes(job: Job, membrane: Lanes) -> Lanes:
    if job.most == 1:
        return if_at_least(membrane, 1.0, 1.0)
    nearest = (membrane + _WHOLE) - _WHOLE
    return if_at_least(membrane, 1.0, _least(nearest - if_below(membrane, nearest, 1.0), full(job.most)))


@inlined
def _reset(job: Job, membrane: Lanes, spikes: Lanes) -> Lanes:
    return membrane - spikes * (job.hard * membrane + (1 - job.hard - job.late))


@inlined
def _carried(job: Job, leak: Lanes, membrane: Lanes, spikes: Lanes) -> Lanes:
    return leak * _reset(job, membrane, spikes) - job.late * spikes


@inlined
def _ends(job: Job, step: int, tile: Tile, scale: Lanes, shift: Lanes) -> tuple[Lanes, Lanes]:
    """The least and the most current. Where x is `summed` over time, they are the changes of its two ends."""
    at = step * job.x_stride
    centre, radius = sweeps.read(FLOAT, job.x, at, tile), sweeps.read(FLOAT, job.radius, at, tile)
    if job.summed and step:
        centre = centre - load(FLOAT, job.x, at - job.x_stride, tile)
        radius = radius - load(FLOAT, job.radius, at - job.x_stride, tile)
    centre, radius = multiply_add(centre, scale, shift), radius * magnitude(scale)
    return centre - radius, centre + radius


@inlined
def _put(job: Job, step: int, tile: Tile, fewest: Lanes, most: Lanes) -> None:
    store(FLOAT, job.out, step * job.step_size, tile, 0.5 * (most + fewest))
    store(FLOAT, job.out_radius, step * job.step_size, tile, 0.5 * (most - fewest))


@inlined
def _upstream(job: Job, step: int, tile: Tile) -> tuple[Lanes, Lanes]:
    """The gradients of the lower end and of the upper."""
    of_centre = sweeps.read(FLOAT, job.upstream, step * job.step_size, tile)
    of_radius = sweeps.read(FLOAT, job.upstream_radius, step * job.step_size, tile)
    return 0.5 * (of_centre - of_radius), 0.5 * (of_centre + of_radius)


@inlined
def _hand_back(job: Job, at: int, tile: Tile, scale: Lanes, of_centre: Lanes, of_radius: Lanes) -> Lanes:
    """Store the gradients of x and radius, and give that of the scale."""
    store(FLOAT, job.out, at, tile, scale * of_centre)
    store(FLOAT, job.out_radius, at, tile, magnitude(scale) * of_radius)
    sign = if_below(0.0, scale, 1.0) - if_below(scale, 0.0, 1.0)
    return of_centre * load(FLOAT, job.x, at, tile) + sign * of_radius * load(FLOAT, job.radius, at, tile)


@inlined
def _run(job: Job, tile: Tile, channels: Tile, forward: bool) -> None:
    """Two runs, whose counts are put out; or if they are `joined` after each step, their spikes."""
    scale, shift = load(FLOAT, job.scale, 0, channels), load(FLOAT, job.shift, 0, channels)
    leak = load(FLOAT, job.leaks, 0, channels)
    membranes = lanes_at(job.scratch)
    low = high = leak * job.initial
    least = greatest = fewest_so_far = most_so_far = full(0.0)
    for step in range(job.steps):
        lower, upper = _ends(job, step, tile, scale, shift)
        least, greatest = job.synapse * least + lower, job.synapse * greatest + upper
        low, high = low + least, high + greatest
        fewest, most = _spikes(job, low), _spikes(job, high)
        if not forward:
            membranes[2 * step], membranes[2 * step + 1] = low, high
        elif job.joined:
            _put(job, step, tile, fewest, most)
        else:
            fewest_so_far, most_so_far = fewest_so_far + fewest, most_so_far + most
            _put(job, step, tile, fewest_so_far, most_so_far)
        low, high = _carried(job, leak, low, fewest), _carried(job, leak, high, most)
        if job.joined:
            low = low + if_below(fewest, most, _least(_carried(job, leak, most, most) - low, full(0.0)))
            top = _carried(job, leak, fewest + 1.0, fewest)
            high = high + if_below(fewest, most, _greatest(top - high, full(0.0)))


@inlined
def _bounds(job: Job, tile: Tile, out_tile: Tile, channels: Tile) -> None:
    _run(job, tile, channels, True)


@inlined
def _through_reset(
    job: Job, leak: Lanes, membrane: Lanes, spikes: Lanes, edge: Lanes, others: Lanes, side: float
) -> tuple[Lanes, Lanes]:
    """How what is carried over follows the membrane, and how it follows the leak.

    A join may put in its place what the `edge` leaves after the `others` spikes. `side` is 1 at the upper end.
    """
    slope, kept = leak * (1.0 - job.hard * spikes), _reset(job, membrane, spikes)
    if not job.joined:
        by_spike = leak * (job.hard * membrane + (1 - job.hard - job.late)) + job.late
        return slope - by_spike * _between(membrane, 0.5, job.most + 0.5), kept
    beyond = side * (_carried(job, leak, edge, others) - _carried(job, leak, membrane, spikes))
    replaced = if_below(0.0, magnitude(others - spikes), if_below(0.0, beyond, 1.0))
    return slope * (1.0 - replaced), kept + replaced * (_reset(job, edge, others) - kept)


@inlined
def _bounds_backward(job: Job, tile: Tile, out_tile: Tile, channels: Tile) -> None:
    """The gradients of x, radius and each neuron's leak, and per channel those of shift and scale.

    A spike's slope is 1 within ½ of its threshold.
    """
    _run(job, tile, channels, False)
    scale, leak = load(FLOAT, job.scale, 0, channels), load(FLOAT, job.leaks, 0, channels)
    membranes = lanes_at(job.scratch)
    of_fewest = of_most = of_low = of_high = of_least = of_greatest = full(0.0)
    of_centre = of_radius = later_centre = later_radius = of_shift = of_scale = of_leak = full(0.0)
    for step in range(job.steps - 1, -1, -1):
        low, high = membranes[2 * step], membranes[2 * step + 1]
        fewest, most = _spikes(job, low), _spikes(job, high)
        lower, upper = _upstream(job, step, tile)
        of_fewest, of_most = (lower, upper) if job.joined else (of_fewest + lower, of_most + upper)
        low_slope, low_kept = _through_reset(job, leak, low, fewest, most, most, -1.0)
        high_slope, high_kept = _through_reset(job, leak, high, most, fewest + 1.0, fewest, 1.0)
        of_leak = of_leak + of_low * low_kept + of_high * high_kept
        of_low = of_low * low_slope + of_fewest * _between(low, 0.5, job.most + 0.5)
        of_high = of_high * high_slope + of_most * _between(high, 0.5, job.most + 0.5)
        of_least, of_greatest = job.synapse * of_least + of_low, job.synapse * of_greatest + of_high
        centre, radius = of_greatest + of_least, of_greatest - of_least
        of_shift = of_shift + centre
        if not job.x_stride:
            of_centre, of_radius = of_centre + centre, of_radius + radius
        else:
            of_centre, of_radius = centre - later_centre, radius - later_radius
        if job.summed:
            later_centre, later_radius = centre, radius
        if job.x_stride or step == 0:
            of_scale = of_scale + _hand_back(job, step * job.x_stride, tile, scale, of_centre, of_radius)
    if job.of_leaks:
        store(FLOAT, job.of_leaks, 0, tile, of_leak + job.initial * (of_low + of_high))
    sweeps.add_sums(job, channels, of_shift, of_scale)


@inlined
def _rate(job: Job, current: Lanes) -> Lanes:
    """The share of the `edges` that the current has reached. With several spikes a step, they repeat."""
    whole = full(0.0) if job.most == 1 else _spikes(job, current)
    count = full(0.0)
    for level in range(job.levels):
        count = count + if_at_least(
            current - whole, load(FLOAT, job.edges, level * WIDTH, _ONE_REGISTER), 1.0
        )
    return _least(whole + count * (1.0 / job.levels), full(job.most))


@inlined
def _rates(job: Job, tile: Tile, out_tile: Tile, channels: Tile) -> None:
    scale, shift = load(FLOAT, job.scale, 0, channels), load(FLOAT, job.shift, 0, channels)
    low, high = _ends(job, 0, tile, scale, shift)
    _put(job, 0, tile, _rate(job, low), _rate(job, high))


@inlined
def _rates_backward(job: Job, tile: Tile, out_tile: Tile, channels: Tile) -> None:
    """The slope is 1 from 0 to the most spikes. The lower end's goes on `below`, and the upper end's `above`."""
    scale, shift = load(FLOAT, job.scale, 0, channels), load(FLOAT, job.shift, 0, channels)
    low, high = _ends(job, 0, tile, scale, shift)
    of_low, of_high = _upstream(job, 0, tile)
    of_low, of_high = (
        of_low * _between(low, -job.below, job.most),
        of_high * _between(high, 0.0, job.most + job.above),
    )
    of_scale = _hand_back(job, 0, tile, scale, of_high + of_low, of_high - of_low)
    sweeps.add_sums(job, channels, of_high + of_low, of_scale)


IN_TIME = sweeps.over_tiles(_bounds), sweeps.over_tiles(_bounds_backward)
ON_RATES = sweeps.over_tiles(_rates), sweeps.over_tiles(_rates_backward)
