"""Knowing, for each element of a traced tensor, which element of which node it holds.

In row-major order, a tensor of the traced batch is a list of nodes, each with a row for one sample and then one
for the other: [N, C] is one node, [T, N, C] and [T·N, C] are T nodes, and [N, T, C] is one node of width T·C.
Whatever only moves elements is repeated on their numbers, the *cells*, from which the nodes are read back.
"""

from bisect import bisect_right
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from spikeproof.adapters.foreign.copying.computation import Computation, CopyNode, Kind, Uncopyable

SAMPLES = 2  # In a traced batch. A cell is even for the first and odd for the second.
ZERO, UNKNOWN = 0, -1  # The cells of elements that do not depend on the input.
MOST_STEPS = 4096
MIXED = "it mixes samples with other axes"


@dataclass
class _Contents:
    """Of one storage: nodes from end to end, or any cells, or something that cannot be copied."""

    nodes: list[CopyNode] | None = None
    cells: Tensor | None = None
    fault: str | None = None


class Cells:
    def __init__(self, computation: Computation) -> None:
        self._computation = computation
        self._contents: WeakKeyDictionary[torch.UntypedStorage, _Contents] = WeakKeyDictionary()
        self._numbered: list[CopyNode] = []
        self._starts, self._start_of = [1], dict[CopyNode, int]()

    def varies(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage() in self._contents

    def spoil(self, tensor: Tensor, fault: str) -> None:
        """It matters only if the outputs need this tensor. A count of all spikes, say, is often unused."""
        self._contents[tensor.untyped_storage()] = _Contents(fault=fault)

    def whole(self, tensor: Tensor) -> list[CopyNode] | None:
        """The tensor's nodes, where they are known without a look at its cells."""
        contents = self._contents.get(tensor.untyped_storage())
        if not (contents and contents.nodes and tensor.is_contiguous()):
            return None
        size = SAMPLES * contents.nodes[0].width
        (first, before), (count, after) = (
            divmod(int(tensor.storage_offset()), size),
            divmod(tensor.numel(), size),
        )
        return None if before or after else contents.nodes[first : first + count]

    def read(self, tensor: Tensor) -> list[CopyNode] | None:
        """The tensor's nodes, or None if it does not depend on the input."""
        if not self.varies(tensor):
            return None
        if nodes := self.whole(tensor):
            return nodes
        cells = self.of(tensor).numpy().ravel()
        if not (known := cells > ZERO).any():
            return None
        if (cells == UNKNOWN).any():
            raise Uncopyable("it joins constants to what it computes")
        width = int((cells & 1).argmax() - known.argmax())
        if width <= 0 or len(cells) % (SAMPLES * width) or len(cells) > SAMPLES * width * MOST_STEPS:
            raise Uncopyable(MIXED)
        first, second = cells.reshape(-1, SAMPLES, width).swapaxes(0, 1)
        if (first & 1).any() or (second != first + (first > ZERO)).any():
            raise Uncopyable(MIXED)
        return [self._node_at(row) for row in first // SAMPLES]

    def write(self, tensor: Tensor, nodes: list[CopyNode]) -> None:
        storage = tensor.untyped_storage()
        if tensor.is_contiguous() and tensor.nbytes == storage.nbytes():
            self._contents[storage] = _Contents(nodes)
        else:
            self.put(tensor, self._numbers(nodes).view(tensor.shape))

    def of(self, tensor: Tensor) -> Tensor:
        """The cells, in the tensor's shape."""
        if (contents := self._contents.get(tensor.untyped_storage())) is None:
            return torch.where(tensor == 0, ZERO, UNKNOWN)
        if contents.fault:
            raise Uncopyable(contents.fault)
        if contents.cells is None:
            contents.cells = self._numbers(contents.nodes or [])
        return contents.cells.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def put(self, tensor: Tensor, cells: Tensor) -> None:
        if not self.varies(tensor):
            storage = tensor.untyped_storage()
            everything = tensor.as_strided([storage.nbytes() // tensor.element_size()], [1], 0)
            self._contents[storage] = _Contents(cells=self.of(everything))
        self.of(tensor).copy_(cells)
        self._contents[tensor.untyped_storage()].nodes = None

    def _numbers(self, nodes: list[CopyNode]) -> Tensor:
        for node in nodes:
            if node not in self._start_of:
                self._start_of[node] = self._starts[-1]
                self._numbered.append(node)
                self._starts.append(self._starts[-1] + node.width)
        starts = np.array([self._start_of[node] for node in nodes])[:, None, None]
        cells = SAMPLES * (starts + np.arange(nodes[0].width)) + np.arange(SAMPLES)[:, None]
        cells[[node.kind == Kind.CONSTANT and node.detail == 0 for node in nodes]] = ZERO
        return torch.from_numpy(cells.ravel())

    def _node_at(self, row: np.ndarray) -> CopyNode:
        """The node for one sample's cells: stretches of other nodes, joined and, if need be, shuffled."""
        parts, index, width = [], np.empty_like(row), 0
        left = np.ones(len(row), bool)
        while left.any():
            if (cell := int(row[left.argmax()])) == ZERO:
                taken = row == ZERO
                places = np.arange(taken.sum())
                part = self._computation.constant(0.0, len(places))
            else:
                source = bisect_right(self._starts, cell) - 1
                taken = (row >= self._starts[source]) & (row < self._starts[source + 1])
                places = row[taken] - (low := int(row[taken].min()))
                start = low - self._starts[source]
                part = self._computation.part(self._numbered[source], start, int(places.max()) + 1)
            parts.append(part)
            index[taken], left, width = width + places, left & ~taken, width + part.width
        return self._computation.shuffled(self._computation.joined(parts), index)
