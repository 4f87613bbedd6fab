"""The rule for each layer: bounds on its output, as the model rounds it, from bounds on its inputs.

A linear layer maps a running sum to a running sum, so it keeps whichever kind of interval it is given.
"""

from dataclasses import replace
from functools import singledispatch

import torch
from torch import Tensor

from spikeproof.graph import NotUnderstood, layers
from spikeproof.graph.bounds import neurons
from spikeproof.graph.bounds.arithmetic import Arithmetic
from spikeproof.graph.bounds.interval import Interval
from spikeproof.nn.step import is_number

# Roundings in a scale and a shift, with those of computing both from batch norm's statistics.
AFFINE_ROUNDINGS = 16
# What a softmax's own arithmetic can change, with a wide margin: a logarithm by this, a probability by this share.
SOFTMAX_ERROR = 2.0**-13
LINEAR = layers.Weighted | layers.Averaging | layers.Moving | layers.Affine | layers.BatchNorm | layers.Add


def bound(layer: layers.Layer, arithmetic: Arithmetic, *inputs: Interval) -> Interval:
    if not (isinstance(layer, LINEAR) and any(x.singles for x in inputs)):
        return rule(layer, arithmetic, *inputs)
    sums = rule(layer, arithmetic, *(replace(x, singles=None) for x in inputs))
    return replace(sums, singles=rule(layer, arithmetic, *(x.per_step() for x in inputs)))


@singledispatch
def rule(layer: layers.Layer, arithmetic: Arithmetic, *inputs: Interval) -> Interval:
    raise NotUnderstood(f"is a layer of the kind {type(layer).__name__}, which has no bounds")


def roundings(layer: layers.Weighted) -> int:
    """The most roundings that a term of one of the layer's sums can pass through."""
    return layer.terms + 1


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


@rule.register
def _weighted_sums(layer: layers.Weighted, arithmetic: Arithmetic, x: Interval) -> Interval:
    x, weights = arithmetic.widen(x, roundings(layer)), replace(layer, bias=None)
    sums = Interval(weights(x.centre), weights.map(torch.abs)(x.radius), x.cumulative)
    if layer.bias is None:
        return _shifted(sums, 0.0, 0.0, 0, arithmetic)
    bias = layer.bias if isinstance(layer, layers.Linear) else per_channel(layer.bias, sums.centre)
    return _shifted(sums, bias, bias.abs(), roundings(layer), arithmetic)


@rule.register
def _patch_kernels(layer: layers.PatchKernels, arithmetic: Arithmetic, x: Interval) -> Interval:
    x = arithmetic.widen(x.per_step(), layer.kernels.shape[-1])
    return _shifted(Interval(layer(x.centre), layer.map(torch.abs)(x.radius)), 0.0, 0.0, 0, arithmetic)


def _scaled(x: Interval, scale: Tensor | float, arithmetic: Arithmetic) -> Interval:
    x = arithmetic.widen(x, AFFINE_ROUNDINGS)
    return Interval(x.centre * scale, x.radius * neurons.magnitude(scale), x.cumulative)


@rule.register
def _affine(layer: layers.Affine, arithmetic: Arithmetic, x: Interval) -> Interval:
    scaled = _scaled(x, layer.scale, arithmetic)
    return _shifted(scaled, layer.shift, neurons.magnitude(layer.shift), AFFINE_ROUNDINGS, arithmetic)


@rule.register
def _batch_norm(layer: layers.BatchNorm, arithmetic: Arithmetic, x: Interval) -> Interval:
    scale, shift = layer.scale_and_shift()
    # The shift is a difference, which may be far smaller than its two terms.
    size = (scale * layer.mean).abs() + (0 if layer.bias is None else layer.bias.abs())
    scale, shift, size = (per_channel(values, x.centre) for values in (scale, shift, size))
    return _shifted(_scaled(x, scale, arithmetic), shift, size, AFFINE_ROUNDINGS, arithmetic)


@rule.register
def _average(layer: layers.Averaging, arithmetic: Arithmetic, x: Interval) -> Interval:
    x = arithmetic.widen(x, layer.terms(x.centre.shape[2:]) + 2)
    centre, radius = layer(x.centre), layer(x.radius).abs()
    return _shifted(Interval(centre, radius, x.cumulative), 0.0, 0.0, 0, arithmetic)


def _alike(inputs: tuple[Interval, ...]) -> list[Interval]:
    """All as running sums, if any is one."""
    steps, cumulative = max(len(x.centre) for x in inputs), any(x.cumulative for x in inputs)
    return [x.running(steps) if cumulative else x for x in inputs]


@rule.register
def _moved(layer: layers.Moving, arithmetic: Arithmetic, *inputs: Interval) -> Interval:
    parts = _alike(inputs)
    span = min(0.0, *(x.span[0] for x in parts)), max(0.0, *(x.span[1] for x in parts))
    return Interval(
        layer(*(x.centre for x in parts)), layer(*(x.radius for x in parts)), parts[0].cumulative, span
    )


@rule.register
def _monotone(layer: layers.Monotone, arithmetic: Arithmetic, x: Interval) -> Interval:
    steps = x.per_step()
    # A clip's limits are rounded to float32.
    return arithmetic.widen(Interval.between(layer(steps.lower), layer(steps.upper)), 1)


@rule.register
def _rounded(layer: layers.Round, arithmetic: Arithmetic, x: Interval) -> Interval:
    if not x.cumulative:
        return _monotone(layer, arithmetic, x)
    if not is_number(layer.scale, 1) or (x.lower % 1).any() or (x.upper % 1).any():
        raise NotUnderstood("rounds each frame, so under shift it needs whole event counts")
    return x


@rule.register
def _softmax(layer: layers.Softmax, arithmetic: Arithmetic, x: Interval) -> Interval:
    """An output is least where its own entry is at the lower end and all others are at the upper."""
    x = arithmetic.widen(x.per_step(), AFFINE_ROUNDINGS)
    own = torch.eye(x.centre.shape[-1], dtype=torch.bool, device=x.centre.device)
    error = SOFTMAX_ERROR + arithmetic.share(len(own)) if arithmetic.unit else 0.0
    lower, upper = (
        torch.where(own, 0.0, others[..., None, :] - mine[..., None]).logsumexp(-1).neg() + side * error
        for mine, others, side in ((x.lower, x.upper, -1), (x.upper, x.lower, 1))
    )
    return arithmetic.widen(
        Interval.between(*((lower, upper) if layer.log else (lower.exp(), upper.exp()))), 1
    )


@rule.register
def _add(layer: layers.Add, arithmetic: Arithmetic, *inputs: Interval) -> Interval:
    a, b = (arithmetic.widen(x, 1) for x in _alike(inputs))
    return Interval(a.centre + b.centre, a.radius + b.radius, a.cumulative)


@rule.register
def _total(layer: layers.Total, arithmetic: Arithmetic, x: Interval) -> Interval:
    total = arithmetic.widen(x, layer.steps + 2).total(layer.steps)
    return Interval(total.centre / layer.steps, total.radius / layer.steps) if layer.mean else total


def added_to(layer: layers.NeuronLayer, arithmetic: Arithmetic, x: Interval) -> Interval:
    """What each step adds to the membranes, with room for their rounding."""
    neuron = layer.neuron
    neurons.require_covered(neuron)
    if neuron.synapse:
        x = bound(layers.Integrate(neuron.synapse, layer.steps), arithmetic, x)
    if not (is_number(neuron.gain, 1) and is_number(neuron.drift, 0)):
        x = bound(layers.Affine(neuron.gain, neuron.drift), arithmetic, x)
    return neurons.with_own_rounding(x, neuron, layer.steps, arithmetic)


@rule.register
def _membranes(layer: layers.Integrate, arithmetic: Arithmetic, x: Interval) -> Interval:
    neuron, added = layer.neuron, added_to(layer, arithmetic, x)
    if neuron.most_spikes or neuron.integer or neuron.floor is not None:
        return neurons.membrane_bounds(added.over(layer.steps), neuron)[1]
    return neurons.free_membrane(added, neuron, layer.steps)


@rule.register
def bound_spikes(
    layer: layers.Fire, arithmetic: Arithmetic, x: Interval, counts_only: bool = False
) -> Interval:
    added = added_to(layer, arithmetic, x)
    return neurons.spike_bounds(added, layer.neuron, layer.steps, counts_only=counts_only)
