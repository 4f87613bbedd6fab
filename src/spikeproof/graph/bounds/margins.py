"""Pushing bounds through a graph, to the least lead that the true class can have."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from spikeproof.graph import Graph, layers
from spikeproof.graph.bounds import integer  # noqa: F401 (adds its rules to `bound`)
from spikeproof.graph.bounds.arithmetic import LARGEST, Arithmetic
from spikeproof.graph.bounds.interval import Interval
from spikeproof.graph.bounds.rules import bound, roundings
from spikeproof.graph.bounds.sparse import Sparse, bound_sparse


class Margins(NamedTuple):
    """The true class's logit minus each logit, [N, classes]: at its lower bound, and at the interval's centre."""

    lowest: Tensor
    central: Tensor


def intervals(graph: Graph, inputs: Interval | Sparse, arithmetic: Arithmetic) -> Iterator[Interval]:
    """Bounds on each node's output, in the graph's order."""
    last_reader = {source: number for number, node in enumerate(graph.nodes) for source in node.inputs}
    alive = {0: inputs}
    yield _box(inputs)
    for number, node in enumerate(graph.nodes[1:], 1):
        given = [alive[source] for source in node.inputs]
        if len(given) == 1 and isinstance(given[0], Sparse):
            alive[number] = bound_sparse(node.layer, arithmetic, given[0])
        else:
            alive[number] = bound(node.layer, arithmetic, *map(_box, given))
        yield _box(alive[number])
        alive = {kept: x for kept, x in alive.items() if last_reader.get(kept, 0) > number}


def bound_margins(graph: Graph, inputs: Interval | Sparse, y: Tensor, arithmetic: Arithmetic) -> Margins:
    """The margins for all `inputs`. They are 0 at the true class.

    Where the logits come from a linear head, the two rows of weights are subtracted before they are bounded,
    so that what both classes have in common cancels. A sample that could overflow gets −∞.
    """
    last = graph.nodes[-1].layer
    if not arithmetic.unit and isinstance(last, layers.Affine) and _is_positive_factor(last):
        # An integer network scales its logits last, so that a tie between two of them stays exact.
        lowest, central = bound_margins(replace(graph, nodes=graph.nodes[:-1]), inputs, y, arithmetic)
        return Margins(lowest * last.scale, central * last.scale)
    body, head, total = _split_head(graph, isinstance(inputs, Sparse))
    moderate = torch.ones_like(y, dtype=torch.bool)
    for x in intervals(body, inputs, arithmetic):
        if arithmetic.unit:
            moderate &= (x.centre.abs() + x.radius).transpose(0, 1).flatten(1).amax(1) < LARGEST
    if head is None:
        x = arithmetic.widen(x, 0)
        lowest, central = x.lower[0].gather(1, y[:, None]) - x.upper[0], _leads(x.centre[0], y)
    else:
        lowest, central = _head_margins(head, total, x, y, arithmetic)
    if arithmetic.unit:
        lowest = lowest.where(moderate[:, None] & (lowest.abs() < LARGEST), -torch.inf)
    return Margins(lowest.scatter(1, y[:, None], 0.0), central)


def _leads(logits: Tensor, y: Tensor) -> Tensor:
    return logits.gather(1, y[:, None]) - logits


def _is_positive_factor(layer: layers.Affine) -> bool:
    return (
        isinstance(layer.scale, float) and isinstance(layer.shift, float) and layer.scale > 0 == layer.shift
    )


def _box(x: Interval | Sparse) -> Interval:
    return x.box() if isinstance(x, Sparse) else x


def _split_head(graph: Graph, sparse: bool) -> tuple[Graph, layers.Linear | None, layers.Total]:
    """The graph up to a last linear layer, that layer, and the sum over time that follows it."""
    nodes, total = graph.nodes, layers.Total(1, mean=False)
    if isinstance(last := nodes[-1].layer, layers.Total):
        nodes, total = nodes[:-1], last
    # A head that reads the input itself spends an l0 budget as a first layer does.
    hidden = any(isinstance(node.layer, layers.Conv | layers.Linear) for node in nodes[:-1])
    if isinstance(nodes[-1].layer, layers.Linear) and (hidden or not sparse):
        return replace(graph, nodes=nodes[:-1]), nodes[-1].layer, total
    return graph, None, total


def _head_margins(
    head: layers.Linear, total: layers.Total, x: Interval, y: Tensor, arithmetic: Arithmetic
) -> Margins:
    weight, steps = head.weight, total.steps
    bias = weight.new_zeros(len(weight)) if head.bias is None else head.bias
    sums = x.total(steps)
    central = _leads(sums.centre[0] @ weight.T + steps * bias, y)
    differences = (weight.index_select(0, y)[:, None] - weight).abs()
    spread = (differences @ sums.radius[0, :, :, None])[..., 0]
    lowest = central - spread
    if arithmetic.unit:
        # The model rounds each logit on its own, so these errors do not cancel.
        size = arithmetic.error(x.running(steps).size()[-1], roundings(head) + steps + 2)
        errors = size @ weight.abs().T + steps * arithmetic.error(bias.abs(), roundings(head) + steps + 2)
        lowest = lowest - errors - errors.gather(1, y[:, None])
    return Margins(lowest / steps, central / steps) if total.mean else Margins(lowest, central)
