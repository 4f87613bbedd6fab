"""Following a tensor through reshaping, by doing the same to the positions of its entries."""

import math
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from spikeproof.graph.layers import Input, Layer, Node, NotUnderstood, Reshape, Select, same_layer


@dataclass(frozen=True)
class View:
    """A tensor of the running model. Each entry of `positions` is a flat position in the output [T, N, ...]
    of `node`, or −1 for a zero that padding put there, or −2 for what nothing has written yet."""

    node: int
    positions: Tensor

    @property
    def ndim(self) -> int:
        return self.positions.ndim


@dataclass(frozen=True)
class Rows:
    """A tensor whose trailing axes are whole samples of `node`. `numbers` has its leading axes, and holds
    step·N + sample for each."""

    node: int
    numbers: Tensor


class Unread(Layer):
    """A value that has no bounds, such as a neuron's state. The model may hand it on, but not make logits of it."""

    reason: str
    part: int = 0

    def __call__(self, *inputs: Tensor) -> Tensor:
        return inputs[0]


@dataclass
class Builder:
    """The graph so far, for the `batch` samples that the model is running on. All of it lies on the CPU."""

    batch: int
    nodes: list[Node]
    seen: dict[int, Tensor]  # each node's output as far as the model has computed it, and NaN elsewhere
    given: set[int] = field(default_factory=set)  # the nodes that a network gave as its own
    name: str = ""  # of the module that is running

    @staticmethod
    def starting_with(layer: Input, x: Tensor) -> "Builder":
        value = layer(x).clone(memory_format=torch.contiguous_format)
        return Builder(len(x), [Node("input", layer, (), len(value), tuple(value.shape[2:]))], {0: value})

    def add(self, layer: Layer, *inputs: int) -> int:
        """The number of a node for `layer`. A loop over time comes to the same node at each step."""
        for number, node in enumerate(self.nodes):
            if node.inputs == inputs and same_layer(node.layer, layer, lambda a, b: a is b):
                return number
        sources, like = [self.nodes[number] for number in inputs], next(iter(layer.tensors()), self.seen[0])
        kind = like.dtype if like.is_floating_point() else None
        value = layer(*(torch.zeros(source.steps, 1, *source.shape, dtype=kind) for source in sources))
        self.nodes.append(Node(self.name, layer, inputs, len(value), tuple(value.shape[2:])))
        return len(self.nodes) - 1

    def needed_for(self, last: int) -> list[int]:
        """The nodes that node `last` depends on, in their order."""
        needed, pending = set[int](), [last]
        while pending:
            needed.add(number := pending.pop())
            pending += set(self.nodes[number].inputs) - needed
        return sorted(needed)

    def row_numbers(self, view: View) -> Tensor:
        """step·N + sample for each entry."""
        return view.positions // math.prod(self.nodes[view.node].shape)

    def step_of(self, view: View) -> int:
        return int(self.row_numbers(view).max()) // self.batch

    def view(self, rows: Rows) -> View:
        shape = self.nodes[rows.node].shape
        within = torch.arange(math.prod(shape))
        return View(
            rows.node, (rows.numbers[..., None] * len(within) + within).view(*rows.numbers.shape, *shape)
        )

    def through(self, layer: Layer, rows: Rows) -> View:
        """What a layer that treats every step alike makes of `rows`."""
        return self.view(replace(rows, node=self.add(layer, rows.node)))

    def leading_axes(self, view: View) -> int:
        """How many of the first axes run over steps and samples."""
        axes = next((n for n in range(1, view.ndim + 1) if self._split(view, n)), view.ndim)
        # An input that was repeated for each step has a time axis too.
        while axes < view.ndim - 1 and view.positions.shape[axes] > 1 and _repeats(view.positions, axes):
            axes += 1
        return axes

    def rows(self, view: View, leading: int | None = None) -> Rows:
        """`view` as whole samples, after a new node if it rearranges them."""
        leading = self.leading_axes(view) if leading is None else leading
        if leading < 1 or not (split := self._split(view, leading)):
            raise NotUnderstood("mixes the entries of different samples or time steps")
        numbers, pattern = split
        shape = self.nodes[view.node].shape
        if not torch.equal(pattern.flatten(), torch.arange(math.prod(shape))):
            return Rows(self.add(Select(pattern), view.node), numbers)
        same_shape = tuple(pattern.shape) == shape
        return Rows(view.node if same_shape else self.add(Reshape(tuple(pattern.shape)), view.node), numbers)

    def runs_in_time(self, rows: Rows, axis: int) -> bool:
        """Whether `axis` goes through one sample's steps in order. A constant may be repeated at will."""
        numbers, steps = rows.numbers.movedim(axis, -1), self.nodes[rows.node].steps
        if steps == 1:
            return _repeats(numbers, -1)
        starts = numbers[..., :1] % self.batch
        return torch.equal(numbers, starts + self.batch * torch.arange(steps))

    def record(self, view: View, found: Tensor) -> None:
        """Keep what the model computed, which the node's layer must give too."""
        node, real = self.nodes[view.node], view.positions >= 0
        if view.node not in self.seen:
            self.seen[view.node] = found.new_full((node.steps, self.batch, *node.shape), math.nan)
        if found.shape != real.shape or found[view.positions == -1].any() or not found[real].isfinite().all():
            raise NotUnderstood("gives other values than its rule does, or values that are not finite")
        seen, places = self.seen[view.node].view(-1), view.positions[real]
        earlier, found = seen[places], found[real].to(seen)
        if ((earlier - found).abs() > 1e-3 * found.abs().clamp(min=1)).any():
            raise NotUnderstood("gives other values than its rule does")
        seen[places] = found

    def _split(self, view: View, leading: int) -> tuple[Tensor, Tensor] | None:
        """The row behind each index of the leading axes and the positions within it, if all rows share those."""
        shape, size = view.positions.shape, math.prod(self.nodes[view.node].shape)
        flat = view.positions.reshape(math.prod(shape[:leading]), -1)
        numbers = flat.amax(1, keepdim=True) // size
        pattern = torch.where(flat[0] < 0, -1, flat[0] % size)
        if (
            numbers.min() < 0
            or flat.min() < -1
            or not torch.equal(flat, torch.where(pattern < 0, -1, numbers * size + pattern))
        ):
            return None
        return numbers.view(shape[:leading]), pattern.view(shape[leading:])


def _repeats(tensor: Tensor, axis: int) -> bool:
    return bool((tensor == tensor.narrow(axis, 0, 1)).all())
