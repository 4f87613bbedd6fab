"""Cutting the gradient through a neuron's reset: the place where a spike meets the membrane that made it."""

from dataclasses import replace

from torch import Tensor
from torch.autograd.graph import Node

from spikeproof.adapters.foreign.intercept import Call

ARITHMETIC = ("mul", "sub", "add")
# Graph nodes that only scale, shift or recast their input, where no other operand has a gradient.
AFFINE = ("Add", "Sub", "Rsub", "Mul", "Div", "Neg", "ToCopy", "Clone", "torch::autograd::Copy", "_Lend")


class ResetCutter:
    """Knows resets of the forms v·(1 − s) and v − θ·s, each part scaled and shifted at will."""

    def __init__(self) -> None:
        self._membranes: dict[Node, Node | None] = {}

    def note(self, spikes: Tensor, distance: Tensor) -> None:
        if spikes.grad_fn is not None:
            self._membranes[spikes.grad_fn] = self._origin(distance)

    def cut(self, call: Call) -> Call:
        """`call`, with the spike detached if it is a reset."""
        if call.name not in ARITHMETIC or len(call.args) != 2:
            return call
        first, second = call.args
        if self._resets(second, first):
            return replace(call, args=(first, second.detach()))
        if not call.in_place and self._resets(first, second):
            return replace(call, args=(first.detach(), second))
        return call

    def _resets(self, spikes: object, membrane: object) -> bool:
        source = self._origin(spikes)
        return (
            source is not None
            and (made_by := self._membranes.get(source)) is not None
            and made_by is self._origin(membrane)
        )

    def _origin(self, value: object) -> Node | None:
        node = value.grad_fn if isinstance(value, Tensor) else None
        while (
            node is not None
            and node not in self._membranes
            and node.name().partition("Backward")[0] in AFFINE
        ):
            parents = [parent for parent, _ in node.next_functions if parent is not None]
            if len(parents) != 1:
                break
            node = parents[0]
        return node
