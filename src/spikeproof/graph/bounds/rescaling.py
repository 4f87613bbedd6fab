"""Training in the units of each neuron's band, so that one learning rate serves every library and layer.

The bounds give a neuron a gradient only within its band. In a plainly trained network most currents may lie far
below it, and the neurons that a growing ε pushes further down never come back. Nor do those of a wide layer with no
batch norm: its inputs are all positive, so one step of Adam moves its currents by many thresholds.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from spikeproof.graph import Graph, layers
from spikeproof.graph.bounds import steady
from spikeproof.graph.bounds.sharpening import timing_matters
from spikeproof.graph.bounds.sources import Source, source_of
from spikeproof.graph.run import run

FULL_STEP_TERMS = 16  # A sum of up to so many products takes whole steps.
LEAST_SPREAD = 1e-6  # Currents that vary less than this are left as they are.


@torch.no_grad()
def recentre(graph: Graph, x: Tensor, sharp: bool) -> None:
    """Give a hidden channel's currents on `x` the middle of its band as mean, and the band's width as deviation.

    Without a bias, their root mean square becomes the band's end. This changes the model's own parameters.
    """
    for number, source, first, last in _hidden_neurons(graph, sharp):
        weight, bias, middle = source.weight, source.bias, (first + last) / 2
        assert weight is not None
        if isinstance(source, layers.BatchNorm):
            mean, deviation = (torch.zeros_like(weight) if bias is None else bias), weight.abs()
        elif isinstance(source, layers.Conv | layers.Linear):
            (before,) = graph.nodes[number].inputs
            currents = run(Graph(graph.current().nodes[: before + 1]), x)[-1].flatten(0, 1)
            if isinstance(source, layers.Linear) and currents.shape[-1] != len(weight):
                continue
            by_channel = (
                currents.reshape(-1, len(weight)).T
                if isinstance(source, layers.Linear)
                else currents.reshape(len(currents), len(weight), -1).transpose(0, 1).flatten(1)
            )
            deviation, mean = torch.std_mean(by_channel, 1, correction=0)
        else:
            continue
        size, wanted = (deviation.hypot(mean), last.abs()) if bias is None else (deviation, last - first)
        factor = torch.where(size > LEAST_SPREAD, wanted / size, 1.0)
        if bias is not None:
            bias.copy_((bias - mean) * factor + middle)
        weight.mul_(factor.view(-1, *[1] * (weight.ndim - 1)))


@torch.no_grad()
def step_shares(graph: Graph, sharp: bool) -> dict[Tensor, float]:
    """For the hidden layers' parameters, the factor on their optimizer's steps."""
    shares: dict[Tensor, float] = {}
    for number, node in enumerate(graph.nodes):
        readers = (graph.nodes[reader].layer for reader in graph.readers(number))
        normalized = all(isinstance(reader, layers.BatchNorm) for reader in readers)
        # A ReLU has no band to leave, and learns faster with whole steps.
        fires = any(isinstance(layer, layers.Fire) for layer in graph.after(number))
        if isinstance(node.layer, layers.Weighted) and _is_hidden(graph, number) and fires and not normalized:
            shares[node.layer.weight] = min(1.0, math.sqrt(FULL_STEP_TERMS / node.layer.terms))
    for _, source, first, last in _hidden_neurons(graph, sharp):
        for tensor in source.weight, source.bias:
            if tensor is not None:
                shares[tensor] = shares.get(tensor, 1.0) * float((last - first).mean())
    return {tensor: share for tensor, share in shares.items() if isinstance(tensor, torch.nn.Parameter)}


def _hidden_neurons(graph: Graph, sharp: bool) -> Iterator[tuple[int, Source, Tensor, Tensor]]:
    """Each layer that has a source which is being trained, with the currents between which it has a gradient."""
    for number, node in enumerate(graph.nodes):
        if not (isinstance(fire := node.layer, layers.Fire) and _is_hidden(graph, number)):
            continue
        if (source := source_of(graph, number)) and all(
            tensor is None or tensor.requires_grad for tensor in (source.weight, source.bias)
        ):
            like = source.tensors()[0]
            find = steady.onset if sharp and timing_matters(graph, number) else steady.band
            first, last = (
                torch.as_tensor(end).to(like).flatten() for end in find(fire.neuron, fire.steps, like)
            )
            if (last > first).all():
                yield number, source, first, last


def _is_hidden(graph: Graph, number: int) -> bool:
    return any(isinstance(layer, layers.Weighted) for layer in graph.after(number))
