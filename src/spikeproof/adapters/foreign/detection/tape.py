"""A record of a pass's calls, from which a stretch of code can be cut out and run again on other values."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, replace
from operator import attrgetter

import torch
from torch import Tensor
from torch.utils._pytree import tree_map, tree_map_only

from spikeproof.adapters.foreign.detection.lineage import TensorOrigin
from spikeproof.adapters.foreign.intercept import Call, Key, tensors_in

MOST_NODES = 64  # In one formula.
_ORDER = attrgetter("number")


@dataclass(eq=False)
class TapeNode:
    """A tensor that depends on the input or on chance, and the call that made it.

    In `call`, nodes stand for such tensors. A node without one, such as a layer's output, is in no formula.
    """

    number: int
    value: Tensor
    parents: list["TapeNode"]
    analog: bool  # As in `TensorOrigin`.
    weights: int
    with_gradient: bool
    call: Call | None = None
    key: Key = (None, 0)
    position: int = 0  # Among the call's results.
    module: str = ""
    place: str = ""
    weighted: bool = False  # It comes from weights, or from code that is out of sight.
    users: list["TapeNode"] = field(default_factory=list)  # Only those that the model's output needs.

    def run(self, values: dict["TapeNode", Tensor]) -> Tensor:
        """Repeat the call, with `values` for the parents. They are copied, since it may write to them."""
        assert self.call is not None
        args, kwargs = tree_map_only(
            TapeNode, lambda node: values[node].clone(), (self.call.args, self.call.kwargs)
        )
        if self.call.in_place:
            args = (args[0].clone(), *args[1:])
        with torch.set_grad_enabled(self.with_gradient and torch.is_grad_enabled()):
            result = self.call.function(*args, **kwargs)
        return args[0] if self.call.in_place else tensors_in(result)[self.position]


@dataclass(frozen=True)
class Formula:
    """Calls that make one tensor from another of the same shape, `root`, and from constants."""

    root: TapeNode
    nodes: list[TapeNode]  # In the order of the pass.

    def __call__(self, membrane: Tensor) -> Tensor:
        values = {self.root: membrane}
        for node in self.nodes:
            values[node] = node.run(values)
        return values[self.nodes[-1]]

    def upstream(self, node: TapeNode) -> set[TapeNode]:
        """The nodes of the formula on which `node` depends."""
        found = set(node.parents)
        for earlier in reversed(self.nodes):
            if earlier in found:
                found.update(earlier.parents)
        return found - {self.root}


class Tape:
    def __init__(self, x: Tensor) -> None:
        self.nodes: list[TapeNode] = []
        # From code out of sight, by where they first appeared.
        self.unseen: dict[Hashable, list[TapeNode]] = {}
        self._current: dict[int, TapeNode] = {}
        self._writes: dict[int, TapeNode] = {}  # The last write to each storage.
        self._loose: set[TapeNode] = set()  # The nodes that nothing has been seen to use.
        self.add(x, [], TensorOrigin(analog=True))

    def of(self, tensor: Tensor) -> TapeNode | None:
        node = self._current.get(id(tensor))
        write = self._writes.get(_storage(tensor)) if self._writes else None
        if write and (node is None or write.number > node.number):  # It was written to through another view.
            parents = [write, node] if node and write.value.shape != tensor.shape else [write]
            return self.add(tensor, parents, TensorOrigin(analog=write.analog, weights=write.weights))
        return node

    def template(self, call: Call, inputs: list[Tensor]) -> Call:
        """`call` with nodes in place of those `inputs` that have one. Take it before the call runs."""
        nodes = {id(tensor): self.of(tensor) for tensor in inputs}
        args, kwargs = tree_map(lambda item: nodes.get(id(item)) or item, (call.args, call.kwargs))
        if call.in_place and args and isinstance(args[0], Tensor):
            args = (args[0].detach().clone(), *args[1:])
        # A frame would keep all its variables alive.
        return replace(call, source=call.source if call.is_function else None, args=args, kwargs=kwargs)

    def add(
        self, tensor: Tensor, parents: list[TapeNode], origin: TensorOrigin, in_place: bool = False
    ) -> TapeNode:
        node = TapeNode(
            len(self.nodes), tensor, parents, origin.analog, origin.weights, torch.is_grad_enabled()
        )
        self.nodes.append(node)
        self._current[id(tensor)] = node
        self._loose.difference_update(parents)
        self._loose.add(node)
        if in_place and (storage := _storage(tensor)):
            self._writes[storage] = node
        return node

    def add_unseen(self, tensor: Tensor, origin: TensorOrigin, module: str, site: Hashable) -> TapeNode:
        """Enter a tensor from TorchScript or NumPy, which may have been made from any unused node."""
        node = self.add(tensor, sorted(self._loose, key=_ORDER), origin)
        node.module, node.place, node.weighted = module, "code outside PyTorch's Python interface", True
        self.unseen.setdefault((module, site, origin.weights), []).append(node)
        return node

    def close(self, outputs: Tensor) -> None:
        """Work out each node's users, now that the pass has ended in `outputs`."""
        last = self.of(outputs)
        end = self.add(outputs, [last] if last else [], TensorOrigin())
        for node in reversed(self.nodes):
            if node.users or node is end:
                for parent in node.parents:
                    parent.users.append(node)


def formulas_through(node: TapeNode) -> Iterator[Formula]:
    """The formulas that hold `node` and all its uses, the longest first."""
    ends, pending = [], {node}
    for _ in range(MOST_NODES):
        pending.remove(current := min(pending, key=_ORDER))
        if current.call is None:
            break
        if not pending:
            ends.append(current)
        pending.update(current.users)
    return filter(None, (_formula(node, end) for end in reversed(ends)))


def _formula(inner: TapeNode, end: TapeNode) -> Formula | None:
    """Walk back from `end`, past `inner`, until all paths meet in one tensor of its shape."""
    nodes, pending = list[TapeNode](), {end}
    while len(nodes) < MOST_NODES:
        pending.remove(current := max(pending, key=_ORDER))
        alike = current.value.is_floating_point() and current.value.shape == end.value.shape
        if alike and not pending and current.number < inner.number:
            return Formula(current, nodes[::-1])
        if current.call is None or not current.parents:
            break
        nodes.append(current)
        pending.update(current.parents)
    return None


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else 0
