"""Starting from a NIR file: its folded weights, back in a model that can be trained.

Folding is linear in each layer's weights and in its bias. So folding the model with ones in their place shows
the factor that each meets on its way to the neurons, and dividing by that gives the model's own.
"""

import warnings
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from spikeproof.errors import InputError
from spikeproof.graph import Graph, NotUnderstood, layers, walk
from spikeproof.graph.folding import WEIGHTED, fold, spread
from spikeproof.graph.membranes import as_tensor
from spikeproof.graph.nir.network import load_nir
from spikeproof.graph.run import run
from spikeproof.models.classifier import Classifier
from spikeproof.nn.modes import evaluating

# In thresholds. Whole numbers often meet the threshold exactly, and floats could then end just short of it.
LEAD = 1e-5
LEAST_AGREEMENT = 0.9
BATCH = 32


class _Stage(NamedTuple):
    """A layer's weights and bias. Once folded, they count in thresholds of the neurons that they drive."""

    weight: Tensor
    bias: Tensor


@torch.no_grad()
def take_weights(path: Path, model: nn.Module, sample: Tensor) -> None:
    """Give each neuron of the fresh `model` as many thresholds of current as it has in the file."""
    if not isinstance(model, Classifier):
        raise InputError(f"{path} is a NIR file, which can start only a built-in model. Give a checkpoint.")
    if not (network := load_nir(path)).is_export:
        raise InputError(
            f"{path} does not say how its neurons are stepped. Pass it through `spikeproof export` with its "
            "--reading and --dt, and start from the result."
        )
    try:
        with evaluating(model):
            held = fold(_in_floats(network.graph(sample)))
            model.get_buffer("layers.normalize.mean").copy_(_border(held))
            _unfold(held, own := walk(model, sample[:2]))
            _renormalize(own, sample)
            same = [model(x).argmax(1) == network(x).argmax(1) for x in sample.split(BATCH)]
    except NotUnderstood as reason:
        raise InputError(f"{path} cannot start this model. {reason}") from None
    if (share := float(torch.cat(same).float().mean())) < LEAST_AGREEMENT:
        warnings.warn(
            f"With the weights of {path}, the model gives the file's class for only {share:.0%} of {len(sample)} "
            "training samples. A NIR file sets neither steps nor neuron, so give those that it was made with.",
            stacklevel=2,
        )


def _in_floats(held: Graph) -> Graph:
    """An export rounds its input to whole numbers, and shifts it with a layer of weights of its own."""
    nodes = list(held.nodes)
    for number, node in enumerate(nodes):
        if isinstance(layer := node.layer, layers.Round):
            nodes[number] = replace(node, layer=layers.Affine(layer.scale))
        elif isinstance(layer, WEIGHTED):
            if layer.bias is not None and layer.weight.flatten(1).equal(torch.eye(len(layer.weight))):
                nodes[number] = replace(node, layer=layers.Affine(shift=spread(layer.bias, len(node.shape))))
            break
    return Graph(tuple(nodes))


def _border(held: Graph) -> Tensor:
    """The input that the first layer's padding stands for."""
    first = held.nodes[1].layer
    return -as_tensor(first.shift if isinstance(first, layers.Affine) else 0.0)


def _unfold(held: Graph, own: Graph) -> None:
    if any(node.inputs != (number,) for graph in (held, own) for number, node in enumerate(graph.nodes[1:])):
        raise NotUnderstood("Both must be plain stacks of layers, with no branches.")
    wanted, parameters = _in_thresholds(held), _parameters(own)
    found, expected = ([list(stage.weight.shape) for stage in stages] for stages in (wanted, parameters))
    if found != expected:
        raise NotUnderstood(f"Its weights are {found}, and the model's {expected}. Give its model and width.")
    for stage in parameters:
        stage.weight.fill_(1)
    for stage, goal, factor in zip(parameters, wanted, _in_thresholds(fold(own)), strict=True):
        stage.weight.copy_(goal.weight / factor.weight)
    zero, one = (_biases_at(value, own, parameters) for value in (0, 1))
    for stage, goal, at_zero, at_one in zip(parameters, wanted, zero, one, strict=True):
        stage.bias.copy_((goal.bias + LEAD - at_zero) / (at_one - at_zero))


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
