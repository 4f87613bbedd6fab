"""Folding undone: the weights that a chip holds, back in a model that can be trained.

Folding is linear in each layer's weights and in its bias. So folding the model with ones in their place shows
the factor that each meets on its way to the neurons, and dividing by that gives the model's own.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from spikeproof.graph import Graph, NotUnderstood, layers
from spikeproof.graph.folding import WEIGHTED, fold, spread
from spikeproof.graph.membranes import as_tensor
from spikeproof.graph.run import run

# In thresholds. Whole numbers often meet the threshold exactly, and floats could then end just short of it.
LEAD = 1e-5
TRACE = 1e-6  # of a bias, which float32 leaves where a file turns ≥ into >
BATCH = 32


class _Stage(NamedTuple):
    """A layer's weights and bias. Once folded, they count in thresholds of the neurons that they drive."""

    weight: Tensor
    bias: Tensor


def in_floats(export: Graph) -> Graph:
    """Folded anew. An export rounds its input to whole numbers, and shifts it with a layer of weights of its own."""
    nodes = list(export.nodes)
    for number, node in enumerate(nodes):
        if isinstance(layer := node.layer, layers.Round):
            nodes[number] = replace(node, layer=layers.Affine(layer.scale))
        elif isinstance(layer, WEIGHTED):
            if layer.bias is not None and layer.weight.flatten(1).equal(torch.eye(len(layer.weight))):
                nodes[number] = replace(node, layer=layers.Affine(shift=spread(layer.bias, len(node.shape))))
            break
    return fold(Graph(tuple(nodes)))


def border(held: Graph) -> Tensor:
    """The input that the first layer's padding stands for. A model must subtract it before it is unfolded into."""
    first = held.nodes[1].layer
    return -as_tensor(first.shift if isinstance(first, layers.Affine) else 0.0)


@torch.no_grad()
def unfold(held: Graph, own: Graph, sample: Tensor, whole_numbers: bool) -> None:
    """Set the parameters of a fresh model, so that each neuron gets as many thresholds of current as in `held`.

    That comes from `in_floats`, and `whole_numbers` says whether its export had them.
    """
    if any(node.inputs != (place,) for graph in (held, own) for place, node in enumerate(graph.nodes[1:])):
        raise NotUnderstood("Both must be plain stacks of layers, with no branches.")
    parameters = _parameters(own)
    for stage in parameters:
        stage.weight.fill_(1)
    if (found := _outline(held)) != (expected := _outline(with_ones := fold(own))):
        raise NotUnderstood(f"It has the layers {found}. The model has {expected}.")
    wanted, lead = _in_thresholds(held), LEAD * whole_numbers
    for stage, goal, factor in zip(parameters, wanted, _in_thresholds(with_ones), strict=True):
        stage.weight.copy_(goal.weight / factor.weight)
    zero, one = (_biases_at(value, own, parameters) for value in (0, 1))
    for stage, goal, at_zero, at_one in zip(parameters, wanted, zero, one, strict=True):
        if at_one.equal(at_zero) and goal.bias.abs().max() > TRACE:
            raise NotUnderstood("It has a bias in a layer where the model has none.")
        stage.bias.copy_((goal.bias + lead - at_zero) / (at_one - at_zero))
    _renormalize(own, sample)


def _outline(folded: Graph) -> str:
    """Each layer's kind with the shape of its weights, or else of its output."""
    shapes = (
        (node.layer, node.layer.weight.shape if isinstance(node.layer, WEIGHTED) else node.shape)
        for node in folded.nodes[1:]
        if not isinstance(node.layer, layers.Reshape)
    )
    return ", ".join(f"{type(layer).__name__} {'×'.join(map(str, shape))}" for layer, shape in shapes)


def _stage(layer: layers.Weighted) -> _Stage:
    """A layer without a bias gets zeros that are no part of it."""
    weight, bias = layer.weight, layer.bias
    return _Stage(weight, weight.new_zeros(len(weight)) if bias is None else bias)


def _parameters(own: Graph) -> list[_Stage]:
    """A batch norm holds the bias of the layer before it."""
    stages = []
    for layer in (node.layer for node in own.nodes):
        if isinstance(layer, WEIGHTED):
            stages.append(_stage(layer))
        elif isinstance(layer, layers.BatchNorm) and layer.bias is not None:
            stages[-1] = stages[-1]._replace(bias=layer.bias)
    return stages


def _in_thresholds(folded: Graph) -> list[_Stage]:
    stages = []
    for node in folded.nodes:
        if isinstance(layer := node.layer, WEIGHTED):
            stages.append(_stage(layer))
        elif isinstance(layer, layers.Fire) and stages:
            unit = as_tensor(layer.neuron.threshold).expand(node.shape).reshape(node.shape[0], -1).mean(1)
            weight, bias = stages[-1]
            stages[-1] = _Stage(weight / spread(unit, weight.ndim), bias / unit)
    return stages


def _biases_at(value: float, own: Graph, parameters: list[_Stage]) -> list[Tensor]:
    for stage in parameters:
        stage.bias.fill_(value)
    return [stage.bias for stage in _in_thresholds(fold(own))]


def _renormalize(own: Graph, sample: Tensor) -> None:
    """Give each batch norm the statistics of `sample`, as training will, and leave its function as it is."""
    norms = {node.inputs[0]: node.layer for node in own.nodes if isinstance(node.layer, layers.BatchNorm)}
    moments = {source: torch.zeros(2, len(norm.mean), dtype=torch.float64) for source, norm in norms.items()}
    for x in sample.split(BATCH):
        values = run(own, x)
        for source, total in moments.items():
            currents = values[source].movedim(2, 0).flatten(1).double()
            total += torch.stack([currents.mean(1), currents.square().mean(1)]) * len(x) / len(sample)
    for norm, (mean, square) in zip(norms.values(), moments.values(), strict=True):
        assert norm.weight is not None and norm.bias is not None
        scale, shift = norm.scale_and_shift()
        norm.mean.copy_(mean)
        norm.variance.copy_((square - mean**2).clamp(min=0))
        norm.weight.copy_(scale * (norm.variance + norm.eps).sqrt())
        norm.bias.copy_(shift + scale * norm.mean)
