"""The calls that a copy leaves to PyTorch. Those with equal weights and settings are calls of one `CopyLayer`."""

from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.utils._pytree import tree_map

from spikeproof.adapters.foreign.copying.cells import SAMPLES, Cells
from spikeproof.adapters.foreign.copying.computation import Computation, CopyLayer, CopyNode, Uncopyable
from spikeproof.adapters.foreign.copying.products import in_faster_form
from spikeproof.adapters.foreign.intercept import tensors_in

ON_IMAGES = ("convolution", "pool2d", "batch_norm")


class Operand(NamedTuple):
    nodes: list[CopyNode]  # One for each step.
    shape: Sequence[int]  # In which the operator takes it, after a first axis of any length.


class Layers:
    def __init__(self, computation: Computation, cells: Cells) -> None:
        self._computation, self._cells = computation, cells
        self._known: dict[str, CopyLayer] = {}
        self._constants: dict[Hashable, list[Tensor]] = {}

    def along_first_axis(self, operator: Any, args: tuple, kwargs: dict, results: list[Tensor]) -> None:
        """Take the operator to treat each row by itself. The check of the copy shows whether it does."""
        if any(
            map(self._cells.varies, tensors_in([*(a for a in args if type(a) is list), *kwargs.values()]))
        ):
            raise Uncopyable(f"it calls {operator}")
        read = {place: self._cells.read(arg) for place, arg in enumerate(args) if isinstance(arg, Tensor)}
        if not (operands := {at: Operand(nodes, args[at].shape[1:]) for at, nodes in read.items() if nodes}):
            return
        filled = {place: result for place, result in enumerate(results) if result.numel()}
        rows, *others = {tensor.shape[:1] for tensor in (*(args[at] for at in operands), *filled.values())}
        steps, *other_steps = {len(operand.nodes) for operand in operands.values()}
        if others or other_steps or rows[0] % (SAMPLES * steps):
            raise Uncopyable(f"it calls {operator} with the samples on another axis than the first")
        for place in read.keys() - operands.keys():
            if args[place].shape[:1] == rows and not args[place].stride(0):
                operator = _Repeating(operator, place)
                args = (*args[:place], args[place][0], *args[place + 1 :])
        self.enter(operator, args, kwargs, operands, filled)

    def enter(
        self,
        operator: Any,
        args: tuple,
        kwargs: dict,
        operands: dict[int, Operand],
        results: dict[int, Tensor],
        pointwise: bool = False,
    ) -> None:
        """Enter one call for each step. The keys are places among the arguments, and among the results."""
        slots = {place: (operand.shape, args[place].dtype) for place, operand in operands.items()}
        fixed = [None if place in slots else arg for place, arg in enumerate(args)]
        steps = list(zip(*(operand.nodes for operand in operands.values()), strict=True))
        widths = tuple(result.numel() // (SAMPLES * len(steps)) for result in results.values())
        # These operators are several times as fast with the channels last.
        turned = any(name in str(operator) for name in ON_IMAGES)
        key = repr((operator, slots, widths, tree_map(self._identity, (fixed, kwargs))))
        if key not in self._known:
            operator = in_faster_form(operator, slots)
            call = partial(_call_on_rows, operator, fixed, kwargs, slots, list(results), turned)
            self._known[key] = CopyLayer(call, widths)
        computation, layer = self._computation, self._known[key]

        def made(parents: Sequence[CopyNode]) -> list[CopyNode]:
            if pointwise:
                return [computation.elementwise(lambda *each: computation.results(layer, each)[0], *parents)]
            if not turned:
                return computation.results(layer, tuple(parents))
            inputs = map(self._turned, parents, (operand.shape for operand in operands.values()))
            outputs = zip(computation.results(layer, tuple(inputs)), results.values(), strict=True)
            return [self._turned(node, result.shape[1:], back=True) for node, result in outputs]

        for result, nodes in zip(results.values(), zip(*map(made, steps), strict=True), strict=True):
            self._cells.write(result, list(nodes))

    def _turned(self, node: CopyNode, shape: Sequence[int], back: bool = False) -> CopyNode:
        """A row of images [C, H, W] as images [H, W, C], or the other way."""
        if len(shape) != 3:
            return node
        axes = shape[0], shape[1] * shape[2]
        order = np.arange(node.width).reshape(-1, *(axes[::-1] if back else axes)).swapaxes(1, 2)
        return self._computation.shuffled(node, order.ravel())

    def _identity(self, item: Any) -> Any:
        """The same for equal tensors, since a weight may be masked or standardized anew at each step."""
        if not isinstance(item, Tensor):
            return item
        known = self._constants.setdefault(form := (item.shape, item.stride(), item.dtype), [])
        for number, other in enumerate(known):
            if other.data_ptr() == item.data_ptr() or other.equal(item):
                return form, number
        known.append(item)
        return form, len(known) - 1


class _Repeating(NamedTuple):
    """An operator that wants a weight once for each row of its other operand, as `bmm` may."""

    operator: Any
    place: int

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        weight = args[self.place]
        rows = next(len(arg) for arg in tensors_in(args) if arg.ndim > weight.ndim)
        repeated = weight.expand(rows, *weight.shape)
        return self.operator(*args[: self.place], repeated, *args[self.place + 1 :], **kwargs)


def _call_on_rows(
    operator: Any, fixed: list, kwargs: dict, slots: dict, kept: list[int], turned: bool, *rows: Tensor
) -> list[Tensor]:
    args = list(fixed)
    for (place, (shape, dtype)), row in zip(slots.items(), rows, strict=True):
        if turned and len(shape) == 3:
            args[place] = row.view(-1, *shape[1:], shape[0]).movedim(3, 1).to(dtype)
        else:
            args[place] = row.view(-1, *shape).to(dtype)
    results = map(tensors_in(operator(*args, **kwargs)).__getitem__, kept)
    return [result.movedim(1, 3) if turned and result.ndim == 4 else result for result in results]
