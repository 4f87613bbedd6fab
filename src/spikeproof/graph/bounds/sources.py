"""The parameters that set a layer of neurons' currents, which training may shift and stretch."""

import torch
from torch import nn

from spikeproof.graph import Graph, layers
from spikeproof.graph.bounds import steady

Source = layers.Weighted | layers.BatchNorm


def source_of(graph: Graph, number: int) -> Source | None:
    """The layer whose weight, and bias if it has one, set the currents of the neurons `number` and nothing else.

    The neurons that one of its channels drives are all alike.
    """
    fire, shape = graph.nodes[number].layer, graph.nodes[number].shape
    assert isinstance(fire, layers.Fire)
    if not torch.as_tensor(fire.neuron.gain).gt(0).all():
        return None
    while len(graph.readers(number := graph.nodes[number].inputs[0])) == 1:
        layer = graph.nodes[number].layer
        if isinstance(layer, Source):
            own = [tensor for tensor in (layer.weight, layer.bias) if tensor is not None]
            uses = sum(
                tensor is part for node in graph.nodes for tensor in node.layer.tensors() for part in own
            )
            if layer.weight is None or uses != len(own) or not all(isinstance(t, nn.Parameter) for t in own):
                return None
            by_channel = graph.nodes[number].shape[0] == shape[0] == len(own[-1])
            allowed = (shape[0] if by_channel else 1, *[1] * (len(shape) - 1))
            shapes = (tensor.shape for tensor in steady.tensors_of(fire.neuron))
            return layer if torch.broadcast_shapes(allowed, *shapes) == allowed else None
        averages = isinstance(layer, layers.AveragePool) and not (layer.divisor or any(layer.padding))
        if not (averages or isinstance(layer, layers.MaxPool | layers.Reshape)):
            return None
    return None
