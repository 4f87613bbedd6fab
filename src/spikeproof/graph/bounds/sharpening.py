"""Making neurons fire at every step or at none, on still images.

With a leak or a hard reset it matters when a spike comes, and the bounds on that are loose. But a neuron's band
is narrow beside large currents. So a network can be trained as if each neuron were a step within its band,
for the cost of one time step, and its currents are then stretched about that step.
"""

import torch
from torch import Tensor

from spikeproof.graph import Graph, layers
from spikeproof.graph.bounds import steady
from spikeproof.graph.bounds.neurons import counts_spikes
from spikeproof.graph.bounds.rules import LINEAR
from spikeproof.graph.bounds.sources import source_of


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
        and all(_can_stretch(graph, number, fire) for number, fire in timed.items())
    )


@torch.no_grad()
def sharpen(graph: Graph, factor: float) -> None:
    """Stretch those currents by `factor`, in the model's own parameters. The graph must be `current`."""
    for number, fire in _timed(graph).items():
        source = source_of(graph, number)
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


def _can_stretch(graph: Graph, number: int, fire: layers.Fire) -> bool:
    neuron, source = fire.neuron, source_of(graph, number)
    refractory = neuron.hard_reset and neuron.timing == "late"
    return neuron.most_spikes == 1 and not refractory and source is not None and source.bias is not None
