"""Accumulates (AC) and multiply-accumulates (MAC) of convolutions and matrix products, and their energy."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from spikeproof.diagnostics.observing import names_of
from spikeproof.nn.modes import hooked
from spikeproof.records.diagnosis import LayerOperations, Operations

AC_PICOJOULES, MAC_PICOJOULES = 0.9, 4.6
SOURCE = "32-bit floats at 45 nm (add 0.9 pJ, multiply 3.7 pJ), as usually quoted from Horowitz, ISSCC 2014"
# The most spikes that one value may stand for, as after an 8×8 average.
MOST_SUMMED = 64

CONVOLUTIONS = {torch.conv1d, torch.conv2d, torch.conv3d}
PRODUCTS = {nn.functional.linear, torch.matmul, torch.mm, torch.bmm}
PRODUCTS |= {Tensor.matmul, Tensor.__matmul__, Tensor.mm, Tensor.bmm}
BIASED_PRODUCTS = {torch.addmm, torch.baddbmm, Tensor.addmm, Tensor.baddbmm}  # They take the bias first.
# Operations with weights or products inside, which are reported as left out.
UNCOUNTED = (
    "einsum",
    "tensordot",
    "conv_transpose",
    "bilinear",
    "lstm",
    "gru",
    "rnn_",
    "scaled_dot",
    "multi_head",
)


@dataclass
class _Tally:
    dense: int = 0
    reach: float = 0.0  # Σ over the inputs of value × number of weights that read it.
    binary: bool = True
    denominator: int = 1  # Every input was a multiple of its inverse; 0 if there is no such number.

    def record(self, name: str, samples: int) -> LayerOperations:
        acs, macs = self.reach * self.denominator / samples, self.dense / samples
        if self.binary:
            return LayerOperations(layer=name, inputs="spikes", acs=acs, macs=0, unpooled_acs=None)
        if 0 < self.denominator <= MOST_SUMMED:
            return LayerOperations(layer=name, inputs="summed spikes", acs=0, macs=macs, unpooled_acs=acs)
        return LayerOperations(layer=name, inputs="real", acs=0, macs=macs, unpooled_acs=None)


class _Counter(TorchFunctionMode):
    """Charges each product to the innermost module that is running."""

    def __init__(self, names: dict[nn.Module, str]) -> None:
        super().__init__()
        self.names, self.running = names, list[str]()
        self.tallies: dict[str, _Tally] = defaultdict(_Tally)
        self.uncounted: set[str] = set()

    def enter(self, layer: nn.Module, *_: object) -> None:
        self.running.append(self.names[layer])

    def leave(self, *_: object) -> None:
        self.running.pop()

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        output = func(*args, **kwargs)
        if (name := getattr(func, "__name__", "")).startswith(UNCOUNTED):
            self.uncounted.add(name)
        elif isinstance(func, torch._ops.OpOverload):
            self.uncounted.add(str(func))
        elif func in CONVOLUTIONS or func in PRODUCTS or func in BIASED_PRODUCTS:
            args = args[func in BIASED_PRODUCTS :]
            x, tally = args[0] if args else kwargs["input"], self.tallies[self.running[-1]]
            weight = args[1] if len(args) > 1 else kwargs.get("weight")
            dense = output.numel() * (
                weight[0].numel() if weight is not None and func in CONVOLUTIONS else x.shape[-1]
            )
            tally.dense += dense
            # A weight may come first, and a negative spike is subtracted as cheaply as a positive one is added.
            x = weight if isinstance(x, nn.Parameter) and weight is not None else x
            x = x.abs() if torch.allclose(x, x.sign(), atol=1e-5) else x
            tally.denominator = tally.denominator and math.lcm(tally.denominator, spike_denominator(x))
            tally.binary = tally.binary and tally.denominator == 1 and bool(x.max() < 1.5)
            if tally.denominator and weight is not None and func in CONVOLUTIONS:
                # The same convolution with unit weights, since a spike at the border reaches fewer outputs.
                options = {
                    key: value for key, value in kwargs.items() if key not in ("input", "weight", "bias")
                }
                tally.reach += _total(func(x, torch.ones_like(weight), None, *args[3:], **options))
            elif tally.denominator:
                tally.reach += _total(x) * dense / x.numel()
        return output


@torch.no_grad()
def count_operations(
    model: nn.Module,
    batches: Iterable[tuple[Tensor, Tensor]],
    forward: Callable[[Tensor], object] | None = None,
) -> Operations:
    """A layer whose inputs were all 0 or ±1 costs an AC per spike and weight; any other costs its dense MACs."""
    names = names_of(model, nn.Module)
    counter, scripted, samples = _Counter(names), names_of(model, torch.jit.ScriptModule), 0
    if any(list(layer.parameters()) for layer in scripted):
        counter.uncounted.add("TorchScript")
    with hooked(names.keys() - scripted.keys(), counter.enter, counter.leave):
        for x, _ in batches:
            samples += len(x)
            with counter:
                (forward or model)(x)
    return _priced(
        [tally.record(name, samples) for name, tally in counter.tallies.items()], sorted(counter.uncounted)
    )


def spike_denominator(x: Tensor) -> int:
    """The least q that makes q·x a count of spikes everywhere, or 0 if there is none."""
    values = x[x.abs() > 1e-6]
    if len(values) and not (values.min() > 0 and values.max() <= MOST_SUMMED):
        return 0
    for q in range(1, MOST_SUMMED + 1):
        # A short look rules most candidates out.
        if all(torch.allclose(part * q, (part * q).round(), atol=1e-5) for part in (values[:256], values)):
            return q
    return 0


def _total(x: Tensor) -> float:
    return float(x.cpu().sum(dtype=torch.float64))


def _priced(layers: list[LayerOperations], uncounted: list[str]) -> Operations:
    acs, macs = sum(layer.acs for layer in layers), sum(layer.macs for layer in layers)
    picojoules = acs * AC_PICOJOULES + macs * MAC_PICOJOULES
    savings = [
        layer.macs * MAC_PICOJOULES - layer.unpooled_acs * AC_PICOJOULES
        for layer in layers
        if layer.unpooled_acs is not None
    ]
    return Operations(
        layers=layers,
        acs=acs,
        macs=macs,
        picojoules=picojoules,
        unpooled_picojoules=picojoules - sum(savings),
        ac_picojoules=AC_PICOJOULES,
        mac_picojoules=MAC_PICOJOULES,
        source=SOURCE,
        uncounted=uncounted,
    )
