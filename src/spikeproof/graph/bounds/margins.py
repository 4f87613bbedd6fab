"""Pushing bounds through a graph, to the least lead that the true class can have."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from spikeproof.graph import Graph, Node, NotUnderstood, layers
from spikeproof.graph.bounds.arithmetic import FLOAT32, LARGEST, SMALLEST, Arithmetic
from spikeproof.graph.bounds.interval import Interval
from spikeproof.graph.bounds.neurons import counts_spikes
from spikeproof.graph.bounds.rules import AFFINE_ROUNDINGS, SOFTMAX_ERROR, bound, bound_spikes, roundings
from spikeproof.graph.bounds.sparse import Sparse, bound_sparse


class Margins(NamedTuple):
    """The true class's logit minus each logit, [N, classes]: at its lower bound, and at the interval's centre."""

    lowest: Tensor
    central: Tensor


def needs_only_counts(graph: Graph) -> bool:
    """Whether no layer has a use for bounds on single steps, which cost as much again as those on the sums."""

    def reads_steps(node: Node) -> bool:
        if isinstance(layer := node.layer, layers.NeuronLayer):
            return (
                not counts_spikes(layer.neuron)
                or layer.neuron.floor is not None
                or bool(layer.neuron.synapse)
            )
        in_time = any(graph.nodes[source].steps > 1 for source in node.inputs)
        return in_time and isinstance(layer, layers.Monotone) and not isinstance(layer, layers.Round)

    return not any(map(reads_steps, graph.nodes))


def intervals(
    graph: Graph, inputs: Interval | Sparse, arithmetic: Arithmetic, counts_only: bool | None = None
) -> Iterator[Interval]:
    """Bounds on each node's output, in the graph's order."""
    counts_only = needs_only_counts(graph) if counts_only is None else counts_only
    last_reader = {source: number for number, node in enumerate(graph.nodes) for source in node.inputs}
    rounds = (number for number, node in enumerate(graph.nodes) if node.layer.whole_numbers)
    alive, exact_from = {0: inputs}, next(rounds, 0) if arithmetic.rounds_input else 0
    yield _box(inputs)
    for number, node in enumerate(graph.nodes[1:], 1):
        try:
            if max(node.inputs) >= number:
                raise NotUnderstood("closes a cycle, and only feed-forward networks have bounds")
            allowance = FLOAT32 if number < exact_from else arithmetic
            alive[number] = _bound_node(node, [alive[n] for n in node.inputs], allowance, counts_only)
        except NotUnderstood as reason:
            raise NotUnderstood(f"The layer {node.name or type(node.layer).__name__} {reason}.") from None
        yield _box(alive[number])
        alive = {kept: x for kept, x in alive.items() if last_reader.get(kept, 0) > number}


def _bound_node(
    node: Node, given: list[Interval | Sparse], arithmetic: Arithmetic, counts_only: bool
) -> Interval | Sparse:
    if isinstance(node.layer, layers.Fire):
        return bound_spikes(node.layer, arithmetic, _box(given[0]), counts_only)
    if isinstance(node.layer, layers.Delay):
        return bound(node.layer, arithmetic, _box(given[0]).over(node.steps))
    if len(given) == 1 and isinstance(given[0], Sparse):
        return bound_sparse(node.layer, arithmetic, given[0])
    return bound(node.layer, arithmetic, *map(_box, given))


def bound_margins(graph: Graph, inputs: Interval | Sparse, y: Tensor, arithmetic: Arithmetic) -> Margins:
    """The margins for all `inputs`, before a final softmax. They are 0 at the true class.

    Where the logits come from a linear head, the two rows of weights are subtracted before they are bounded,
    so that what both classes have in common cancels. A sample that could overflow gets −∞.
    """
    body, head = _split_head(graph, isinstance(inputs, Sparse))
    moderate = torch.ones_like(y, dtype=torch.bool)
    for x in intervals(body, inputs, arithmetic, needs_only_counts(graph)):
        if arithmetic.unit:
            moderate &= (x.centre.abs() + x.radius).transpose(0, 1).flatten(1).amax(1) < LARGEST
    if head.linear is None:
        x = arithmetic.widen(x.per_step(), head.roundings)
        lowest, central = x.lower[0].gather(1, y[:, None]) - x.upper[0], _leads(x.centre[0], y)
    else:
        lowest, central = _head_margins(head, x, y, arithmetic)
    # The factor comes last, so that a tie between two logits of an integer network stays exact.
    lowest, central = lowest * head.factor, central * head.factor
    if arithmetic.unit:
        lowest = lowest - (SOFTMAX_ERROR if head.softmax else SMALLEST)
        lowest = lowest.where(moderate[:, None] & (lowest.abs() < LARGEST), -torch.inf)
    return Margins(lowest.scatter(1, y[:, None], 0.0), central)


def _leads(logits: Tensor, y: Tensor) -> Tensor:
    return logits.gather(1, y[:, None]) - logits


def _box(x: Interval | Sparse) -> Interval:
    return x.box() if isinstance(x, Sparse) else x


class _Head(NamedTuple):
    """How a graph ends: a linear layer, a readout, a positive factor and a softmax, each of which may be absent."""

    linear: layers.Linear | None
    readout: layers.Total | layers.LastStep
    factor: float
    softmax: bool
    roundings: int  # after the readout


def _split_head(graph: Graph, sparse: bool) -> tuple[Graph, _Head]:
    nodes, factor, count = list(graph.nodes), 1.0, 0

    def last() -> layers.Layer | None:
        return nodes[-1].layer if nodes[-1].inputs == (len(nodes) - 2,) else None

    def take(kind: Any) -> Any:
        return nodes.pop().layer if isinstance(last(), kind) else None

    def is_factor(layer: layers.Layer | None) -> bool:
        plain = isinstance(layer, layers.Affine) and not layer.tensors()
        return plain and layer.shift == 0 and 1 / LARGEST < factor * layer.scale < LARGEST  # type: ignore[union-attr]

    softmax = take(layers.Softmax)
    while is_factor(last()):
        factor, count = factor * take(layers.Affine).scale, count + AFFINE_ROUNDINGS
    head = _Head(
        None, layers.Total(1, False), factor, bool(softmax), count + AFFINE_ROUNDINGS * bool(softmax)
    )
    before, readout = tuple(nodes), take(layers.Total | layers.LastStep)
    # A head that reads the input itself spends an l0 budget as a first layer does.
    hidden = any(isinstance(node.layer, layers.Weighted) for node in nodes[:-1])
    if (hidden or not sparse) and len(nodes[-1].shape) == 1 and (linear := take(layers.Linear)):
        return Graph(tuple(nodes)), head._replace(linear=linear, readout=readout or head.readout)
    return Graph(before), head


def _head_margins(head: _Head, x: Interval, y: Tensor, arithmetic: Arithmetic) -> Margins:
    assert head.linear
    weight, total = head.linear.weight, head.readout
    if isinstance(total, layers.LastStep):
        x, total = bound(total, arithmetic, x), layers.Total(1, False)
    bias = weight.new_zeros(len(weight)) if head.linear.bias is None else head.linear.bias
    steps = total.steps
    sums = x.total(steps)
    central = _leads(sums.centre[0] @ weight.T + steps * bias, y)
    differences = (weight.index_select(0, y)[:, None] - weight).abs()
    spread = (differences @ sums.radius[0, :, :, None])[..., 0]
    lowest = central - spread
    if arithmetic.unit:
        # The model rounds each logit on its own, so these errors do not cancel.
        count, size = roundings(head.linear) + steps + 2 + head.roundings, x.over(steps).size().sum(0)
        errors = arithmetic.error(size, count) @ weight.abs().T + steps * arithmetic.error(bias.abs(), count)
        lowest = lowest - errors - errors.gather(1, y[:, None])
    return Margins(lowest / steps, central / steps) if total.mean else Margins(lowest, central)
