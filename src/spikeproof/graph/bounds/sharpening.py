"""Making neurons fire at every step or at none, on still images.

With a leak or a hard reset it matters when a spike comes, and the bounds on that are loose. But a neuron's band
is narrow beside large currents. So a network can be trained as if each neuron were a step within its band,
for the cost of one time step, and its currents are then stretched about that step.
"""

import torch
from torch import Tensor, nn

from spikeproof.graph import Graph, layers
from spikeproof.graph.bounds import steady
from spikeproof.graph.bounds.neurons import counts_spikes
from spikeproof.graph.bounds.rules import LINEAR

Stretchable = layers.Weighted | layers.BatchNorm


def timing_matters(graph: Graph, number: int) -> bool:
    """Whether a later layer depends on when node `number` fires, and not only on how often."""
    return not all(isinstance(layer, LINEAR | layers.Total | layers.Softmax) for layer in graph.after(number))


def can_sharpen(graph: Graph) -> bool:
    """Whether it would help, and every layer of neurons whose timing matters has weights that can be stretched."""
    timed = _timed(graph)
    integrators = (
        n for n, node in enumerate(graph.nodes) if isinstance(node.layer, layers.Integrate | layers.Delay)
    )
    return (
        graph.nodes[0].steps == 1
        and not all(counts_spikes(fire.neuron) for fire in timed.values())
        and not any(isinstance(layer, layers.Fire) for number in integrators for layer in graph.after(number))
        and all(_source(graph, number, fire) for number, fire in timed.items())
    )


@torch.no_grad()
def sharpen(graph: Graph, factor: float) -> None:
    """Stretch those currents by `factor`, in the model's own parameters. The graph must be `current`."""
    for number, fire in _timed(graph).items():
        source = _source(graph, number, fire)
        assert source and source.weight is not None and source.bias is not None
        middle = _middle(fire, source.bias).flatten()
        source.weight.mul_(factor)
        source.bias.sub_(middle).mul_(factor).add_(middle)


def _timed(graph: Graph) -> dict[int, layers.Fire]:
    fires = {n: node.layer for n, node in enumerate(graph.nodes) if isinstance(node.layer, layers.Fire)}
    return {number: fire for number, fire in fires.items() if timing_matters(graph, number)}


def _middle(fire: layers.Fire, like: Tensor) -> Tensor:
    first, last = steady.onset(fire.neuron, fire.steps, like)
    return torch.as_tensor((first + last) / 2).to(like)


def _source(graph: Graph, number: int, fire: layers.Fire) -> Stretchable | None:
    """The layer whose weight and bias set these neurons' currents, and nothing else."""
    neuron, shape = fire.neuron, graph.nodes[number].shape
    refractory = neuron.hard_reset and neuron.timing == "late"
    if neuron.most_spikes != 1 or refractory or not torch.as_tensor(neuron.gain).gt(0).all():
        return None
    while len(graph.readers(number := graph.nodes[number].inputs[0])) == 1:
        layer = graph.nodes[number].layer
        if isinstance(layer, Stretchable):
            own = [tensor for tensor in (layer.weight, layer.bias) if isinstance(tensor, nn.Parameter)]
            uses = sum(
                tensor is part for node in graph.nodes for tensor in node.layer.tensors() for part in own
            )
            if not len(own) == uses == 2:
                return None
            by_channel = graph.nodes[number].shape[0] == shape[0] == len(own[1])
            allowed = (shape[0] if by_channel else 1, *[1] * (len(shape) - 1))
            return layer if torch.broadcast_shapes(_middle(fire, own[1]).shape, allowed) == allowed else None
        averages = isinstance(layer, layers.AveragePool) and not (layer.divisor or any(layer.padding))
        if not (averages or isinstance(layer, layers.MaxPool | layers.Reshape)):
            return None
    return None
