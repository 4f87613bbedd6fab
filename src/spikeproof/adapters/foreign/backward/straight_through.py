"""Straight-through gradients: past rounding, sampling and whatever cuts the graph. Values never change."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from spikeproof.adapters.foreign.backward.lending import Lenders, lend
from spikeproof.adapters.foreign.detection.lineage import CASTS
from spikeproof.adapters.foreign.intercept import Call, tensors_in

ROUNDINGS = {"round", "floor", "ceil", "trunc", "fix", "sign", "sgn", "bernoulli", "poisson"}
REMAINDERS = {"remainder", "fmod", "mod", "frac"}
CLAMPS = {"clamp", "clamp_min", "clamp_max", "clip"}
CUTS = {"detach", "data", "tensor"}
EXPORTS = {"numpy", "array"}


class StraightThrough:
    """With `cuts`, gradients also pass `detach`, `.data`, `no_grad` and a round trip through NumPy."""

    def __init__(self, lenders: Lenders, cuts: bool) -> None:
        self._lenders, self._cuts = lenders, cuts
        self._exported: Tensor | None = None
        self._made_since: dict[int, Tensor] = {}

    def run(self, call: Call) -> Any:
        if self._exported is not None:
            return self._after_export(call, self._exported)
        if self._lenders.involved_in(call) and call.name not in EXPORTS:
            return self._lenders.carry(call)
        if not any(tensor.requires_grad for tensor in tensors_in(self._lenders.of(call.operands))):
            return call.run()
        with torch.set_grad_enabled(self._cuts or torch.is_grad_enabled()):
            return self._pass(call)

    def _pass(self, call: Call) -> Any:
        name, first = call.name, call.operands[0]
        if name in EXPORTS and self._cuts:
            self._exported = self._lenders.of(first)
            return call.function(first.detach(), *call.args[1:], **call.kwargs)
        if self._cuts and call.in_place and name in ("detach", "requires_grad"):
            return first
        if name in REMAINDERS and not call.in_place:
            return call.run().detach()  # So that x − x mod q has the slope of x.
        if name in CLAMPS and _clamp_is_flat_at_its_bounds() and isinstance(first, Tensor):
            # A black pixel would otherwise never move. Where a bound has a gradient of its own, that stays.
            before, bounds = first.clone(), tensors_in(call.operands)[1:]
            if not any(bound.requires_grad for bound in bounds):
                return self._lenders.give(call, lambda result: before * (before == result))
        if isinstance(first, Tensor) and (form := self._smooth_form(call)):
            lender = form(first.clone() if call.in_place else first)
            return self._lenders.give(call, lambda result: None if _lossless(name, result) else lender)
        return call.run()

    def _smooth_form(self, call: Call) -> Callable[[Tensor], Tensor] | None:
        name, operands = call.name, call.operands
        if name in ROUNDINGS or name in CASTS or (self._cuts and name in CUTS):
            return lambda x: x
        if name in ("floordiv", "floor_divide") or call.kwargs.get("rounding_mode"):
            return lambda x: x / operands[1]
        if name == "bucketize":
            return lambda x: x * len(operands[1])
        return None

    def _after_export(self, call: Call, exported: Tensor) -> Any:
        """The first new tensor in the shape of the one that left for NumPy is taken for that one, come back."""
        first = call.args[0] if call.args else None
        returned = getattr(first, "shape", None) == exported.shape and id(first) not in self._made_since
        if returned and isinstance(first, Tensor) and not first.requires_grad:
            self._exported = None
            if first.is_floating_point():
                with torch.enable_grad():
                    first.copy_(lend(first.clone(), exported.to(first.device)))
            else:
                self._lenders.keep(first, lend(first.to(exported.dtype), exported.to(first.device)))
            return self.run(call)
        self._exported = None
        if returned and not isinstance(first, Tensor) and call.name in ("tensor", "as_tensor"):
            return self._lenders.give(call, lambda _: exported)
        result = self.run(call)
        self._made_since.update({id(tensor): tensor for tensor in tensors_in(result)})
        self._exported = exported if self._exported is None else self._exported
        return result


@cache
def _clamp_is_flat_at_its_bounds() -> bool:
    """It is in torch 2.16, and not in 2.13."""
    with torch.enable_grad():
        black = torch.zeros((), device="cpu", requires_grad=True)
        return not torch.autograd.grad(black.clamp(0, 1), black)[0]


def _lossless(name: str, result: Tensor) -> bool:
    """A cast between floats has its gradient already, and one to booleans makes a mask."""
    return name in CASTS and (result.is_floating_point() or result.dtype == torch.bool)
