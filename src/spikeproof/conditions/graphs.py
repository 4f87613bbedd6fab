"""Faults in a graph, which is how integer networks, NIR files and other libraries' neurons are reached."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from spikeproof.conditions.faults import Faults, whole_width
from spikeproof.graph.layers import Conv, Fire, Graph, Layer, Linear, NeuronLayer, Node
from spikeproof.nn.step import Neuron, NeuronState


class _FaultyFire(Fire):
    sent: Callable[[Tensor], Tensor]

    def advance(self, *inputs: Tensor, state: NeuronState | None = None, **firing: Any) -> tuple[Tensor, Any]:
        spikes, after = super().advance(*inputs, state=state, **firing)
        return self.sent(spikes), after


def weights_in(graph: Graph) -> list[Tensor]:
    return [node.layer.weight for node in graph.nodes if isinstance(node.layer, Conv | Linear)]


def faulty_graph(graph: Graph, faults: Faults, like: Tensor, bits: int | None = None) -> Graph:
    """`like` has the device and the type to draw in. `bits` is what the network says of its whole weights."""
    weights = [weight.to(torch.promote_types(weight.dtype, like.dtype)) for weight in weights_in(graph)]
    width, floats = whole_width(weights, bits) if faults.bits else None, iter(weights)

    def layer_of(name: str, node: Node) -> Layer:
        layer = node.layer
        if isinstance(layer, Conv | Linear):
            return replace(layer, weight=faults.weight(name, next(floats), width))
        if not isinstance(layer, NeuronLayer):
            return layer
        neuron = _mismatched(name, layer.neuron, faults, node.shape, like)
        if isinstance(layer, Fire):
            return _FaultyFire(neuron, layer.steps, partial(faults.spikes, name))
        return replace(layer, neuron=neuron)

    return Graph(tuple(replace(node, layer=layer_of(str(n), node)) for n, node in enumerate(graph.nodes)))


def _mismatched(name: str, neuron: Neuron, faults: Faults, shape: tuple[int, ...], like: Tensor) -> Neuron:
    return neuron._replace(
        leak=faults.leak(name, neuron.leak, shape, like),
        threshold=faults.threshold(name, neuron.threshold, shape, like),
        synapse=neuron.synapse and _mismatched(f"{name} synapse", neuron.synapse, faults, shape, like),
    )
