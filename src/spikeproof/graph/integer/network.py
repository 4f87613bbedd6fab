"""A spiking network in whole numbers, as a chip would run it.

The numbers are added in float64, where every sum of them is exact in any order. So the result depends neither
on the device nor on the number of threads or the batch, and an attack can still follow a gradient.
"""

import copy
import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from spikeproof.errors import InputError
from spikeproof.graph import Graph, NotUnderstood, layers, walk
from spikeproof.graph.folding import summed
from spikeproof.graph.integer.rounding import MOST_COUNT, MOST_GAIN, InputRange, Rounding
from spikeproof.graph.membranes import as_tensor, everywhere, input_gain
from spikeproof.graph.run import GraphNetwork
from spikeproof.nn.step import Number

# float64 holds whole numbers up to 2⁵³, and the bounds take halves and differences of them.
LARGEST_EXACT = 2.0**50


class IntegerNetwork(GraphNetwork):
    """Takes what the float network takes, and gives logits on the float network's scale."""

    def __init__(self, graph: Graph, bits: int, inputs: InputRange) -> None:
        """`graph` is the float network's."""
        whole = Rounding(graph, bits, inputs).graph
        if not is_exact(whole, inputs):
            raise NotUnderstood(
                "Its sums could pass 2⁵⁰, since too many layers of weights follow each other with no neurons "
                "between them. Merge them, or use fewer bits."
            )
        super().__init__(whole)
        self.bits, self.input_range = bits, inputs
        self.eval()

    def graph(self, x: Tensor | None = None) -> Graph:
        first = self.nodes[0]
        if x is not None and x.shape[1:] != (first.steps,) * first.layer.settings()["frames"] + first.shape:
            raise InputError(
                f"This integer network was made for other inputs than a batch of {list(x.shape[1:])}."
            )
        return super().graph(x)


def integer_network(
    model: nn.Module,
    shape: Sequence[int],
    bits: int,
    inputs: InputRange | None = None,
    x: Tensor | None = None,
) -> IntegerNetwork:
    """`model`, which takes samples of `shape` and is left as it is, with weights of `bits` bits.

    It is watched on the batch `x`. Without one a copy runs in float64, so that no processor computes other weights.
    """
    try:
        if x is None:
            x = torch.rand(3, *shape, generator=torch.Generator().manual_seed(0)).double()
            model = copy.deepcopy(model).cpu().double()
        return IntegerNetwork(walk(model, x), bits, inputs or usual_range(shape))
    except NotUnderstood as failure:
        raise NotUnderstood(f"This network has no integer form. {failure}") from None


def usual_range(shape: Sequence[int]) -> InputRange:
    return InputRange(0.0, math.inf, counts=True) if len(shape) == 4 else InputRange()


def is_exact(graph: Graph, inputs: InputRange) -> bool:
    """Whether a graph is feed-forward and has only whole numbers, whose sums float64 holds exactly."""
    if any(max(node.inputs, default=-1) >= number for number, node in enumerate(graph.nodes)):
        return False
    gains, numbers = sum_gains(graph), list[Number]()
    for number, node in enumerate(graph.nodes):
        match layer := node.layer:
            case layers.Conv() | layers.Linear():
                numbers += [layer.weight, 0.0 if layer.bias is None else layer.bias * gains.get(number, 1)]
            case layers.Affine() if not isinstance(graph.nodes[node.inputs[0]].layer, layers.Readout):
                numbers += [0.0 if everywhere(layer.scale == 1) else 0.5, layer.shift * gains.get(number, 1)]
            case layers.AveragePool() if layer.divisor != 1:
                return False
            case layers.NeuronLayer(neuron=neuron):
                numbers += [neuron.gain, neuron.drift, neuron.initial, neuron.threshold, neuron.reset]
    whole = all(everywhere(as_tensor(number) % 1 == 0) for number in numbers)
    return whole and largest_sum(graph, inputs) <= LARGEST_EXACT


def sum_gains(graph: Graph) -> dict[int, int]:
    """For each node of a sum, the power of two that makes its bias whole. Neurons have it as their gain."""
    gains: dict[int, int] = {}
    for end, node in enumerate(graph.nodes):
        if isinstance(node.layer, layers.NeuronLayer):
            gain = int(as_tensor(input_gain(node.layer.neuron)).max())
            gains |= dict.fromkeys(summed(graph.nodes, end), gain)
        elif isinstance(node.layer, layers.Readout):
            numbers, gain = summed(graph.nodes, end), 1
            tensors = [tensor for number in numbers for tensor in graph.nodes[number].layer.tensors()]
            while gain < MOST_GAIN and any((tensor * gain % 1).any() for tensor in tensors):
                gain *= 2
            gains |= dict.fromkeys(numbers, gain)
    return gains


def largest_sum(graph: Graph, inputs: InputRange) -> float:
    """No sum in an integer graph passes this, also over all steps and times its gain."""

    def size(values: Number | None) -> float:
        return 0.0 if values is None else float(as_tensor(values).abs().max())

    steps = max(node.steps for node in graph.nodes)
    sizes, largest, gains = [max(map(size, inputs.levels))], 0.0, sum_gains(graph)
    for number, node in enumerate(graph.nodes[1:], 1):
        reach = sum(sizes[source] for source in node.inputs)
        match layer := node.layer:
            case layers.Conv() | layers.Linear():
                reach = reach * size(layer.weight.double().abs().flatten(1).sum(1)) + size(layer.bias)
            case layers.AveragePool():
                reach *= math.prod(layer.kernel)
            case layers.Affine():
                reach += size(layer.shift)
            case layers.NeuronLayer(neuron=neuron):
                reach = reach * size(input_gain(neuron)) * (steps if neuron.synapse else 1)
                levels = neuron.threshold, neuron.initial, neuron.drift, neuron.reset, neuron.floor
                reach += sum(map(size, levels))
                largest = max(largest, reach)
                reach = (
                    min(neuron.most_spikes, MOST_COUNT) if isinstance(layer, layers.Fire) else reach * steps
                )
        sizes.append(reach)
        largest = max(largest, reach * gains.get(number, 1))
    return max(largest, sizes[0]) * steps
