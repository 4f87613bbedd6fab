"""Pushing bounds through a graph, to the least lead that the true class can have."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from spikeproof.graph import Graph, Node, NotUnderstood, layers
from spikeproof.graph.bounds.arithmetic import FLOAT32, LARGEST, SMALLEST, Arithmetic
from spikeproof.graph.bounds.head import Margins, split_head
from spikeproof.graph.bounds.interval import Interval
from spikeproof.graph.bounds.neurons import counts_spikes
from spikeproof.graph.bounds.rules import SOFTMAX_ERROR, bound, bound_spikes
from spikeproof.graph.bounds.sparse import Sparse, bound_sparse


def needs_only_counts(graph: Graph) -> bool:
    """Whether no layer has a use for bounds on single steps, which cost as much again as those on the sums."""

    def reads_steps(node: Node) -> bool:
        if isinstance(layer := node.layer, layers.NeuronLayer):
            return (
                isinstance(layer, layers.Integrate)
                or not counts_spikes(layer.neuron)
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


def bound_margins(
    graph: Graph,
    inputs: Interval | Sparse,
    y: Tensor,
    arithmetic: Arithmetic,
    watch: Callable[[int, Interval], None] | None = None,
) -> Margins:
    """The margins for all `inputs`, before a final softmax. They are 0 at the true class.

    A sample that could overflow gets −∞. `watch` sees the number and the bounds of each node before the head.
    """
    body, head = split_head(graph, isinstance(inputs, Sparse))
    moderate = torch.ones_like(y, dtype=torch.bool)
    for number, x in enumerate(intervals(body, inputs, arithmetic, needs_only_counts(graph))):
        if watch:
            watch(number, x)
        if arithmetic.unit:
            moderate &= (x.centre.abs() + x.radius).transpose(0, 1).flatten(1).amax(1) < LARGEST
    lowest, central = head.margins(x, y, arithmetic)
    if arithmetic.unit:
        lowest = lowest - (SOFTMAX_ERROR if head.softmax else SMALLEST)
        lowest = lowest.where(moderate[:, None] & (lowest.abs() < LARGEST), -torch.inf)
    return Margins(lowest.scatter(1, y[:, None], 0.0), central)


def _box(x: Interval | Sparse) -> Interval:
    return x.box() if isinstance(x, Sparse) else x
