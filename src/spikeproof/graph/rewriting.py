"""Layers that a chip lacks, written as those that it has."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from spikeproof.graph import layers
from spikeproof.graph.layers import Node


def subsampling(index: Tensor, shape: torch.Size) -> layers.AveragePool | None:
    """Taking every n-th row and column, as a strided 1×1 convolution does, is pooling over single pixels."""
    if index.ndim != 3 or len(shape) != 3:
        return None
    rows = int(index[0, 1, 0]) // shape[2] if index.shape[1] > 1 else shape[1]
    columns = int(index[0, 0, 1]) if index.shape[2] > 1 else shape[2]
    positions = torch.arange(shape.numel()).view(shape)
    if min(rows, columns) < 1 or not torch.equal(index, positions[:, ::rows, ::columns]):
        return None
    return layers.AveragePool((1, 1), (rows, columns))


def placing(node: Node, places: Tensor) -> Node:
    """Puts a sample's entries at these flat `places` of the node's output, and zeros elsewhere."""
    index = torch.full((math.prod(node.shape),), -1)
    index[places.flatten()] = torch.arange(places.numel())
    return replace(node, layer=layers.Select(index.view(node.shape)))


def as_convolution(node: Node, layer: layers.TransposedConv, taken: torch.Size) -> tuple[Node, Node]:
    """A transposed convolution spaces its input out with zeros, and convolves that with its kernel turned round."""
    axes, index, padding = range(1, len(taken)), torch.arange(taken.numel()).view(taken), []
    for axis in axes:
        reach = layer.dilation[axis - 1] * (layer.weight.shape[axis + 1] - 1)
        padding.append(max(reach - layer.padding[axis - 1], 0))
        cut, stride = max(layer.padding[axis - 1] - reach, 0), layer.stride[axis - 1]
        spaced = torch.arange(node.shape[axis] + reach - 2 * padding[-1]) + cut
        source = torch.where((spaced % stride == 0) & (spaced // stride < taken[axis]), spaced // stride, -1)
        index = torch.nn.functional.pad(index.movedim(axis, -1), (0, 1), value=-1)[..., source].movedim(
            -1, axis
        )
    weight = (
        layer.weight.unflatten(0, (layer.groups, -1))
        .transpose(1, 2)
        .flatten(0, 1)
        .flip([a + 1 for a in axes])
    )
    conv = layers.Conv(weight, layer.bias, (1,) * len(axes), tuple(padding), layer.dilation, layer.groups)
    spacing = replace(node, layer=layers.Select(index), shape=tuple(index.shape))
    return spacing, replace(node, name=f"{node.name} (turned)", layer=conv)
