"""The bounds as a loss: in the model's own precision, with no allowance for rounding, and differentiable.

Batch norm takes its statistics from the centres of the intervals, averaged over time. So a step needs no
clean forward pass, and the statistics mean the same for spikes as for the firing rates that stand in for them.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from spikeproof.attacks.threat import Threat
from spikeproof.graph import Graph, layers
from spikeproof.graph.bounds.arithmetic import EXACT, Arithmetic
from spikeproof.graph.bounds.inputs import allowed_inputs
from spikeproof.graph.bounds.interval import Interval
from spikeproof.graph.bounds.margins import Margins, bound_margins
from spikeproof.graph.bounds.neurons import counts_spikes
from spikeproof.graph.bounds.rules import SPIKES, bound, bound_spikes
from spikeproof.nn import faster
from spikeproof.nn.backend import kernel_takes
from spikeproof.nn.kernels.counts import Counting, count_bounds
from spikeproof.nn.kernels.layout import channels_last
from spikeproof.nn.rates import with_gradient_of
from spikeproof.nn.step import Neuron
from spikeproof.nn.surrogates import Slope, rectangle, spike

MOMENTUM = 0.1


class _ConvInTraining(layers.Conv):
    """Takes a faster form where a plain training step would."""

    def per_step(self, x: Tensor) -> Tensor:
        if self.weight.shape[2:] != (3, 3):
            return super().per_step(x)
        return faster.conv2d(channels_last(x), *self.settings().values())


class _LinearInTraining(layers.Linear):
    def per_step(self, x: Tensor) -> Tensor:
        return faster.linear(x, self.weight, self.bias)


@dataclass(frozen=True, eq=False)
class _BatchNormInTraining(layers.Layer):
    norm: layers.BatchNorm


@dataclass(frozen=True, eq=False)
class _FireInTraining(layers.Layer):
    """Neurons, with the batch norm that only they read. With `rates` they get their mean current at every step."""

    neuron: Neuron
    steps: int
    rates: bool
    norm: layers.BatchNorm | None = None


def training_margins(
    graph: Graph, x: Tensor, y: Tensor, threat: Threat, rates: bool = False, fixed_statistics: bool = False
) -> Margins:
    """`bound_margins` for a training batch. It moves batch norm's running statistics, as a forward pass would.

    With `fixed_statistics`, batch norm uses those as they are.
    With `rates`, each neuron that counts its spikes is replaced by its firing rate under a constant current.
    That costs one step in place of T, and is no proof, since it ignores when the spikes come.
    """
    nodes = list(graph.nodes)
    for number, node in enumerate(graph.nodes):
        if isinstance(node.layer, layers.Conv):
            nodes[number] = replace(node, layer=_ConvInTraining(**node.layer.settings()))
        elif isinstance(node.layer, layers.Linear):
            nodes[number] = replace(node, layer=_LinearInTraining(**node.layer.settings()))
        elif isinstance(node.layer, layers.BatchNorm) and not fixed_statistics:
            nodes[number] = replace(node, layer=_BatchNormInTraining(node.layer))
        elif isinstance(node.layer, layers.Fire):
            (source,), norm = node.inputs, None
            before = nodes[source]
            if isinstance(before.layer, _BatchNormInTraining) and graph.readers(source) == [number]:
                nodes[source], norm = replace(before, layer=layers.Reshape(before.shape)), before.layer.norm
            nodes[number] = replace(
                node, layer=_FireInTraining(node.layer.neuron, node.layer.steps, rates, norm)
            )
    return bound_margins(Graph(tuple(nodes)), allowed_inputs(graph, x, threat), y, EXACT)


def _mean_over_time(x: Interval) -> Interval:
    steps = len(x.centre)
    return x if steps == 1 else bound(layers.Total(steps, mean=True), EXACT, x)


def _on_batch(norm: layers.BatchNorm, x: Interval) -> layers.BatchNorm:
    steps, centre = len(x.centre), x.centre
    total = centre[0] if steps == 1 else centre[-1] if x.cumulative else centre.sum(0)
    mean, variance = _Moments.apply(total.movedim(1, -1).reshape(-1, total.shape[1]))
    mean, variance = mean / steps, variance / steps**2
    norm.mean.data.lerp_(mean.detach(), MOMENTUM)
    norm.variance.data.lerp_(variance.detach(), MOMENTUM)
    return replace(norm, mean=mean, variance=variance)


class _Moments(torch.autograd.Function):
    """The mean and biased variance of each column, with one pass over them in the backward direction."""

    @staticmethod
    def forward(ctx: Any, values: Tensor) -> tuple[Tensor, Tensor]:
        mean = values.mean(0)
        ctx.save_for_backward(values, mean)
        return mean, (values - mean).square_().mean(0)

    @staticmethod
    def backward(ctx: Any, of_mean: Tensor, of_variance: Tensor) -> Tensor:
        values, mean = ctx.saved_tensors
        slope = 2 * of_variance / len(values)
        return torch.addcmul(of_mean / len(values) - slope * mean, values, slope)


@bound.register
def _normalize(layer: _BatchNormInTraining, arithmetic: Arithmetic, x: Interval) -> Interval:
    return bound(_on_batch(layer.norm, x), arithmetic, x)


@bound.register
def _fire(layer: _FireInTraining, arithmetic: Arithmetic, x: Interval) -> Interval:
    neuron, counts = layer.neuron, counts_spikes(layer.neuron)
    x = _mean_over_time(x) if counts and layer.rates else x
    norm = None if layer.norm is None else _on_batch(layer.norm, x)
    if counts and kernel_takes(x.centre) and x.centre.is_cpu and x.centre.dtype == torch.float32:
        x = x if len(x.centre) == 1 else x.running(layer.steps)
        counting = Counting(neuron.threshold, neuron.initial, layer.steps, layer.rates)
        affine = None if norm is None else norm.scale_and_shift()
        centre, radius = count_bounds(x.centre, x.radius, affine, counting)
        return Interval(centre, radius, not layer.rates, SPIKES)
    x = x if norm is None else bound(norm, arithmetic, x)
    if counts and layer.rates:
        return Interval.between(_rate(x.lower, layer), _rate(x.upper, layer), span=SPIKES)
    box = Slope(rectangle, neuron.threshold)
    return bound_spikes(layers.Fire(neuron, layer.steps), arithmetic, x, fire=lambda d: spike(d, box))


def _rate(current: Tensor, layer: _FireInTraining) -> Tensor:
    """The share of steps at which the neuron fires under a constant current, with the gradient of a ramp."""
    neuron, steps = layer.neuron, layer.steps
    count = ((steps * current.detach() + neuron.initial) / neuron.threshold).floor().clamp(0, steps)
    return with_gradient_of(count / steps, torch.nn.functional.hardtanh(current / neuron.threshold, 0.0, 1.0))
