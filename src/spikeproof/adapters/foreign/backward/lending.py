"""Giving a tensor another's gradient while its values stay, even if it is made of integers or booleans."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from spikeproof.adapters.foreign.detection.lineage import CASTS
from spikeproof.adapters.foreign.intercept import Call, tensors_in

# Operations that mean the same on floats.
AS_THEY_ARE = {
    *("add", "radd", "sub", "rsub", "mul", "rmul", "div", "truediv", "true_divide", "neg", "clamp", "clip"),
    *("view", "reshape", "flatten", "permute", "transpose", "squeeze", "unsqueeze", "expand", "repeat"),
    *("sum", "stack", "cat", "contiguous", "clone", "cpu", "cuda", "copy", "getitem", "setitem"),
}
# By name, without "bitwise_" or "logical_" before it.
FLOAT_FORMS: dict[str, Callable[..., Tensor]] = {
    "where": lambda chosen, a, b: chosen * a + (1 - chosen) * b,
    "masked_fill": lambda a, chosen, b: chosen * b + (1 - chosen) * a,
    "floordiv": torch.true_divide,
    "floor_divide": torch.true_divide,
    "rshift": lambda a, bits: a / 2**bits,
    "lshift": lambda a, bits: a * 2**bits,
    "and": lambda a, b: a * b if isinstance(b, Tensor) else a,
    "or": torch.add,
    "invert": lambda a: 1 - a,
    "not": lambda a: 1 - a,
}


class _Lend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, lender: Tensor, values: list[Tensor], slope: Any) -> Tensor:
        ctx.slope = slope
        return values[0].detach()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        slope = ctx.slope() if callable(ctx.slope) else ctx.slope
        return upstream if slope is None else upstream * slope, None, None


def lend(values: Tensor, lender: Tensor, slope: Tensor | Callable[[], Tensor] | None = None) -> Tensor:
    """`values` bit for bit, with the gradient of `lender` times `slope`, which may be worked out late."""
    with torch.enable_grad():
        return _Lend.apply(lender, [values], slope)


class Lenders:
    """Keeps a lender for each integer or boolean tensor: a float with the gradient that it cannot hold."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[Tensor, Tensor]] = {}

    def of(self, value: Any) -> Any:
        return tree_map(lambda item: self._known[id(item)][1] if id(item) in self._known else item, value)

    def keep(self, tensor: Tensor, lender: Tensor) -> None:
        self._known[id(tensor)] = tensor, lender

    @property
    def in_use(self) -> bool:
        return bool(self._known)

    def involved_in(self, call: Call) -> bool:
        return self.in_use and any(id(tensor) in self._known for tensor in tensors_in(call.operands))

    def give(self, call: Call, lender_for: Callable[[Tensor], Tensor | None]) -> Any:
        """Run `call`. Its result takes the gradient of `lender_for(result)`."""
        result = call.run()
        tensor = call.args[0] if call.in_place else result
        lender = lender_for(tensor) if isinstance(tensor, Tensor) else None
        if lender is None or not lender.requires_grad or lender.shape != tensor.shape:
            return result
        lender = lender.to(tensor.device)
        if not tensor.is_floating_point():
            self.keep(tensor, lend(tensor.to(lender.dtype), lender))
        elif call.in_place:
            tensor.copy_(lend(tensor.detach().clone(), lender))
        else:
            return lend(tensor, lender)
        return result

    def carry(self, call: Call) -> Any:
        """Run an operation on tensors that have lenders, and its float form on those."""
        lender = self._float_form(call)
        return self.give(call, lambda _: lender)

    def _float_form(self, call: Call) -> Tensor | None:
        name = call.name.removeprefix("bitwise_").removeprefix("logical_")
        args = list(self.of(call.args))
        if name in CASTS:
            return args[0] if args[0] is not call.args[0] else None
        if call.in_place:
            args[0] = args[0].clone()
        if name == "setitem" and args[1] is not call.args[1]:
            name = "masked_fill"
        elif name == "where" and hasattr(call.function, "__objclass__"):
            args[:2] = args[1], args[0]  # The method takes its condition second.
        try:
            if name in FLOAT_FORMS:
                return FLOAT_FORMS[name](*args)
            if name in AS_THEY_ARE:
                kwargs = {
                    key: value for key, value in call.kwargs.items() if key not in ("rounding_mode", "out")
                }
                result = call.function(*args, **kwargs)
                return args[0] if name == "setitem" else result
        except (RuntimeError, TypeError, IndexError):
            pass  # It has no float form: the integers were indices, say.
        return None
