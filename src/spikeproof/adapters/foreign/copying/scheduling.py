"""Putting a computation in order: one call for all steps of a layer that are ready, and one sweep before each call."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from spikeproof.adapters.foreign.copying.computation import Computation, CopyLayer, CopyNode, Kind
from spikeproof.adapters.foreign.copying.tracing import TracedPass


@dataclass(eq=False)
class Buffer:
    """Memory in the shape [steps, N, width]."""

    steps: int
    width: int


class Place(NamedTuple):
    """`steps` steps of a buffer from `step` on. A part of a joined node begins at `start` within each row."""

    buffer: Buffer
    step: int = 0
    steps: int = 1
    start: int = 0


class LayerCall(NamedTuple):
    layer: CopyLayer
    operands: list[Place]
    results: list[Buffer]


Sweep = list[CopyNode]  # Elementwise nodes of one width, parents first.


class Schedule:
    """`forward` gives the outputs. `slopes` does what else precedes `backward`, which may then run many times."""

    def __init__(self, trace: TracedPass) -> None:
        self._computation: Computation = trace.computation
        self._done: set[CopyNode] = set()
        self._stages: list[Sweep | LayerCall] = []
        self.homes: dict[CopyNode, Place] = {}  # Where the nodes lie that have to be in a certain order.
        self.x, self.upstream = (self._house(ports.nodes) for ports in (trace.x, trace.upstream))
        self.forward, self.outputs = self._phase(trace.outputs.nodes, gathered=True)
        needed = _ancestors(trace.gradient.nodes, self._done)
        self.slopes, _ = self._phase([node for node in needed if getattr(node.detail, "is_slope", False)])
        self.backward, self.gradient = self._phase(trace.gradient.nodes, gathered=True)

    def _phase(self, wanted: list[CopyNode], gathered: bool = False) -> tuple[list[Sweep | LayerCall], Place]:
        """Of the layers that are ready, the one with the most others after it runs next."""
        self._stages = []
        pending = _ancestors(wanted, self._done)
        users, heights = defaultdict[CopyNode, list[CopyNode]](list), dict.fromkeys(pending, 0)
        waiting = dict.fromkeys(pending, 0)
        for node in reversed(pending):
            for parent in filter(heights.__contains__, node.parents):
                users[parent].append(node)
                waiting[node] += 1
                heights[parent] = max(heights[parent], heights[node] + (node.kind > Kind.COPY))
        ready, tallest = defaultdict[Hashable, list[CopyNode]](list), defaultdict[Hashable, int](int)
        free = [node for node in pending if not waiting[node]]

        def release(node: CopyNode) -> None:
            for user in users[node]:
                waiting[user] -= 1
                if not waiting[user]:
                    free.append(user)

        while free or ready:
            if not free:
                del tallest[key := max(tallest, key=tallest.__getitem__)]
                self._run(group := ready.pop(key))
                for node in group:
                    release(node)
            elif (node := free.pop()).kind <= Kind.COPY:
                release(node)  # It is computed only when a call needs it.
            else:
                ready[key := node.detail or node.width].append(node)
                tallest[key] = max(tallest[key], heights[node])
        nodes, place = self._side_by_side(wanted) if gathered else ([], self.x)
        self._sweep(nodes)
        return self._stages, place

    def _run(self, group: list[CopyNode]) -> None:
        group = sorted({node.parents: node for node in group}.values(), key=self._order)
        if not isinstance(layer := group[0].detail, CopyLayer):
            self._join(group)
            return
        columns = [self._side_by_side(column) for column in zip(*(n.parents for n in group), strict=True)]
        self._sweep(node for nodes, _ in columns for node in nodes)
        results = zip(*(self._computation.results(layer, node.parents) for node in group), strict=True)
        buffers = [self._house(nodes).buffer for nodes in results]
        self._stages.append(LayerCall(layer, [place for _, place in columns], buffers))

    def _order(self, node: CopyNode) -> tuple:
        """The backward pass meets the steps in reverse, and need not copy what lies in the order of time."""
        return *(self.homes[parent].step for parent in node.parents if parent in self.homes), node.number

    def _join(self, group: list[CopyNode]) -> None:
        buffer, copies = Buffer(len(group), group[0].width), []
        for step, node in enumerate(group):
            start = 0
            for parent in node.parents:
                copies.append(self._copy(parent))
                self.homes[copies[-1]] = Place(buffer, step, start=start)
                start += parent.width
            self.homes[node] = Place(buffer, step)
        self._sweep(copies)
        self._done.update(group)

    def _side_by_side(self, nodes: Sequence[CopyNode]) -> tuple[list[CopyNode], Place]:
        """One place for all the nodes, and what must be computed to fill it."""
        if (first := self.homes.get(nodes[0])) and all(
            self.homes.get(node) == Place(first.buffer, first.step + step) for step, node in enumerate(nodes)
        ):
            return list(nodes), first._replace(steps=len(nodes))
        buffer, placed = Buffer(len(nodes), nodes[0].width), []
        for step, node in enumerate(nodes):
            placed.append(self._copy(node) if node in self.homes or node.kind > Kind.COPY else node)
            self.homes[placed[-1]] = Place(buffer, step)
        return placed, Place(buffer, steps=len(nodes))

    def _house(self, nodes: Sequence[CopyNode]) -> Place:
        buffer = Buffer(len(nodes), nodes[0].width)
        self.homes.update({node: Place(buffer, step) for step, node in enumerate(nodes)})
        self._done.update(nodes)
        return Place(buffer, steps=len(nodes))

    def _copy(self, node: CopyNode) -> CopyNode:
        return self._computation.fresh(Kind.COPY, (node,), node.width, 0)

    def _sweep(self, wanted: Iterable[CopyNode]) -> None:
        """Wider sweeps go first, since a node may be a part of a wider one."""
        sweeps = defaultdict[int, Sweep](list)
        for node in _ancestors(wanted, self._done):
            sweeps[node.width].append(node)
            self._done.add(node)
        self._stages += [sweeps[width] for width in sorted(sweeps, reverse=True)]


def _ancestors(nodes: Iterable[CopyNode], done: set[CopyNode]) -> list[CopyNode]:
    """The nodes and all that they need, as far as those are yet to be computed. Parents come first."""
    found, stack = set(), list(nodes)
    while stack:
        if not ((node := stack.pop()) in found or node in done or node.kind == Kind.CONSTANT):
            found.add(node)
            stack += node.parents
    return sorted(found, key=lambda node: node.number)
