"""The most work that an allowed input can cause, from the bounds on the spikes. A chip stalls above a rate of it."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from spikeproof.graph import Graph, Node, layers
from spikeproof.graph.bounds.interval import Interval
from spikeproof.nn.step import spikes_of
from spikeproof.records.audit import ActivityRecord


class Activity(NamedTuple):
    """Upper bounds for each sample: [N]. A synaptic operation is one spike or event that reaches one neuron."""

    spikes: Tensor
    operations: Tensor
    operations_per_step: Tensor  # in the busiest layer

    @staticmethod
    def of_none(samples: int) -> "Activity":
        return Activity(*torch.zeros(3, samples, dtype=torch.float64))

    def with_spikes(self, total: Tensor) -> "Activity":
        """`total` [N, ...] is the most that each neuron of one more layer fires."""
        return self._replace(spikes=self.spikes + total.flatten(1).sum(1))

    def with_operations(self, operations: Tensor) -> "Activity":
        """`operations` [1 + T, N] are those of one more layer: in all, and then at each step."""
        busiest = self.operations_per_step.maximum(operations[1:].amax(0))
        return Activity(self.spikes, self.operations + operations[0], busiest)

    def most_of(self, certified: Tensor) -> ActivityRecord | None:
        if not certified.any():
            return None
        # The bounds are whole numbers, but for the rounding of their centres and radii.
        spikes, operations, per_step = (round(float(bound[certified].max())) for bound in self)
        return ActivityRecord(
            spikes=spikes, synaptic_operations=operations, synaptic_operations_per_step=per_step
        )


class Tally:
    """Call it with each node's number and bounds, in order. `events` says whether the input counts as spikes.

    Layers that take other values than spikes multiply, and are left out.
    """

    def __init__(self, graph: Graph, samples: int, events: bool) -> None:
        self.graph, self.events, self.activity = graph, events, Activity.of_none(samples)
        self._counts: dict[int, Tensor] = {}  # [1 + T, N, ...]: the most spikes in all, and then at each step

    def __call__(self, number: int, bounds: Interval) -> None:
        node = self.graph.nodes[number]
        if isinstance(node.layer, layers.Integrate):
            self._add_unread_spikes(node, node.layer, bounds)
            return
        if isinstance(node.layer, layers.Fire) or (number == 0 and self.events):
            # An input without an axis of time arrives again at every step.
            steps = node.steps if number or node.steps > 1 else max(each.steps for each in self.graph.nodes)
            counts = torch.cat([bounds.total(steps).upper, bounds.over(steps).upper])
            self.activity = self.activity.with_spikes(counts[0]) if number else self.activity
        elif node.inputs and all(source in self._counts for source in node.inputs):
            if (passed := _passed_on(node, [self._counts[source] for source in node.inputs])) is None:
                return
            counts = passed
        else:
            return
        self._counts[number] = counts
        for reader in (self.graph.nodes[place].layer for place in self.graph.readers(number)):
            if isinstance(reader, layers.Weighted):
                self.activity = self.activity.with_operations(counts.flatten(2) @ _fan_out(reader, counts))

    def _add_unread_spikes(self, node: Node, layer: layers.Integrate, membranes: Interval) -> None:
        """Neurons may fire although only their membrane is read, as in snnTorch's output layers."""
        twins = (each for each in self.graph.nodes if (each.name, each.inputs) == (node.name, node.inputs))
        if not any(isinstance(each.layer, layers.Fire) for each in twins):
            highest = membranes.over(node.steps).upper
            spikes = spikes_of(layer.neuron, highest, highest - layer.neuron.threshold)
            self.activity = self.activity.with_spikes(spikes.sum(0))


def _passed_on(node: Node, counts: list[Tensor]) -> Tensor | None:
    """A scale or an average would fold into the next weights, so the spikes go through it as they are."""
    match layer := node.layer:
        case layers.Moving() | layers.Add():
            return layer(*counts)
        case layers.Affine() | layers.BatchNorm() | layers.Round() | layers.Clip():
            return counts[0]
        case layers.AveragePool():
            return replace(layer, divisor=1)(*counts)
        case layers.AdaptivePool():
            sides = zip(counts[0].shape[-2:], layer.size, strict=True)
            return layer(*counts) * math.prod(math.ceil(side / windows) + 1 for side, windows in sides)
        case layers.MaxPool() | layers.AdaptiveMaxPool() | layers.Delay():
            steps = layer(counts[0][1:])
            return torch.cat([steps.sum(0, keepdim=True), steps])
    return None


@torch.enable_grad()
def _fan_out(layer: layers.Weighted, like: Tensor) -> Tensor:
    """How many neurons each entry of a sample reaches."""
    x = torch.zeros_like(like[:1, :1], requires_grad=True)
    return torch.autograd.grad(layer.map(torch.ones_like)(x).sum(), x)[0].flatten()
