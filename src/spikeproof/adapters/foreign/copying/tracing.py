"""Recording a pass as a computation, by watching PyTorch's operators beneath autograd."""

import math
import random
from collections.abc import Callable, Hashable
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from spikeproof.adapters.foreign.copying.cells import MIXED, SAMPLES, ZERO, Cells
from spikeproof.adapters.foreign.copying.computation import Computation, CopyLayer, CopyNode, Kind, Uncopyable
from spikeproof.adapters.foreign.copying.layers import Layers, Operand
from spikeproof.adapters.foreign.intercept import tensors_in
from spikeproof.nn.gradients import ARCTAN, GradientRun

# Each with whether its operands change places.
ARITHMETIC = {
    "add": (Kind.ADD, False),
    "sub": (Kind.SUBTRACT, False),
    "rsub": (Kind.SUBTRACT, True),
    "mul": (Kind.MULTIPLY, False),
    "div": (Kind.DIVIDE, False),
    "gt": (Kind.ABOVE, False),
    "ge": (Kind.AT_LEAST, False),
    "lt": (Kind.ABOVE, True),
    "le": (Kind.AT_LEAST, True),
}
MOVES = {"stack", "cat", "repeat", "flip", "roll", "select_backward", "slice_backward"}
RANDOM = "it draws random numbers"
EXACT = (torch.float32, torch.bool, torch.int64, torch.int32, torch.uint8)  # As small numbers in float32.


class Ports(NamedTuple):
    """The nodes of a tensor that enters or leaves the pass, and its shape with -1 where the batch size counts."""

    nodes: list[CopyNode]
    shape: tuple[int, ...]


class TracedPass(NamedTuple):
    computation: Computation
    x: Ports
    outputs: Ports
    upstream: Ports
    gradient: Ports


def trace(forward: Callable[[Tensor, GradientRun], Tensor], x: Tensor, steps: int) -> TracedPass:
    """Record `forward(x, run)` and its backward pass. x is [2, ...], or [steps, 2, ...] if `steps` is above 1."""
    tracer = _Tracer()
    x = x.detach().clone(memory_format=torch.contiguous_format).requires_grad_()
    given = tracer.given(x, steps, backward=False)
    generators = _other_generators()
    with tracer, torch.enable_grad():
        outputs = forward(x, _Slopes(tracer))
    if generators != _other_generators():
        raise Uncopyable(RANDOM)
    if not outputs.requires_grad:
        raise Uncopyable("no gradient passes through it")
    results, upstream = tracer.ports(outputs.detach()), torch.ones(outputs.shape)
    received = tracer.given(upstream, len(results.nodes), backward=True)
    with tracer:
        (gradient,) = torch.autograd.grad(outputs, x, upstream)
    return TracedPass(tracer.computation, given, results, received, tracer.ports(gradient))


class _Slopes(GradientRun):
    """Leaves the spike gradient open, so that one trace serves every rule."""

    def __init__(self, tracer: "_Tracer") -> None:
        super().__init__(ARCTAN())
        self._tracer, self._layers = tracer, dict[Hashable, CopyLayer]()

    def slope(self, layer_key: Hashable, distance: Tensor, sample_axis: int) -> Tensor:
        slopes, cells, computation = torch.ones(distance.shape), self._tracer.cells, self._tracer.computation
        with torch._C._DisableTorchDispatch():
            if (nodes := cells.read(distance)) is None:
                raise Uncopyable("one of its spikes does not depend on the input")
            layer = self._layers.setdefault(layer_key, CopyLayer(list, (nodes[0].width,), is_slope=True))
            cells.write(
                slopes,
                [
                    computation.elementwise(lambda each: computation.results(layer, (each,))[0], node)
                    for node in nodes
                ],
            )
        return slopes


class _Tracer(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.computation = Computation()
        self.cells = Cells(self.computation)
        self._layers = Layers(self.computation, self.cells)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Or PyTorch would import its compiler, which takes seconds.

    def given(self, tensor: Tensor, steps: int, backward: bool) -> Ports:
        nodes = [
            self.computation.fresh(Kind.GIVEN, (), tensor.numel() // (SAMPLES * steps)) for _ in range(steps)
        ]
        for node in nodes:
            node.backward = backward
        self.cells.write(tensor, nodes)
        return self.ports(tensor)

    def ports(self, tensor: Tensor) -> Ports:
        if (nodes := self.cells.read(tensor)) is None or tensor.dtype != torch.float32:
            raise Uncopyable("its outputs come from code that is out of sight")
        axis = _sample_axis(tensor, nodes)
        return Ports(nodes, (*tensor.shape[:axis], -1, *tensor.shape[axis + 1 :]))

    def __torch_dispatch__(self, operator: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunction():
            kwargs, name = kwargs or {}, operator.overloadpacket.__name__
            if (
                operator.is_view
                or name in ("_unsafe_view", "unsafe_split")
                or torch.Tag.inplace_view in operator.tags
            ):
                return operator(*args, **kwargs)
            if torch.Tag.nondeterministic_seeded in operator.tags:
                raise Uncopyable(RANDOM)
            operands = tensors_in([*args, *kwargs.values()])
            if name.endswith("_like") or name.startswith("new_") or not any(map(self.cells.varies, operands)):
                return operator(*args, **kwargs)
            if name.endswith("_"):
                return self._in_place(operator, name[:-1], args, kwargs)
            result = operator(*args, **kwargs)
            if not (results := tensors_in(result)):
                raise Uncopyable("its Python code looks at the values of its tensors")
            self._record(operator, operator.tags, name, args, kwargs, results)
            return result

    def _in_place(self, operator: Any, name: str, args: tuple, kwargs: dict[str, Any]) -> Tensor:
        """Records the same operator out of place, and then a copy."""
        target = args[0]
        if name == "copy":
            source = args[1].expand_as(target)
        elif name in ("fill", "zero") and not any(map(self.cells.varies, tensors_in(args[1:]))):
            source = operator(torch.empty_like(target), *args[1:])
        elif pure := getattr(torch.ops.aten, name, None):
            self._record(pure, operator.tags, name, args, kwargs, [source := pure(*args, **kwargs)])
        else:
            raise Uncopyable(f"it calls {operator}")
        try:
            self._cast(source, target)
        except Uncopyable as fault:
            self.cells.spoil(target, str(fault))
        return target.copy_(source)

    def _record(
        self, operator: Any, tags: list, name: str, args: tuple, kwargs: dict, results: list[Tensor]
    ) -> None:
        try:
            if any(result.dtype not in EXACT for result in results):
                raise Uncopyable("it computes in another type than float32")
            if name in ("clone", "_to_copy"):
                self._cast(args[0], results[0])
            elif name in MOVES:
                cells = tree_map(lambda item: self.cells.of(item) if isinstance(item, Tensor) else item, args)
                self.cells.put(results[0], operator(*cells, **kwargs))
            elif name in ("sum", "mean") and len(args) > 1 and args[1]:
                self._reduce(name, args[0], [axis % args[0].ndim for axis in args[1]], results[0])
            elif torch.Tag.pointwise not in tags:
                self._layers.along_first_axis(operator, args, kwargs, results)
            elif name != "add" or kwargs or not self._add_apart(args, results[0]):
                self._pointwise(operator, name, args, kwargs, results[0])
        except Uncopyable as fault:
            for result in results:
                self.cells.spoil(result, str(fault))

    def _cast(self, source: Tensor, target: Tensor) -> None:
        if source.dtype != target.dtype and target.dtype != torch.float32 and self.cells.varies(source):
            self._pointwise(Tensor.to, "to", (source, target.dtype), {}, target)
        elif nodes := self.cells.whole(source):
            self.cells.write(target, nodes)
        else:
            self.cells.put(target, self.cells.of(source))

    def _add_apart(self, args: tuple, result: Tensor) -> bool:
        """The gradients of a tensor's slices are added up with zeros around each, which only moves them."""
        if not all(isinstance(a, Tensor) and self.cells.varies(a) and not self.cells.whole(a) for a in args):
            return False
        first, second = map(self.cells.of, args)
        if ((first != ZERO) & (second != ZERO)).any():
            return False
        self.cells.put(result, first + second)
        return True

    def _pointwise(self, operator: Any, name: str, args: tuple, kwargs: dict, result: Tensor) -> None:
        if name == "neg":
            name, args = "mul", (args[0], -1)
        shape, (kind, swapped) = result.shape, ARITHMETIC.get(name, (None, False))
        tensors = {place: arg for place, arg in enumerate(args) if isinstance(arg, Tensor)}
        read = {at: self.cells.read(t if t.shape == shape else t.expand(shape)) for at, t in tensors.items()}
        if not (like := next(filter(None, read.values()), None)):
            return
        if any(nodes and len(nodes) != len(like) for nodes in read.values()):
            raise Uncopyable(MIXED)

        def column(place: int) -> list[CopyNode]:
            return read.get(place) or self._constant(args[place], shape, like)

        plain = len(args) == 2 and not kwargs
        if kind is not None and plain and (kind >= Kind.ABOVE or result.dtype == torch.float32):
            pairs = zip(column(int(swapped)), column(int(not swapped)), strict=True)
            self.cells.write(result, [self.computation.arithmetic(kind, *pair) for pair in pairs])
        else:
            operands = {at: Operand(column(at), (like[0].width,)) for at in read if args[at].ndim}
            self._layers.enter(operator, args, kwargs, operands, {0: result}, pointwise=True)

    def _constant(self, value: Tensor | float, shape: torch.Size, like: list[CopyNode]) -> list[CopyNode]:
        width, value = like[0].width, value.detach() if isinstance(value, Tensor) else value
        if not isinstance(value, Tensor) or value.numel() == 1:
            return [self.computation.constant(float(value), width)] * len(like)
        first, second = value.expand(shape).numpy().reshape(-1, SAMPLES, width).swapaxes(0, 1)
        if (first != second).any():
            raise Uncopyable("it treats each place in a batch in another way")
        return [self.computation.constant(row, width) for row in first]

    def _reduce(self, name: str, tensor: Tensor, axes: list[int], result: Tensor) -> None:
        """A sum or mean within each sample is a layer, and one over time is arithmetic."""
        if (nodes := self.cells.read(tensor)) is None:
            return
        computation, axis = self.computation, _sample_axis(tensor, nodes)
        if min(axes) > axis:
            args, operand = (tensor, [each - axis for each in axes]), Operand(nodes, tensor.shape[axis + 1 :])
            self._layers.enter(getattr(torch, name), args, {}, {0: operand}, {0: result})
        elif max(axes) < axis:
            count = math.prod(tensor.shape[each] for each in axes)
            nodes = self.cells.read(tensor.movedim(axes, list(range(len(axes))))) or []
            apart, divisor = (
                len(nodes) // count,
                computation.constant(count if name == "mean" else 1, nodes[0].width),
            )
            sums = (
                reduce(partial(computation.arithmetic, Kind.ADD), nodes[first::apart])
                for first in range(apart)
            )
            self.cells.write(result, [computation.arithmetic(Kind.DIVIDE, total, divisor) for total in sums])
        else:
            raise Uncopyable(MIXED)


def _other_generators() -> tuple:
    """Python's and NumPy's. A trace would keep one of their draws for ever, and the check might see the same."""
    _, key, *position = np.random.get_state()
    return random.getstate(), np.asarray(key).tobytes(), position


def _sample_axis(tensor: Tensor, nodes: list[CopyNode]) -> int:
    """The first axis that reaches from one sample to the other."""
    return next(axis for axis in range(tensor.ndim) if math.prod(tensor.shape[: axis + 1]) > len(nodes))
