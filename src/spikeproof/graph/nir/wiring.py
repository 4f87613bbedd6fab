"""Joining a NIR file's nodes into a graph: their order, their shapes, and where the cycles are cut."""

import math
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import networkx as nx
import numpy as np
import torch
from torch import Tensor

from spikeproof.errors import InputError, unknown
from spikeproof.graph import Node, layers
from spikeproof.graph.membranes import everywhere
from spikeproof.graph.nir.file import Edge, FlatGraph, kind
from spikeproof.graph.nir.nodes import Shape, in_float32, layers_for
from spikeproof.graph.nir.readings import NEURONS, READINGS, without_leading_ones

MAX_VALUES = 1 << 26  # that all nodes together put out for one sample in one step


class Wiring:
    """The part of a file that leads to one output. A Threshold that resets its integrator becomes one neuron."""

    def __init__(self, file: FlatGraph, output: str | None, reading: str, dt: float) -> None:
        self.file, self.reading, self.dt = file, reading, dt
        self.start, self.output = _ends(file, output)
        if file.entered and READINGS[reading].lacks:
            raise InputError(
                f"The importer of {reading} cannot run an edge to {file.entered[0]!r} inside a nested graph. "
                "Use another --reading."
            )
        self.edges = nx.DiGraph(sorted(file.edges))
        self.edges.add_nodes_from([self.start, self.output])
        used = {self.start, self.output, *nx.ancestors(self.edges, self.output)}
        self.edges.remove_nodes_from(set(self.edges) - used)
        if unfed := used - {self.start} - nx.descendants(self.edges, self.start):
            raise InputError(f"No path leads from the graph's input to the node {min(unfed)!r}. Connect it.")
        if self.edges.pred[self.start]:
            raise InputError(
                f"An edge leads into the graph's input {self.start!r}, which takes only the data."
            )
        self.shapes: dict[str, Shape] = {}  # of each node's output for one sample and step
        self.parts = {name: self._parts_of(name) for name in _in_order(self.edges, self.start)}
        for source, target in self.edges.edges:
            if self.shapes[source] != (taken := self._taken(target)):
                with self._blaming(target):
                    raise InputError(
                        f"it gets {list(self.shapes[source])} from {source!r}, beside {list(taken)}"
                    )
        for name in list(self.edges):
            if name in self.edges and kind(file.nodes[name]) == "Threshold":
                self._merge_reset(name)
        self.cuts: list[Edge] = []

    def nodes(self, *front: layers.Layer) -> list[Node]:
        """The graph up to the flattened output, for a single step. It begins with the layers `front`."""
        shape = self.shapes[self.start]
        nodes = [Node(self.start, layer, (n - 1,) * (n > 0), 1, shape) for n, layer in enumerate(front)]
        ends = {self.start: len(nodes) - 1}
        cycles = nx.condensation(self.edges)
        for group in nx.lexicographical_topological_sort(cycles, lambda n: min(cycles.nodes[n]["members"])):
            if self.start not in (members := cycles.nodes[group]["members"]):
                self._append(members, nodes, ends)
        last, flat = ends[self.output], (math.prod(self.shapes[self.output]),)
        if last < len(nodes) - 1 or nodes[last].shape != flat:
            nodes.append(Node(self.output, layers.Reshape(flat), (last,), 1, flat))
        return nodes

    def _append(self, members: set[str], nodes: list[Node], ends: dict[str, int]) -> None:
        """Add one of the file's nodes, or those of one cycle. `ends` has the graph's number for each."""

        def add(node: Node, *inputs: int) -> int:
            nodes.append(replace(node, inputs=inputs))
            return len(nodes) - 1

        def total(name: str, first: int, *others: int) -> int:
            for other in others:
                first = add(Node(name, layers.Add(), (), 1, nodes[first].shape), first, other)
            return first

        order, held, late = self._cut(members)
        before = self._before_start(order) if late and READINGS[self.reading].cycles == "resting" else {}
        loose = {}  # the delays whose input comes later, and the file's nodes that add up to it
        for name in order:
            sources = sorted(self.edges.pred[name])
            if name in held:
                ends[name] = add(self.parts[name][0])
                loose[ends[name]] = sources
                continue
            inputs = []
            for source in sources:
                if (source, name) in late:
                    delay = layers.Delay(1, before[source][0] if source in before else 0.0)
                    loose[add(Node(source, delay, (), 1, self.shapes[source]))] = [source]
                inputs.append(len(nodes) - 1 if (source, name) in late else ends[source])
            ends[name] = total(name, *inputs)
            for part in self.parts[name]:
                ends[name] = add(part, ends[name])
        for number, sources in loose.items():
            fed = total(nodes[number].name, *(ends[source] for source in sources))
            nodes[number] = replace(nodes[number], inputs=(fed,))

    def _cut(self, members: set[str]) -> tuple[list[str], set[str], set[Edge]]:
        """The order within a step, the Delay nodes that break a cycle, and the edges that carry the step before.

        A cycle without such a Delay is cut at the edge that closes it, as seen from the input.
        """
        within = [(a, b) for a in sorted(members) for b in self.edges[a] if b in members]
        delays = {name: part.layer for name in members for part in self.parts[name]} if within else {}
        held = {
            name
            for name, layer in delays.items()
            if isinstance(layer, layers.Delay) and everywhere(layer.steps > 0)
        }
        entry = next(name for name in self.parts if name in members)
        uncut = nx.DiGraph([("", name) for name in (entry, *sorted(members))])
        uncut.add_edges_from(edge for edge in within if edge[1] not in held)
        order = _in_order(uncut, "")[1:]
        place = {name: index for index, name in enumerate(order)}
        late = {(a, b) for a, b in within if place[a] >= place[b] and b not in held}
        self.cuts += sorted(late | {edge for edge in within if edge[1] in held})
        importer, advice = f"The importer of {self.reading}", "Use another --reading."
        if within and not held and not any(kind(self.file.nodes[name]) in NEURONS for name in members):
            raise InputError(f"The cycle through {entry!r} has no neuron or delay, so it cannot be stepped.")
        if within and READINGS[self.reading].cycles == "refused":
            raise InputError(f"{importer} cannot run the cycle through {entry!r}. {advice}")
        for name in order * (not READINGS[self.reading].joins):
            if sum((source, name) not in late for source in self.edges.pred[name]) > 1:
                raise InputError(f"{importer} may delay one of the branches that meet at {name!r}. {advice}")
        return order, held, late

    def _before_start(self, order: list[str]) -> dict[str, Tensor]:
        """What a cycle's nodes put out before the first step, which is nothing but the biases."""
        before: dict[str, Tensor] = {}
        for name in order:
            if kind(self.file.nodes[name]) not in (*NEURONS, "Delay"):
                sources = (before[source] for source in self.edges.pred[name] if source in before)
                before[name] = sum(sources, torch.zeros(1, *self._taken(name)))
                for part in self.parts[name]:
                    before[name] = in_float32(part.layer).per_step(before[name])
        return before

    def _parts_of(self, name: str) -> list[Node]:
        node, parts = self.file.nodes[name], []
        with self._blaming(name):
            if name == self.start:
                shape = tuple(int(size) for size in node.input_type["input"])
                if min(shape, default=0) < 1:
                    raise InputError(f"it has the shape {list(shape)}")
                # Some libraries count the batch of one that they traced.
                shape = (
                    shape if any(map(_needs_axes, self.file.nodes.values())) else without_leading_ones(shape)
                )
            else:
                shape = self._taken(name)
                for layer in layers_for(node, shape, READINGS[self.reading], self.dt):
                    if not all(tensor.float().isfinite().all() for tensor in layer.tensors()):
                        raise InputError("it has values that are not finite in float32")
                    # A batch of no samples shows the shape without using memory.
                    shape = tuple(layer(torch.zeros(1, 0, *shape)).shape[2:])
                    parts.append(Node(name, layer, (), 1, shape))
        self.shapes[name] = shape
        if sum(map(math.prod, self.shapes.values())) > MAX_VALUES:
            raise InputError(
                f"The graph's nodes put out more than the limit of {MAX_VALUES:,} values a step."
            )
        return parts

    def _taken(self, name: str) -> Shape:
        return next(self.shapes[source] for source in self.edges.pred[name] if source in self.shapes)

    def _merge_reset(self, spikes: str) -> None:
        """An integrator, a Threshold and a Scale back to the integrator are a neuron with a subtractive reset."""
        edges = self.edges
        if not (membrane := self._sole(edges.pred[spikes], "I", "LI")) or len(edges[membrane]) > 1:
            return
        back = self._sole(edges.pred[membrane].keys() & edges[spikes].keys(), "Scale")
        integrate, fire = (self.parts[name][0] for name in (membrane, spikes))
        if not back or edges.degree[back] > 2 or not isinstance(integrate.layer, layers.Integrate):
            return
        neuron, taken = integrate.layer.neuron, -self.parts[back][0].layer.settings()["scale"]
        taken, late = taken * neuron.gain, not everywhere(neuron.leak > 0)
        neuron = neuron._replace(
            most_spikes=1,
            strict=True,
            threshold=fire.layer.settings()["neuron"].threshold,
            reset_value=taken if late else taken / neuron.leak,
            timing="late" if late else "at once",
        )
        edges.remove_node(back)
        self.parts[membrane], self.parts[spikes] = [], [replace(fire, layer=layers.Fire(neuron, 1))]

    def _sole(self, names: Collection[str], *kinds: str) -> str | None:
        return min(names) if len(names) == 1 and kind(self.file.nodes[min(names)]) in kinds else None

    @contextmanager
    def _blaming(self, name: str) -> Iterator[None]:
        try:
            yield
        except (ValueError, RuntimeError, TypeError, IndexError, OverflowError) as error:
            reason = str(error).splitlines()[0].rstrip(".")
            raise InputError(
                f"The {kind(self.file.nodes[name])} node {name!r} cannot run in the reading {self.reading}: {reason}."
            ) from None


def _needs_axes(node: Any) -> bool:
    return kind(node) in ("SumPool2d", "AvgPool2d", "Flatten") or np.ndim(getattr(node, "weight", 0)) > 2


def _in_order(edges: "nx.DiGraph[str]", start: str) -> list[str]:
    """A node comes before those that it leads to, cycles aside."""
    return list(nx.dfs_postorder_nodes(edges, start))[::-1]


def _ends(graph: FlatGraph, output: str | None) -> tuple[str, str]:
    if len(graph.inputs) != 1 or not graph.outputs:
        raise InputError(
            f"The graph has {len(graph.inputs)} Input and {len(graph.outputs)} Output nodes. "
            "A classifier has one input and at least one output."
        )
    if output is None and len(graph.outputs) > 1:
        raise InputError(
            f"The graph has the outputs {', '.join(graph.outputs)}. Name the logits with --output."
        )
    if output is not None and output not in graph.outputs:
        raise unknown("output", output, graph.outputs)
    return graph.inputs[0], output or graph.outputs[0]
