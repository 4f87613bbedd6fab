"""The NIR graph of a folded network, in the nodes that most libraries read.

NIR's neurons start at zero, fire above their threshold and reset to a value. Ours differ in all three, and
each difference has an exact form:

- The membrane is counted from the initial one, which lowers the threshold, the reset and, under a leak, the bias.
- A threshold that is reached becomes the next lower number, which is exceeded.
- A subtractive reset becomes an integrator, a Threshold node, and an edge back that takes the threshold away.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from spikeproof.graph import Node, NotUnderstood, layers
from spikeproof.graph.folding import Block, Term, diagonal
from spikeproof.graph.integer.layers import IntegerFire, Round
from spikeproof.graph.nir.file import FlatGraph, nir_package
from spikeproof.nn.step import Neuron

DT = 1e-4  # the only step that snnTorch reads


def nir_graph(blocks: Sequence[Block]) -> FlatGraph:
    writer = _Writer(blocks)
    for number, block in enumerate(blocks[1:], 1):
        writer.write(number, block)
    return writer.graph


def spiking_node(number: int) -> str:
    """The name of the node that gives the spikes of the block with this number."""
    return f"block{number}_spikes"


class _Writer:
    def __init__(self, blocks: Sequence[Block]) -> None:
        self.nir, self.blocks = nir_package(), blocks
        self.graph = FlatGraph({"input": self.nir.Input(np.array(blocks[0].shape))})
        self.ends = [["input"]]  # for each block, the nodes whose sum is its output

    def write(self, number: int, block: Block) -> None:
        layer, bias, name = block.layer, block.bias, f"block{number}"
        neuron = _neuron(layer) if isinstance(layer, layers.Fire | IntegerFire) else None
        if neuron and bias is not None:
            bias = bias - (1 - neuron.leak) * neuron.initial
        ends = []
        for index, term in enumerate(block.terms):
            ends += self._term(f"{name}_{index}", term, None if index else bias)
        if neuron:
            if isinstance(layer, IntegerFire) and neuron.leak not in (0, 1):
                raise NotUnderstood(
                    "An integer neuron truncates its leak, which NIR cannot say. Export the float network, "
                    'or train with neuron.tau = "none".'
                )
            ends = self._neurons(number, neuron, isinstance(layer, IntegerFire), ends)
        elif isinstance(layer, layers.Total):
            ends = self._add("output", self.nir.Output(np.array(block.shape)), ends)
        elif isinstance(layer, layers.MaxPool):
            raise NotUnderstood(f"{block.name} has max pooling, which NIR lacks. Use another model.")
        else:
            assert layer is None or isinstance(layer, Round)  # The file takes the input already rounded.
        self.ends.append(ends)

    def _term(self, name: str, term: Term, bias: Tensor | None) -> list[str]:
        """The bias joins the last weights. Sum pooling after those would multiply it, so it may need its own."""
        ends, shape, path = self.ends[term.source], self.blocks[term.source].shape, term.path
        if bias is not None and term.weighted[-1:] != [len(path) - 1]:
            like = path[-1] if path else Node(name, layers.Add(), (), 1, shape)
            path = (*path, diagonal(bias.new_ones(len(bias)), like))
        for place, node in enumerate(path):
            made = self._node(node, shape, bias if place == len(path) - 1 else None)
            ends, shape = self._add(f"{name}_{type(made).__name__.lower()}{place}", made, ends), node.shape
        return ends

    def _node(self, node: Node, shape: tuple[int, ...], bias: Tensor | None) -> Any:
        nir, layer = self.nir, node.layer
        if isinstance(layer, layers.AveragePool):
            return nir.SumPool2d(*map(np.array, (layer.kernel, layer.stride, layer.padding)))
        if isinstance(layer, layers.Reshape):
            # Libraries disagree on whether axis 0 is the batch, but not on the axes counted from the end.
            return nir.Flatten(np.array(shape), start_dim=-len(shape))
        assert isinstance(layer, layers.Conv | layers.Linear)
        weight = layer.weight.float().numpy()
        offsets = np.zeros(len(weight), np.float32) if bias is None else bias.float().numpy()
        if isinstance(layer, layers.Linear):
            return nir.Affine(weight, offsets)
        if len(shape) == 3:
            return nir.Conv2d(shape[1:], weight, layer.stride, layer.padding, layer.dilation, 1, offsets)
        padding = layer.padding if isinstance(layer.padding, str) else layer.padding[0]
        return nir.Conv1d(shape[1], weight, layer.stride[0], padding, layer.dilation[0], 1, offsets)

    def _neurons(self, number: int, neuron: Neuron, whole: bool, sources: list[str]) -> list[str]:
        nir, (leak, threshold, hard_reset, initial) = self.nir, neuron[:4]

        def each(value: Any) -> np.ndarray:
            return np.full(self.blocks[number].shape, value, dtype=np.float32)

        # Half a unit below a whole number suits the libraries that fire on reaching it as well.
        below = threshold - initial - 0.5 if whole else np.nextafter(np.float32(threshold - initial), -np.inf)
        leaky = () if leak == 1 else (each(DT / (1 - leak)), each(1 / (1 - leak)), each(0))
        if hard_reset:
            firing = each(below), each(0.0 - initial)
            node = nir.LIF(*leaky, *firing) if leaky else nir.IF(each(1 / DT), *firing)
            return self._add(spiking_node(number), node, sources)
        membrane = self._add(
            f"block{number}_membrane", nir.LI(*leaky) if leaky else nir.I(each(1 / DT)), sources
        )
        spikes = self._add(spiking_node(number), nir.Threshold(each(below)), membrane)
        (reset,) = self._add(f"block{number}_reset", nir.Scale(each(-leak * threshold)), spikes)
        self.graph.edges.append((reset, membrane[0]))
        return spikes

    def _add(self, name: str, node: Any, sources: list[str]) -> list[str]:
        self.graph.nodes[name] = node
        self.graph.edges += [(source, name) for source in sources]
        return [name]


def _neuron(layer: layers.Fire | IntegerFire) -> Neuron:
    """The simplest neuron with the same spikes. Without a second step or a memory, the reset has no effect."""
    leak, threshold, hard_reset, initial = layer.neuron[:4]
    if layer.steps == 1:
        start = int(leak * initial) if isinstance(layer, IntegerFire) else leak * initial
        return Neuron(1.0, threshold - start, True, 0.0)
    return Neuron(leak, threshold, hard_reset or leak == 0, initial)
