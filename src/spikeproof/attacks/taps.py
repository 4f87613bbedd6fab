"""Watching what a model's weights take and give in one pass, whatever the model was built with."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

# For each function that applies weights, the number of its output's last axes that hold one step's neurons.
NEURON_AXES = {"linear": 1, "matmul": 1, "__matmul__": 1, "mm": 1, "conv1d": 2, "conv2d": 3, "conv3d": 4}


class Tap(NamedTuple):
    """One use of a layer's weights. Layers are numbered in the order of their first use."""

    layer: int
    inputs: Tensor
    currents: Tensor
    neurons: int
    fan_in: int


class _Enough(BaseException):
    """Ends a pass. This is no `Exception`, so that the model cannot swallow it."""


@dataclass(eq=False)
class _Tapping(TorchFunctionMode):
    """Its fields say what is done to a pass besides watching it."""

    cut: int | None = None  # Gradients end at this layer's inputs.
    given: Sequence[Tensor] = ()  # These take the place of the first layer's inputs.
    change: Callable[[Tensor], Tensor] | None = None  # Is applied to the first layer's currents.
    first_calls: int | None = None  # The pass ends after this many uses of the first layer.

    def __post_init__(self) -> None:
        self.taps: list[Tap] = []
        self._given, self._calls = iter(self.given), 0
        # The weights are kept, so that no address comes twice.
        self._layers: dict[int, tuple[int, Tensor]] = {}

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        axes = NEURON_AXES.get(getattr(func, "__name__", ""))
        if not (axes and len(args) > 1 and all(map(_is_plain, args[:2])) and args[1].ndim == axes + 1):
            return func(*args, **(kwargs or {}))
        inputs, weight, *others = args
        layer, _ = self._layers.setdefault(weight.data_ptr(), (len(self._layers), weight))
        inputs = inputs if layer else next(self._given, inputs)
        inputs = inputs.detach().requires_grad_() if layer == self.cut else inputs
        currents = func(inputs, weight, *others, **(kwargs or {}))
        currents = self.change(currents) if self.change and not layer else currents
        neurons, channels = currents.shape[-axes:].numel(), currents.shape[-axes]
        self.taps.append(Tap(layer, inputs, currents, neurons, weight.numel() // max(channels, 1)))
        self._calls += not layer
        if self._calls == self.first_calls:
            raise _Enough
        return currents


def _is_plain(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.layout == torch.strided


@contextmanager
def tapping(**meddling: Any) -> Iterator[list[Tap]]:
    """The list that a pass within the block fills. The keywords are those of `_Tapping`."""
    # Compiled code hides its operations. If the compiler has not been imported, there is none.
    eager: Callable[..., Any] = torch.compiler.set_stance if "torch._dynamo" in sys.modules else nullcontext
    with eager("force_eager"), _Tapping(**meddling) as mode, suppress(_Enough):
        yield mode.taps


def by_sample(tensor: Tensor, samples: int, outer: int) -> Tensor:
    """[samples, ...], for a tensor in which axes of `outer` entries in all come before the samples'."""
    return tensor.reshape(outer, samples, -1).transpose(0, 1).flatten(1)
