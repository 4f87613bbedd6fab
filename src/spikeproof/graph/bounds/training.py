"""The bounds as a loss: in the model's own precision, with no allowance for rounding, and differentiable.

Batch norm takes its statistics from the centres of the intervals, averaged over time. So a step needs no
clean forward pass, and the statistics mean the same for spikes as for the firing rates that stand in for them.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from spikeproof.attacks.threat import Threat
from spikeproof.graph import Graph, layers
from spikeproof.graph.bounds.arithmetic import EXACT, Arithmetic
from spikeproof.graph.bounds.firing import Firing
from spikeproof.graph.bounds.inputs import allowed_inputs
from spikeproof.graph.bounds.interval import Interval
from spikeproof.graph.bounds.margins import Margins, bound_margins
from spikeproof.graph.bounds.rules import bound, rule
from spikeproof.graph.bounds.sharpening import timing_matters
from spikeproof.nn import faster
from spikeproof.nn.kernels.layout import channels_last

MOMENTUM = 0.1


class _ConvInTraining(layers.Conv):
    """Takes a faster form where a plain training step would. Under autocast, only its products are bfloat16."""

    def per_step(self, x: Tensor) -> Tensor:
        if x.is_cuda and x.ndim == 4 and self.groups == 1:
            x, weight = faster.with_more_channels(x, self.weight)
            return layers.Conv.per_step(replace(self, weight=weight), x).to(weight.dtype)
        if self.weight.shape[2:] != (3, 3):
            return super().per_step(x).to(self.weight.dtype)
        return faster.conv2d(channels_last(x), *self.settings().values()).to(self.weight.dtype)


class _LinearInTraining(layers.Linear):
    def per_step(self, x: Tensor) -> Tensor:
        return faster.linear(x, self.weight, self.bias).to(self.weight.dtype)


class _BatchNormInTraining(layers.Layer):
    norm: layers.BatchNorm


class _FireInTraining(layers.Layer):
    """Neurons, with the batch norm that only they read. With `rates` they get their mean current at every step."""

    firing: Firing
    rates: bool
    norm: layers.BatchNorm | None = None


def training_margins(
    graph: Graph,
    x: Tensor,
    y: Tensor,
    threat: Threat,
    rates: bool = False,
    fixed_statistics: bool = False,
    sharp: bool = False,
) -> Margins:
    """`bound_margins` for a training batch. It moves batch norm's running statistics, as a forward pass would.

    With `fixed_statistics`, batch norm uses those as they are.
    With `rates`, each neuron is replaced by its firing rate under a constant current. That costs one step in
    place of T, and is no proof, since it ignores when the spikes come. With `sharp` too, the neurons are as
    `sharpening.sharpen` will leave them.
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
            timed = timing_matters(graph, number)
            last = not any(isinstance(layer, layers.Weighted) for layer in graph.after(number))
            firing = Firing(node.layer.neuron, node.layer.steps, timed, last, sharp and timed)
            nodes[number] = replace(node, layer=_FireInTraining(firing, rates, norm))
    return bound_margins(Graph(tuple(nodes)), allowed_inputs(graph, x, threat), y, EXACT)


def _mean_over_time(x: Interval) -> Interval:
    steps = len(x.centre)
    return x if steps == 1 else bound(layers.Total(steps, mean=True), EXACT, x)


def _on_batch(norm: layers.BatchNorm, x: Interval) -> layers.BatchNorm:
    steps, centre = len(x.centre), x.centre
    total = centre[0] if steps == 1 else centre[-1] if x.cumulative else centre.sum(0)
    mean, variance = _Moments.apply(total.movedim(1, -1).reshape(-1, total.shape[1]).to(norm.mean))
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


@rule.register
def _normalize(layer: _BatchNormInTraining, arithmetic: Arithmetic, x: Interval) -> Interval:
    return bound(_on_batch(layer.norm, x), arithmetic, x)


@rule.register
def _fire(layer: _FireInTraining, arithmetic: Arithmetic, x: Interval) -> Interval:
    x = _mean_over_time(x) if layer.rates else x
    norm = None if layer.norm is None else _on_batch(layer.norm, x)
    return layer.firing.on_rates(x, norm) if layer.rates else layer.firing.in_time(x, norm)
