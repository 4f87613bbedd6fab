"""The rule for each layer: bounds on its output, as the model rounds it, from bounds on its inputs.

A linear layer maps a running sum to a running sum, so it keeps whichever kind of interval it is given.
"""

import math
from dataclasses import replace
from functools import singledispatch

import torch
from torch import Tensor

from spikeproof.graph import NotUnderstood, layers
from spikeproof.graph.bounds.arithmetic import Arithmetic
from spikeproof.graph.bounds.interval import Interval
from spikeproof.graph.bounds.neurons import Firing, counts_spikes, membrane_bounds, spike_counts
from spikeproof.nn.step import heaviside

SPIKES = (0.0, 1.0)
# Roundings in a scale and a shift, with those of computing both from batch norm's statistics.
AFFINE_ROUNDINGS = 16


@singledispatch
def bound(layer: layers.Layer, arithmetic: Arithmetic, *inputs: Interval) -> Interval:
    raise NotUnderstood(f"There is no rule to bound a layer of the kind {type(layer).__name__}.")


def roundings(layer: layers.Conv | layers.Linear) -> int:
    """The most roundings that a term of one of the layer's sums can pass through."""
    return layer.weight[0].numel() + 1


def per_channel(values: Tensor, x: Tensor) -> Tensor:
    """[C], to broadcast against x: [T, N, C, ...]."""
    return values.view(-1, *[1] * (x.ndim - 3))


def _shifted(
    x: Interval, shift: Tensor | float, size: Tensor | float, count: int, arithmetic: Arithmetic
) -> Interval:
    """x + shift, where the shift's terms have that `size` and pass through `count` roundings."""
    radius = (
        x.radius + x.repeats() * arithmetic.error(torch.as_tensor(size), count)
        if arithmetic.unit
        else x.radius
    )
    unmoved = isinstance(shift, float) and shift == 0
    return Interval(x.centre if unmoved else x.centre + x.repeats() * shift, radius, x.cumulative)


@bound.register
def _weighted_sums(layer: layers.Conv | layers.Linear, arithmetic: Arithmetic, x: Interval) -> Interval:
    x, weights = arithmetic.widen(x, roundings(layer)), replace(layer, bias=None)
    sums = Interval(weights(x.centre), weights.map(torch.abs)(x.radius), x.cumulative)
    if layer.bias is None:
        return _shifted(sums, 0.0, 0.0, 0, arithmetic)
    bias = per_channel(layer.bias, sums.centre) if isinstance(layer, layers.Conv) else layer.bias
    return _shifted(sums, bias, bias.abs(), roundings(layer), arithmetic)


@bound.register
def _patch_kernels(layer: layers.PatchKernels, arithmetic: Arithmetic, x: Interval) -> Interval:
    x = arithmetic.widen(x.per_step(), layer.kernels.shape[-1])
    return _shifted(Interval(layer(x.centre), layer.map(torch.abs)(x.radius)), 0.0, 0.0, 0, arithmetic)


def _size(value: Tensor | float) -> Tensor | float:
    return value.abs() if isinstance(value, Tensor) else abs(value)


def _scaled(x: Interval, scale: Tensor | float, arithmetic: Arithmetic) -> Interval:
    x = arithmetic.widen(x, AFFINE_ROUNDINGS)
    return Interval(x.centre * scale, x.radius * _size(scale), x.cumulative)


@bound.register
def _affine(layer: layers.Affine, arithmetic: Arithmetic, x: Interval) -> Interval:
    scaled = _scaled(x, layer.scale, arithmetic)
    return _shifted(scaled, layer.shift, _size(layer.shift), AFFINE_ROUNDINGS, arithmetic)


@bound.register
def _batch_norm(layer: layers.BatchNorm, arithmetic: Arithmetic, x: Interval) -> Interval:
    scale, shift = layer.scale_and_shift()
    # The shift is a difference, which may be far smaller than its two terms.
    size = (scale * layer.mean).abs() + (0 if layer.bias is None else layer.bias.abs())
    scale, shift, size = (per_channel(values, x.centre) for values in (scale, shift, size))
    return _shifted(_scaled(x, scale, arithmetic), shift, size, AFFINE_ROUNDINGS, arithmetic)


@bound.register
def _average(
    layer: layers.AveragePool | layers.AdaptivePool, arithmetic: Arithmetic, x: Interval
) -> Interval:
    window = (*layer.kernel, layer.windows) if isinstance(layer, layers.AveragePool) else x.centre.shape[-2:]
    x = arithmetic.widen(x, math.prod(window) + 2)
    centre, radius = layer(x.centre), layer(x.radius).abs()
    return _shifted(Interval(centre, radius, x.cumulative), 0.0, 0.0, 0, arithmetic)


@bound.register
def _rearranged(layer: layers.Reshape | layers.Select, arithmetic: Arithmetic, x: Interval) -> Interval:
    span = min(x.span[0], 0.0), max(x.span[1], 0.0)
    return Interval(layer(x.centre), layer(x.radius), x.cumulative, span)


@bound.register
def _monotone(layer: layers.MaxPool | layers.Clip, arithmetic: Arithmetic, x: Interval) -> Interval:
    steps = x.per_step()
    # A clip's limits are rounded to float32.
    return arithmetic.widen(Interval.between(layer(steps.lower), layer(steps.upper)), 1)


@bound.register
def _add(layer: layers.Add, arithmetic: Arithmetic, a: Interval, b: Interval) -> Interval:
    if cumulative := a.cumulative or b.cumulative:
        steps = max(len(a.centre), len(b.centre))
        a, b = a.running(steps), b.running(steps)
    a, b = arithmetic.widen(a, 1), arithmetic.widen(b, 1)
    return Interval(a.centre + b.centre, a.radius + b.radius, cumulative)


@bound.register
def _total(layer: layers.Total, arithmetic: Arithmetic, x: Interval) -> Interval:
    total = arithmetic.widen(x, layer.steps + 2).total(layer.steps)
    return Interval(total.centre / layer.steps, total.radius / layer.steps) if layer.mean else total


@bound.register
def bound_spikes(
    layer: layers.Fire, arithmetic: Arithmetic, x: Interval, *, fire: Firing = heaviside
) -> Interval:
    neuron, steps = layer.neuron, layer.steps
    if not (neuron.plain and neuron.threshold > 0 and 0 <= neuron.leak <= 1):
        raise NotUnderstood(
            "A neuron's threshold is not positive, or its leak factor is not between 0 and 1."
        )
    if not counts_spikes(neuron):
        x = x.per_step()
        lower, upper = (end.expand(steps, *end.shape[1:]) for end in (x.lower, x.upper))
        return Interval.between(*membrane_bounds(lower, upper, neuron, arithmetic, fire), span=SPIKES)
    x = x.running(steps)
    if arithmetic.unit:
        # What the membrane's own rounding has added by step t acts like a change of the charge C[t].
        size = x.size() + abs(neuron.initial) + neuron.threshold
        x = replace(x, radius=x.radius + arithmetic.error(size, 4 * steps + 2))
    return Interval.between(
        spike_counts(x.lower, neuron, fire), spike_counts(x.upper, neuron, fire), True, SPIKES
    )
