"""The CPU kernels for bounds on spike counts. They share the tiles and threads of `sweeps`.

x and radius are the centre and radius of the charge before batch norm's scale and shift. A stride of zero
says that they are one step's current, the same at every step.
"""

import numpy as np

from spikeproof.nn.kernels import sweeps
from spikeproof.nn.kernels.lanes import Lanes, full, if_at_least, if_below, magnitude, multiply_add
from spikeproof.nn.kernels.memory import lanes_at, load, store
from spikeproof.nn.kernels.sweeps import FLOAT, SCRATCH_PER_STEP, Job, Tile, inlined

JOB_TYPE = sweeps.job_type(np.float32, "radius", "out_radius", "upstream_radius", "levels")


@inlined
def _ends(job: Job, step: int, tile: Tile, scale: Lanes, shift: Lanes) -> tuple[Lanes, Lanes]:
    """The least and the most charge up to `step`."""
    at, times = step * job.x_stride, np.float32(step + 1)
    repeats = np.float32(1) if job.x_stride else times
    centre = multiply_add(sweeps.read(FLOAT, job.x, at, tile), repeats * scale, times * shift)
    radius = sweeps.read(FLOAT, job.radius, at, tile) * (repeats * magnitude(scale))
    return centre - radius, centre + radius


@inlined
def _distance(job: Job, charge: Lanes, count: Lanes) -> Lanes:
    return charge + job.start - job.threshold * (count + 1.0)


@inlined
def _rate(job: Job, current: Lanes) -> Lanes:
    charge, count = np.float32(job.levels) * current, full(0.0)
    for _ in range(job.levels):
        count = count + if_at_least(_distance(job, charge, count), 0.0, 1.0)
    return count * (1.0 / job.levels)


@inlined
def _count(job: Job, chunk: int, tile: Tile, out_tile: Tile, channels: Tile) -> None:
    """The centre and radius of the counts; or with `levels`, of the rate over that many steps."""
    scale, shift = load(FLOAT, job.scale, 0, channels), load(FLOAT, job.shift, 0, channels)
    fewest = most = full(0.0)
    for step in range(job.steps):
        low, high = _ends(job, step, tile, scale, shift)
        if job.levels:
            fewest, most = _rate(job, low), _rate(job, high)
        else:
            fewest = fewest + if_at_least(_distance(job, low, fewest), 0.0, 1.0)
            most = most + if_at_least(_distance(job, high, most), 0.0, 1.0)
        store(FLOAT, job.out, step * job.step_size, tile, 0.5 * (most + fewest))
        store(FLOAT, job.out_radius, step * job.step_size, tile, 0.5 * (most - fewest))


@inlined
def _count_backward(job: Job, chunk: int, tile: Tile, out_tile: Tile, channels: Tile) -> None:
    """The gradients of x and radius, and per channel those of shift and scale.

    The spike's slope is 1/θ within θ/2 of the threshold. There a count follows its own step's charge, and
    elsewhere it follows the count before it.
    """
    scale, shift = load(FLOAT, job.scale, 0, channels), load(FLOAT, job.shift, 0, channels)
    near, half = lanes_at(job.scratch + chunk * job.steps * 2 * SCRATCH_PER_STEP), job.threshold / 2
    fewest = most = full(0.0)
    for step in range(job.steps):
        low, high = _ends(job, step, tile, scale, shift)
        if job.levels:
            low, high = low - half, high - half
        else:
            low, high = _distance(job, low, fewest), _distance(job, high, most)
            fewest, most = fewest + if_at_least(low, 0.0, 1.0), most + if_at_least(high, 0.0, 1.0)
        near[2 * step] = if_below(magnitude(low), half, 1.0)
        near[2 * step + 1] = if_below(magnitude(high), half, 1.0)
    sign = if_below(0.0, scale, 1.0) - if_below(scale, 0.0, 1.0)
    of_fewest = of_most = of_shift = of_scale = of_x = of_radius = full(0.0)
    for step in range(job.steps - 1, -1, -1):
        from_centre = sweeps.read(FLOAT, job.upstream, step * job.step_size, tile)
        from_radius = sweeps.read(FLOAT, job.upstream_radius, step * job.step_size, tile)
        of_fewest, of_most = of_fewest + (from_centre - from_radius), of_most + (from_centre + from_radius)
        of_low, of_high = of_fewest * near[2 * step], of_most * near[2 * step + 1]
        of_fewest, of_most = of_fewest - of_low, of_most - of_high
        centre, radius = (of_high + of_low) * (0.25 / half), (of_high - of_low) * (0.25 / half)
        at, times = step * job.x_stride, np.float32(step + 1)
        of_shift = multiply_add(times, centre, of_shift)
        if job.x_stride:
            of_x, of_radius = centre, radius
        else:
            of_x, of_radius = multiply_add(times, centre, of_x), multiply_add(times, radius, of_radius)
        if job.x_stride or step == 0:
            of_scale = multiply_add(of_x, load(FLOAT, job.x, at, tile), of_scale)
            of_scale = multiply_add(sign * of_radius, load(FLOAT, job.radius, at, tile), of_scale)
            store(FLOAT, job.out, at, tile, scale * of_x)
            store(FLOAT, job.out_radius, at, tile, magnitude(scale) * of_radius)
    if job.sums:
        sweeps.add_sums(job, chunk, channels, of_shift, of_scale)


forward, backward = map(sweeps.over_tiles, (_count, _count_backward))
