"""The Triton kernels. A program takes one tile, [rows, window, channels], through all steps.

Under pooling a row is a 2×2 window of pixels, and otherwise one pixel.
"""

# Triton gives meaning to annotations on a kernel, so those functions have only its own.
# mypy: allow-untyped-defs, allow-incomplete-defs

import math

import triton
import triton.language as tl

from spikeproof.nn import adaptive
from spikeproof.nn.kernels import dynamics as shapes

# A kernel may read only those globals that are marked constant.
PIXELS, CHANNELS = tl.constexpr(32), tl.constexpr(32)
HALF_PI = tl.constexpr(math.pi / 2)
UPDATE_RATE, DEVIATIONS, FLOOR = map(
    tl.constexpr, (adaptive.UPDATE_RATE, adaptive.DEVIATIONS, adaptive.FLOOR)
)
TRIANGLE, SIGMOID, ARCTAN, RAMP = map(
    tl.constexpr, (shapes.TRIANGLE, shapes.SIGMOID, shapes.ARCTAN, shapes.RAMP)
)
# Triton would compile again whenever one of these is 1 or a multiple of 16.
_FORWARD_SWITCHES = ["height", "width", "steps", "hard_reset", "surrogate"]
_BACKWARD_SWITCHES = [*_FORWARD_SWITCHES, "detach_reset", "detach_membrane"]


@triton.jit
def _tile(size, channels, height, width, WINDOW: tl.constexpr):
    """The offsets within a step and their mask: of the neurons, of the outputs, and of the channels."""
    across = tl.cdiv(channels, CHANNELS)
    ROWS: tl.constexpr = PIXELS // WINDOW
    row = (tl.program_id(0) // across * ROWS + tl.arange(0, ROWS))[:, None, None]
    channel = (tl.program_id(0) % across * CHANNELS + tl.arange(0, CHANNELS))[None, None, :]
    real = channel < channels
    if WINDOW == 1:
        at = row.to(tl.int64) * channels + channel
        inside = real & (at < size)
        out_at, out_inside = at, inside
    else:
        corner = tl.arange(0, WINDOW)[None, :, None]
        line, column = row // tl.cdiv(width, 2), row % tl.cdiv(width, 2)
        sample, line = (line // tl.cdiv(height, 2)).to(tl.int64), line % tl.cdiv(height, 2)
        down, right = 2 * line + corner // 2, 2 * column + corner % 2
        present = real & (sample * height * width * channels < size)
        at = ((sample * height + down) * width + right) * channels + channel
        inside = present & (down < height) & (right < width)
        # An odd image's last line and column have neurons, but reach no output.
        out_at = ((sample * (height // 2) + line) * (width // 2) + column) * channels + channel
        out_inside = present & (line < height // 2) & (column < width // 2)
    return at, inside, out_at, out_inside, channel, real


@triton.jit
def _read(pointer, mask):
    return tl.load(pointer, mask, other=0.0).to(tl.float32)


@triton.jit
def _current(value, scale, shift, channel, real):
    if scale is not None:
        value = tl.fma(value, _read(scale + channel, real), _read(shift + channel, real))
    return value


@triton.jit
def _start(start, jitter, at, inside):
    carried = tl.zeros(at.shape, tl.float32) + start
    if jitter is not None:
        carried += _read(jitter + at, inside)
    return carried


@triton.jit
def _carry(membrane, leak, threshold, hard_reset):
    """What `LIF` hands to the next step: the membrane, reset and leaked."""
    removed = tl.where(hard_reset != 0, membrane, threshold)
    return leak * (membrane - tl.where(membrane >= threshold, removed, 0.0))


@triton.jit
def _arctan(distance, sharpness):
    scaled = distance * sharpness * HALF_PI
    return sharpness / 2 / (1 + scaled * scaled)


@triton.jit
def _slope(membrane, threshold, means, deviations, at, inside, surrogate, setting):
    """ASSG where there are statistics, and else one of the shapes of `nn/surrogates.py`."""
    distance = membrane - threshold
    size = tl.abs(distance)
    if means is not None:
        reach = _read(means + at, inside) + _read(deviations + at, inside) * DEVIATIONS + FLOOR
        slope = _arctan(distance, setting / reach)
    elif surrogate == RAMP:
        slope = tl.where((membrane > 0) & (membrane < threshold), 1.0, 0.0)
    elif surrogate == TRIANGLE:
        slope = tl.where(size >= setting, 0.0, setting - size) / (setting * setting)
    elif surrogate == SIGMOID:
        tail = tl.exp(-size * setting)
        slope = tail * setting / ((1 + tail) * (1 + tail))
    elif surrogate == ARCTAN:
        slope = _arctan(distance, setting)
    else:
        slope = tl.where(size < setting / 2, 1.0, 0.0) / setting
    return slope


@triton.jit
def _through_time(membrane, slope, leak, threshold, hard_reset, detach_reset, detach_membrane):
    """∂u[t+1]/∂u[t] (STOD, Eq. 10)."""
    removed = tl.where(detach_reset != 0, 0.0, tl.where(hard_reset != 0, membrane, threshold))
    kept = tl.where((membrane >= threshold) & (hard_reset != 0), 0.0, 1.0)
    return tl.where(detach_membrane != 0, 0.0, leak * (kept - removed * slope))


@triton.jit(do_not_specialize=_FORWARD_SWITCHES)
def forward(
    x,
    scale,
    shift,
    jitter,
    out,
    means,
    deviations,
    size,
    channels,
    height,
    width,
    x_stride,
    out_stride,
    steps,
    leak,
    threshold,
    start,
    hard_reset,
    surrogate,
    WINDOW: tl.constexpr,
):
    at, inside, out_at, out_inside, channel, real = _tile(size, channels, height, width, WINDOW)
    x_at, carried = at, _start(start, jitter, at, inside)
    for _ in range(steps):
        membrane = carried + _current(_read(x + x_at, inside), scale, shift, channel, real)
        carried = _carry(membrane, leak, threshold, hard_reset)
        ramp = tl.where(membrane < 0, 0.0, tl.where(membrane > threshold, threshold, membrane))
        spikes = tl.where(surrogate == RAMP, ramp, tl.where(membrane >= threshold, 1.0, 0.0)) / WINDOW
        if WINDOW > 1:
            spikes = tl.sum(spikes, 1, keep_dims=True)
        tl.store(out + out_at, spikes, out_inside)
        if means is not None:
            distance = tl.abs(membrane - threshold)
            mean, deviation = _read(means + at, inside), _read(deviations + at, inside)
            mean += (distance - mean) * UPDATE_RATE
            tl.store(means + at, mean, inside)
            tl.store(deviations + at, deviation + (tl.abs(distance - mean) - deviation) * UPDATE_RATE, inside)
        x_at, out_at, at = x_at + x_stride, out_at + out_stride, at + size


@triton.jit(do_not_specialize=_BACKWARD_SWITCHES)
def backward(
    x,
    scale,
    shift,
    jitter,
    centre,
    upstream,
    membranes,
    out,
    sums,
    means,
    deviations,
    size,
    channels,
    height,
    width,
    x_stride,
    upstream_stride,
    steps,
    leak,
    threshold,
    start,
    hard_reset,
    detach_reset,
    detach_membrane,
    surrogate,
    setting,
    WINDOW: tl.constexpr,
):
    """`membranes` is float32 scratch, and may be `out`. Without it, x and `out` are one step for all."""
    at, inside, up_at, up_inside, channel, real = _tile(size, channels, height, width, WINDOW)
    zeros = tl.zeros(at.shape, tl.float32)
    carried, total, products, gain = _start(start, jitter, at, inside), zeros, zeros, 1.0
    if scale is not None:
        gain = _read(scale + channel, real)
    if membranes is None:
        # One current drives every step, so ∂u[t]/∂I goes forward with the membrane and nothing is stored.
        value, step_at, reach = _read(x + at, inside), at, zeros + 1
        current = _current(value, scale, shift, channel, real)
        for _ in range(steps):
            membrane = carried + current
            carried = _carry(membrane, leak, threshold, hard_reset)
            slope = _slope(membrane, threshold, means, deviations, step_at, inside, surrogate, setting)
            total += _read(upstream + up_at, up_inside) / WINDOW * slope * reach
            later = _through_time(membrane, slope, leak, threshold, hard_reset, detach_reset, detach_membrane)
            reach, step_at, up_at = 1 + later * reach, step_at + size, up_at + upstream_stride
        tl.store(out + at, total * gain, inside)
        if centre is not None:
            products = total * (value - _read(centre + channel, real))
    else:
        x_at, gradient = at, zeros
        for _ in range(steps):
            membrane = carried + _current(_read(x + x_at, inside), scale, shift, channel, real)
            carried = _carry(membrane, leak, threshold, hard_reset)
            tl.store(membranes + at, membrane, inside)
            x_at, up_at, at = x_at + x_stride, up_at + upstream_stride, at + size
        # A membrane may be read back by another thread than the one that wrote it.
        tl.debug_barrier()
        for _ in range(steps):
            x_at, up_at, at = x_at - x_stride, up_at - upstream_stride, at - size
            membrane = _read(membranes + at, inside)
            slope = _slope(membrane, threshold, means, deviations, at, inside, surrogate, setting)
            later = _through_time(membrane, slope, leak, threshold, hard_reset, detach_reset, detach_membrane)
            gradient = later * gradient + _read(upstream + up_at, up_inside) / WINDOW * slope
            tl.store(out + at, gradient * gain, inside)
            if centre is not None:
                total += gradient
                products += gradient * (_read(x + x_at, inside) - _read(centre + channel, real))
    if centre is not None:
        # Each program writes its own sums, since atomic adds would round differently in every run.
        mine = sums + (tl.program_id(0) // tl.cdiv(channels, CHANNELS)).to(tl.int64) * 2 * channels + channel
        tl.store(mine, tl.sum(tl.sum(total, 1, keep_dims=True), 0, keep_dims=True), real)
        tl.store(mine + channels, tl.sum(tl.sum(products, 1, keep_dims=True), 0, keep_dims=True), real)


@triton.jit
def scale_and_shift(x, variance, weight, bias, scale, shift, batches, channels, eps):
    """x holds each channel's mean. The batch is counted here too, which saves a launch."""
    channel = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS)
    real = channel < channels
    gain = _read(weight + channel, real) * tl.rsqrt(_read(variance + channel, real) + eps)
    tl.store(scale + channel, gain, real)
    tl.store(shift + channel, _read(bias + channel, real) - gain * _read(x + channel, real), real)
    if tl.program_id(0) == 0:
        tl.store(batches, tl.load(batches) + 1)


@triton.jit
def through_statistics(x, sums, mean, variance, scale, out, of_weight, size, channels, eps, share):
    """`share` is one over the number of values in a channel."""
    at, inside, _, _, channel, real = _tile(size, channels, 0, 0, 1)
    total, products = _read(sums + channel, real), _read(sums + channels + channel, real)
    inverse = tl.rsqrt(_read(variance + channel, real) + eps)
    normalized = (_read(x + at, inside) - _read(mean + channel, real)) * inverse
    removed = (total + normalized * (products * inverse)) * (_read(scale + channel, real) * share)
    tl.store(out + at, _read(out + at, inside) - removed, inside)
    if tl.program_id(0) < tl.cdiv(channels, CHANNELS):
        tl.store(of_weight + channel, products * inverse, real)
