"""The modules that a walk does not look into: neurons, STOD's kernels, and networks that know their graph."""

import inspect
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from spikeproof.graph import layers
from spikeproof.graph.layers import Graph, Layer, NotUnderstood
from spikeproof.graph.tracing.leaves import Leaf
from spikeproof.graph.tracing.views import Builder, Rows, Unread, View
from spikeproof.nn.modes import hooked

RESET = "reads a neuron's state after its reset, or its synapse; read its spikes, or a membrane that is never reset"


def arguments_of(module: nn.Module, args: tuple, named: dict[str, Any]) -> list[Any]:
    """The input, and then the other arguments in their order."""
    given = inspect.signature(module.forward).bind(*args, **named)
    given.apply_defaults()
    return [*given.args, *given.kwargs.values()]


def count_steps(model: nn.Module, x: Tensor, leaves: dict[nn.Module, Leaf]) -> dict[nn.Module, int]:
    """For how many steps each neuron that carries a state runs. A module may serve several layers or batches."""
    steps, starts, left = Counter[nn.Module](), Counter[nn.Module](), dict[nn.Module, list[Any]]()

    def enter(module: nn.Module, args: tuple, named: dict[str, Any]) -> None:
        leaf, (x, *given) = leaves[module], arguments_of(module, args, named)
        state, sequence = leaf.state_before(given), leaf.as_steps(x)
        # A neuron that got no current yet looks fresh, but its state is the very one that it left.
        goes_on = len(state) and left.get(module) == _marks(state)
        steps[module] += len(sequence)
        starts[module] += not goes_on and leaf.is_fresh(state, sequence[0])

    def leave(module: nn.Module, _: tuple, returned: Any) -> None:
        left[module] = _marks(leaves[module].results(returned)[1])

    with hooked(leaves, enter, leave, with_kwargs=True):
        model(x.clone())
    return {module: steps[module] // max(starts[module], 1) for module in steps}


def _marks(state: Sequence[Any]) -> list[Any]:
    return [(part.data_ptr(), part._version) if isinstance(part, Tensor) else None for part in state]


def in_time(graph: Builder, x: View, first: int = 0, steps: int | None = None) -> Rows:
    """x [T, N, ...], which must be the steps from `first` on of a sequence of `steps`, or a repeated constant."""
    if x.ndim > 2:
        rows = graph.rows(x, 2)
        length = graph.nodes[rows.node].steps
        wanted = step_numbers(graph, rows, first) if length > 1 else rows.numbers[:1].expand_as(rows.numbers)
        if length in (1, steps or len(wanted)) and torch.equal(rows.numbers, wanted):
            return rows
    raise NotUnderstood(
        "is not laid out as its steps in their order; check --layout, and that the model resets its neurons once a pass"
    )


def step_numbers(graph: Builder, rows: Rows, first: int) -> Tensor:
    return (
        rows.numbers[:1] % graph.batch + graph.batch * torch.arange(first, first + len(rows.numbers))[:, None]
    )


def take_layer(graph: Builder, layer: Layer, x: View) -> View:
    """For a module from [T, N, ...] to [T, N, ...] that has no state."""
    rows = in_time(graph, x)
    return graph.view(Rows(graph.add(layer, rows.node), step_numbers(graph, rows, 0)))


def take_neurons(
    graph: Builder,
    leaf: Leaf,
    parts: tuple[Layer | None, layers.NeuronLayer, Layer | None],
    x: View,
    state: Sequence[View] | None,
    fitted: Callable[[Tensor, tuple[int, ...]], Tensor],
) -> tuple[View, Callable[[int], View]]:
    """One call, which begins a sequence if `state` is None. A loop over time comes to one node at every step.

    Gives the output as [T, N, ...], and a function for each part of the state that the call leaves.
    """
    before, neurons, after = parts
    first = 0 if state is None else graph.step_of(state[0]) + 1
    rows = in_time(graph, x, first, neurons.steps)
    source = graph.add(before, rows.node) if before else rows.node
    shape, numbers = graph.nodes[source].shape, step_numbers(graph, rows, first)
    neurons = neurons.map(lambda tensor: fitted(tensor, shape))
    node = graph.add(neurons, source)

    def state_at(numbers: Tensor, part: int) -> View:
        if part == leaf.membrane_part:
            return graph.view(
                Rows(graph.add(layers.Integrate(neurons.neuron, neurons.steps), source), numbers)
            )
        return graph.view(Rows(graph.add(Unread(RESET, part), node), numbers))

    for part, found in enumerate(state or ()):
        wanted = state_at(numbers[0] - graph.batch, part)
        if found.node != wanted.node or not torch.equal(found.positions, wanted.positions):
            raise NotUnderstood(
                "goes on from another state than the one that these neurons left; only a feed-forward network "
                "whose layers each get one sequence has bounds"
            )
    if first + len(numbers) > neurons.steps:
        raise NotUnderstood("runs for different numbers of steps; give each layer of neurons its own module")
    output = graph.add(after.map(lambda tensor: fitted(tensor, shape)), node) if after else node
    return graph.view(Rows(output, numbers)), partial(state_at, numbers[-1])


def take_graph(graph: Builder, inner: Graph, x: View) -> View:
    """The nodes of a network that knows them."""
    entry = inner.nodes[0]
    if entry.layer.settings()["frames"]:
        rows = in_time(graph, replace(x, positions=x.positions.transpose(0, 1)))
        samples = rows.numbers[0]
    else:
        rows = graph.rows(x, 1)
        samples = rows.numbers
        if graph.nodes[rows.node].steps > 1:
            raise NotUnderstood("takes a whole sample as one step")
    places = [rows.node, *range(len(graph.nodes), len(graph.nodes) + len(inner.nodes) - 1)]
    graph.nodes += [replace(node, inputs=tuple(places[n] for n in node.inputs)) for node in inner.nodes[1:]]
    graph.given.update(places[1:])
    return graph.view(Rows(places[-1], samples))
