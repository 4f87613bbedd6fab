"""A spiking network in whole numbers, as a chip would run it.

The numbers are held in float64, where every sum of them is exact in any order. So the result depends neither
on the device nor on the number of threads or the batch, and an attack can still follow a gradient.
"""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from spikeproof.errors import InputError
from spikeproof.graph import Graph, Node, NotUnderstood, layers, walk
from spikeproof.graph.folding import as_graph, steps_of
from spikeproof.graph.integer.layers import HIGHEST, LOWEST, GraphNetwork, IntegerFire, Round, charged
from spikeproof.graph.integer.rounding import Rounded, rounded
from spikeproof.graph.nir.neurons import Neurons
from spikeproof.graph.nir.readings import Equations, Filter, FiringRule
from spikeproof.nn.rates import with_gradient_of
from spikeproof.nn.step import Neuron, NeuronStep, neuron_step


class IntegerNeurons(Neurons):
    """`IntegerFire` with a swappable gradient, which passes straight through truncation and saturation."""

    def __init__(self, neuron: Neuron) -> None:
        firing = FiringRule(neuron.threshold, 0.0 if neuron.hard_reset else None, "reaching")
        super().__init__(Equations(Filter(leak=neuron.leak, start=neuron.initial), firing))
        self.neuron = neuron

    def step(self, carried: Tensor, current: Tensor, **firing: Any) -> NeuronStep:
        leak, threshold, hard_reset, _ = self.neuron[:4]
        membrane = charged(carried.double(), current, leak).clamp(LOWEST, HIGHEST)
        if current.requires_grad:
            membrane = with_gradient_of(membrane, carried * leak + current)
        return neuron_step(Neuron(1.0, threshold, hard_reset), None, membrane, **firing)


class IntegerNetwork(GraphNetwork):
    """Takes what the float network takes, and gives float64 logits on the float network's scale."""

    def __init__(self, network: Rounded, bits: int) -> None:
        super().__init__()
        self.blocks, self.bits = network.blocks, bits
        self.steps, self.output_scale = steps_of(self.blocks), 1 / network.units[-1]
        *nodes, last = as_graph(self.blocks).nodes
        nodes.append(replace(last, layer=layers.Total(self.steps, mean=False)))
        scale = layers.Affine(scale=self.output_scale / self.steps)
        self.nodes: Sequence[Node] = (*nodes, replace(last, layer=scale, inputs=(len(nodes) - 1,)))
        self.numbers = nn.ParameterList()
        Graph(self.nodes).map(self._store)
        fires = {place: node.layer for place, node in enumerate(nodes) if isinstance(node.layer, IntegerFire)}
        self.neurons = nn.ModuleDict(
            {str(place): IntegerNeurons(fire.neuron) for place, fire in fires.items()}
        )

    def graph(self) -> Graph:
        stored = iter(self.numbers)
        return Graph(tuple(self.nodes)).map(lambda _: next(stored).double())

    def forward(self, x: Tensor) -> Tensor:
        return self._whole_logits(x).sum(0) * (self.output_scale / self.steps)

    def step_logits(self, x: Tensor) -> Tensor:
        """The logits of each time step, [T, N, classes]."""
        return self._whole_logits(x) * self.output_scale

    def extra_repr(self) -> str:
        return f"bits={self.bits}"

    def _whole_logits(self, x: Tensor) -> Tensor:
        if x.device.type == "mps":
            raise InputError("An integer network computes in float64, which mps lacks. Give --device cpu.")
        first, *nodes, total, _ = self.graph().nodes
        values = [first.layer(x)]
        if (len(values[0]), *values[0].shape[2:]) != (first.steps, *first.shape):
            raise InputError(
                f"This integer network was made for other inputs than a batch of {list(x.shape[1:])}."
            )
        for place, node in enumerate(nodes, 1):
            inputs = [values[number] for number in node.inputs]
            if isinstance(node.layer, IntegerFire):
                values.append(self.neurons[str(place)](inputs[0].expand(node.steps, *inputs[0].shape[1:]))[0])
            elif isinstance(node.layer, Round):
                values.append(with_gradient_of(node.layer(*inputs), inputs[0].double() * node.layer.scale))
            else:
                values.append(node.layer(*inputs))
        logits = values[total.inputs[0]].expand(self.steps, -1, -1)
        return with_gradient_of(logits.round(), logits)

    def _store(self, tensor: Tensor) -> Tensor:
        self.numbers.append(nn.Parameter(tensor.to(torch.int32), requires_grad=False))
        return tensor


def integer_network(model: nn.Module, shape: Sequence[int], bits: int) -> IntegerNetwork:
    """`model`, which takes samples of `shape` and is left as it is, with weights of `bits` bits."""
    try:
        graph = walk(copy.deepcopy(model).cpu().double(), trial_inputs(shape).double())
        return IntegerNetwork(rounded(graph, bits), bits).eval()
    except NotUnderstood as failure:
        raise NotUnderstood(f"This network has no integer form. {failure}") from None


def trial_inputs(shape: Sequence[int]) -> Tensor:
    """A few inputs for a walk where no data is at hand."""
    return torch.rand(3, *shape, generator=torch.Generator().manual_seed(0))
