"""A classifier that runs its cores event by event."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from spikeproof.graph import Graph, Node, layers
from spikeproof.graph.chip.core import Core
from spikeproof.graph.chip.events import RunningCore, Stream
from spikeproof.graph.chip.orders import execute, worst_execution
from spikeproof.graph.run import GraphNetwork
from spikeproof.nn.rates import with_gradient_of
from spikeproof.nn.step import Neuron


class ChipNetwork(nn.Module):
    """Event counts [N, T, ...] of `shape` in; the spikes of each output neuron out. `cores` hold whole numbers.

    The gradient is that of the same cores in stepped time, where all events of a frame arrive at once.
    """

    def __init__(self, cores: Sequence[Core], shape: Sequence[int]) -> None:
        super().__init__()
        self.cores, self.running = cores, [RunningCore(core) for core in cores]
        self.stepped = GraphNetwork(_in_stepped_time(cores, shape))

    def forward(self, x: Tensor) -> Tensor:
        """Each frame's events come in a fixed shuffle, and no spike overtakes another."""
        spikes = x.new_tensor(
            np.stack([execute(self.running, Stream.of(counts)).outputs for counts in _counts(x)])
        )
        return (
            with_gradient_of(spikes, self.stepped(x))
            if x.requires_grad and torch.is_grad_enabled()
            else spikes
        )

    def in_worst_order(self, x: Tensor, y: Tensor) -> Tensor:
        """`forward` under the order that a search finds worst for each label. The same sample gets the same order."""
        samples = zip(_counts(x), y.tolist(), strict=True)
        return x.new_tensor(np.stack([worst_execution(self.running, *sample).outputs for sample in samples]))

    def in_random_orders(self, sample: Tensor, count: int) -> Tensor:
        """[count, classes] for one sample [T, ...]. In each core and frame, the addresses take turns at random."""
        events, noise = Stream.of(_counts(sample[None])[0]), np.random.default_rng(0)
        shapes = [(len(sample), math.prod(core.inputs)) for core in self.cores]
        runs = (
            execute(self.running, events, [noise.random(shape) for shape in shapes]) for _ in range(count)
        )
        return sample.new_tensor(np.stack([run.outputs for run in runs]))


def _counts(x: Tensor) -> np.ndarray:
    return x.detach().round().clamp(min=0).flatten(2).cpu().numpy()


def _in_stepped_time(cores: Sequence[Core], shape: Sequence[int]) -> Graph:
    steps, sample = shape[0], tuple(shape[1:])
    nodes = [Node("input", layers.Input(frames=True), (), steps, sample)]

    def add(name: str, layer: layers.Layer, shape: tuple[int, ...], steps: int = steps) -> None:
        nodes.append(Node(name, layer, (len(nodes) - 1,), steps, shape))

    for core in cores:
        add(core.name, layers.Reshape(core.inputs), core.inputs)
        if core.pool > 1:
            add(core.name, layers.AveragePool((core.pool,) * 2, (core.pool,) * 2, divisor=1), core.pooled)
        add(core.name, layers.Conv(core.weight, None, core.stride, core.padding, (1, 1), 1), core.neurons)
        neuron = Neuron(
            threshold=core.threshold, hard_reset=core.hard_reset, most_spikes=math.inf, floor=core.floor
        )
        add(core.name, layers.Fire(neuron, steps), core.neurons)
    classes = (math.prod(cores[-1].neurons),)
    add("output", layers.Reshape(classes), classes)
    add("output", layers.Total(steps, mean=False), classes, steps=1)
    return Graph(tuple(nodes))
