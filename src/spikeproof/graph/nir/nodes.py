"""A NIR node as layers of a graph."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from spikeproof.errors import InputError
from spikeproof.graph import layers
from spikeproof.graph.membranes import compact, everywhere
from spikeproof.graph.nir.file import kind
from spikeproof.graph.nir.readings import NEURONS, Parameters, Reading, without_leading_ones
from spikeproof.nn.step import Neuron

MAX_DELAY = 1 << 16  # steps
Shape = tuple[int, ...]


def layers_for(node: Any, shape: Shape, reading: Reading, dt: float) -> list[layers.Layer]:
    """What the node does to an input of `shape`, in float64 but for weights. Their `steps` are still 1."""
    name = kind(node)
    if name in reading.lacks:
        raise InputError("its importer cannot run this type of node")
    if name in (*NEURONS, "Delay", "Scale"):
        _require_fit(without_leading_ones(node.input_type["input"]), shape)
    if name in NEURONS:
        return [neuron_layer(reading.neuron(Parameters(node), dt))]
    match name:
        case "Delay":
            steps = (Parameters(node).delay / dt).round()
            if not 0 <= steps.min() <= steps.max() <= MAX_DELAY:
                raise InputError(f"it needs delays from 0 to {MAX_DELAY:,} steps of dt = {dt:g}")
            return [layers.Delay(steps.long())]
        case "Scale":
            return [layers.Affine(Parameters(node).scale)]
        case "Affine" | "Linear":
            weight, bias = _array(node.weight), _array(node.bias) if name == "Affine" else None
            if weight.ndim > 2 and reading.lacks:
                raise InputError("its importer cannot run a stack of matrices")
            return _matrices(weight, bias, shape)
        case "Conv1d" | "Conv2d":
            if node.groups != 1 and reading.lacks:
                raise InputError("its importer cannot run a grouped convolution")
            axes = 1 if name == "Conv1d" else 2
            if len(shape) != axes + 1 or node.weight.ndim != axes + 2:
                raise InputError(f"it has weights of {list(node.weight.shape)}, and gets {list(shape)}")
            stride, padding, dilation = _sizes(node, axes, "stride", "padding", "dilation")
            return [
                layers.Conv(
                    _array(node.weight), _array(node.bias), stride, padding, dilation, int(node.groups)
                )
            ]
        case "SumPool2d" | "AvgPool2d":
            kernel, stride, padding = _sizes(node, 2, "kernel_size", "stride", "padding")
            if name == "AvgPool2d":
                return [layers.AveragePool(kernel, stride, padding)]
            return [layers.AveragePool(kernel, stride, (0, 0) if reading.lacks else padding, divisor=1)]
        case "Flatten":
            # These importers hand the axes to PyTorch as they stand, so that axis 1 is a sample's first.
            shift = 0 if reading.flatten_counts_batch else 1
            first, last = (
                max(n + shift, 1) if n >= 0 else n for n in (int(node.start_dim), int(node.end_dim))
            )
            return [layers.Reshape(tuple(torch.empty(0, *shape).flatten(first, last).shape[1:]))]
    return []


def neuron_layer(neuron: Neuron) -> layers.Layer:
    if neuron.most_spikes:
        return layers.Fire(neuron, 1)
    if everywhere(neuron.leak == 0) and not neuron.synapse:
        return layers.Affine(neuron.gain, neuron.drift)
    return layers.Integrate(neuron, 1)


def in_float32(layer: layers.Layer) -> layers.Layer:
    """As the libraries hold it, and with one number for what all neurons share."""
    layer = layer.map(Tensor.float)
    return type(layer)(compact(layer.neuron), 1) if isinstance(layer, layers.NeuronLayer) else layer


def _matrices(weight: Tensor, bias: Tensor | None, shape: Shape) -> list[layers.Layer]:
    """Axes of the weight before its last two hold separate matrices, as the groups of a convolution do."""
    *stack, rows, columns = weight.shape
    bias = None if bias is None else bias.reshape(*stack, rows).flatten()
    if not stack:
        return [layers.Linear(weight, bias)]
    if shape != (*stack, columns):
        raise InputError(f"it has weights of {list(weight.shape)}, and gets {list(shape)}")
    groups = layers.Conv(weight.reshape(-1, columns, 1), bias, (1,), (0,), (1,), math.prod(stack))
    return [layers.Reshape((math.prod(shape), 1)), groups, layers.Reshape((*stack, rows))]


def _require_fit(parameters: Shape, shape: Shape) -> None:
    pairs = zip(reversed(parameters), reversed(shape), strict=False)
    if len(parameters) > len(shape) or any(own not in (1, size) for own, size in pairs):
        raise InputError(f"its parameters have the shape {list(parameters)}, and it gets {list(shape)}")


def _array(values: Any) -> Tensor:
    return torch.as_tensor(np.asarray(values)).float()


def _sizes(node: Any, axes: int, *keys: str) -> list[Any]:
    """Each setting as an integer for each axis, or as a word such as "same"."""
    values = (getattr(node, key) for key in keys)
    return [v if isinstance(v, str) else tuple(np.broadcast_to(v, axes).astype(int).tolist()) for v in values]
