"""What a pass computes for one sample. Each node is a row of floats, and equal nodes are one node."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import partial

import numpy as np
import torch

FACTORING_DEPTH = 8


class Uncopyable(Exception):
    """Why a model gets no faster copy. The message is a clause for the record."""


class Kind(IntEnum):
    """The kinds up to COPY work element by element, and are the instructions of `sweeps.interpret`."""

    ADD = 0
    SUBTRACT = 1
    MULTIPLY = 2
    DIVIDE = 3
    ABOVE = 4
    AT_LEAST = 5
    COPY = 6  # `detail` is where in the parent's row it starts.
    CONSTANT = 7  # `detail` is a float, or the bytes of a row.
    GIVEN = 8  # A part of the input, or of the gradient that comes from the loss.
    JOIN = 9  # Its parents side by side.
    LAYER = 10  # `detail` is a `CopyLayer`, and `position` says which of its results this is.


@dataclass(eq=False)
class CopyLayer:
    """A call of PyTorch that treats all samples alike, so that one call can serve many steps."""

    function: Callable  # From a tensor [rows, width] for each parent, to one for each result.
    widths: tuple[int, ...]  # Of the results.
    is_slope: bool = False  # It stands for the attack's spike gradient, and has no function.
    order: np.ndarray | None = None  # For a layer that only permutes: where each element comes from.


@dataclass(eq=False, slots=True)
class CopyNode:
    number: int  # A parent's is lower.
    kind: Kind
    parents: tuple["CopyNode", ...]
    width: int
    detail: Hashable = None
    position: int = 0
    backward: bool = False  # It depends on the gradient from the loss, and so is linear in that.


class Computation:
    def __init__(self) -> None:
        self.nodes: list[CopyNode] = []
        self._known: dict[Hashable, CopyNode] = {}
        self._shuffles: dict[tuple[int, bytes], CopyLayer] = {}

    def fresh(
        self, kind: Kind, parents: tuple[CopyNode, ...], width: int, detail: Hashable = None
    ) -> CopyNode:
        """A node that is equal to no other."""
        node = CopyNode(
            len(self.nodes), kind, parents, width, detail, 0, any(each.backward for each in parents)
        )
        self.nodes.append(node)
        return node

    def constant(self, values: float | np.ndarray, width: int) -> CopyNode:
        if isinstance(values, np.ndarray) and (values != values[0]).any():
            return self._node(Kind.CONSTANT, (), width, values.astype(np.float32).tobytes())
        number = values[0] if isinstance(values, np.ndarray) else values
        return self._node(Kind.CONSTANT, (), width, float(number))

    def part(self, node: CopyNode, start: int, width: int) -> CopyNode:
        if node.kind == Kind.CONSTANT:
            return self.shuffled(node, np.arange(start, start + width))
        return node if width == node.width else self._node(Kind.COPY, (node,), width, start)

    def joined(self, parts: Sequence[CopyNode]) -> CopyNode:
        width = sum(part.width for part in parts)
        return parts[0] if len(parts) == 1 else self._node(Kind.JOIN, tuple(parts), width)

    def results(self, layer: CopyLayer, parents: tuple[CopyNode, ...]) -> list[CopyNode]:
        return [self._node(Kind.LAYER, parents, size, layer, at) for at, size in enumerate(layer.widths)]

    def shuffled(self, node: CopyNode, order: np.ndarray) -> CopyNode:
        """The elements of `node` at the places `order`. Two permutations in a row become one, or none."""
        if node.kind == Kind.CONSTANT:
            row = node.detail
            values = np.frombuffer(row, np.float32)[order] if isinstance(row, bytes) else row
            return self.constant(values, len(order))  # type: ignore[arg-type]
        if (earlier := _order_of(node)) is not None:
            node, order = node.parents[0], earlier[order]
        if np.array_equal(order, everywhere := np.arange(node.width)):
            return node
        if (key := (node.width, order.tobytes())) not in self._shuffles:
            index, permutes = torch.from_numpy(order), np.array_equal(np.sort(order), everywhere)
            self._shuffles[key] = CopyLayer(
                lambda rows: [rows.gather(1, index.expand(len(rows), -1))],
                (len(order),),
                order=order if permutes else None,
            )
        return self.results(self._shuffles[key], (node,))[0]

    def elementwise(self, make: Callable[..., CopyNode], *operands: CopyNode) -> CopyNode:
        """`make(*operands)`, with a permutation put off until after it, where the next may undo it."""
        if (order := next((found for found in map(_order_of, operands) if found is not None), None)) is None:
            return make(*operands)
        back = np.empty_like(order)
        back[order] = np.arange(len(order))
        return self.shuffled(make(*(self.shuffled(operand, back) for operand in operands)), order)

    def arithmetic(self, kind: Kind, a: CopyNode, b: CopyNode, depth: int = 0) -> CopyNode:
        return self.elementwise(partial(self._simplified, kind, depth=depth), a, b)

    def _simplified(self, kind: Kind, a: CopyNode, b: CopyNode, depth: int) -> CopyNode:
        if kind in (Kind.ADD, Kind.MULTIPLY) and a.kind == Kind.CONSTANT:
            a, b = b, a
        if b.kind == Kind.CONSTANT:
            neutral = {Kind.ADD: 0.0, Kind.SUBTRACT: 0.0, Kind.MULTIPLY: 1.0, Kind.DIVIDE: 1.0}.get(kind)
            if b.detail == neutral:
                return a
            if kind == Kind.MULTIPLY and b.detail == 0:
                return b
        if kind == Kind.ADD and depth < FACTORING_DEPTH and (factored := self._factored(a, b, depth)):
            return factored
        return self._node(kind, (a, b), a.width)

    def _factored(self, a: CopyNode, b: CopyNode, depth: int) -> CopyNode | None:
        """f(g) + f(h) as f(g + h), where f is a part of the backward pass."""
        alike = (a.kind, a.detail, a.position) == (b.kind, b.detail, b.position)
        if not (alike and a.backward and a.kind in (Kind.LAYER, Kind.MULTIPLY, Kind.DIVIDE)):
            return None
        at, *others = (place for place, parent in enumerate(a.parents) if parent.backward)
        before, after = a.parents[:at], a.parents[at + 1 :]
        if others or (before, after) != (b.parents[:at], b.parents[at + 1 :]):
            return None
        parents = (*before, self.arithmetic(Kind.ADD, a.parents[at], b.parents[at], depth + 1), *after)
        if isinstance(a.detail, CopyLayer):
            return self.results(a.detail, parents)[a.position]
        return self._node(a.kind, parents, a.width)

    def _node(
        self,
        kind: Kind,
        parents: tuple[CopyNode, ...],
        width: int,
        detail: Hashable = None,
        position: int = 0,
    ) -> CopyNode:
        key = kind, parents, width, detail, position
        if (node := self._known.get(key)) is None:
            node = self._known[key] = self.fresh(kind, parents, width, detail)
            node.position = position
        return node


def _order_of(node: CopyNode) -> np.ndarray | None:
    return node.detail.order if isinstance(node.detail, CopyLayer) else None
