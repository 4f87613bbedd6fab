"""The audited model as the audit drives it: the adapter, and the repairs that the first checks call for."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from spikeproof.adapters.adapter import Adapter
from spikeproof.nn.gradients import GradientRun

SQUASHING = ("softmax", "sigmoid", "tanh", "clamp", "clip", "hardtanh")


class Wrapped:
    """`deployed` scores. `forward` is for attacks, and may look behind a final softmax."""

    def __init__(self, adapter: Adapter) -> None:
        self.adapter = adapter
        self.dtype = first_tensor(adapter.model).dtype
        self.rewind: Callable[[], None] = lambda: None
        self.unsquash: Callable[[Wrapped, Tensor], Tensor] | None = None

    def deployed(self, x: Tensor) -> Tensor:
        self.rewind()
        return self.adapter.forward(x.to(self.dtype, copy=True))

    def forward(self, x: Tensor) -> Tensor:
        return self.unsquash(self, x) if self.unsquash else self.deployed(x)

    def swapped(self, run: GradientRun) -> AbstractContextManager[object]:
        return self.adapter.swapped(run)

    def straight_through(self) -> AbstractContextManager[object]:
        return self.adapter.straight_through()

    def detached_resets(self) -> AbstractContextManager[object]:
        return self.adapter.detached_resets()

    def draw(self, seed: int) -> AbstractContextManager[object]:
        return self.adapter.draw(seed)


def first_tensor(model: nn.Module) -> Tensor:
    """The floating-point tensor that tells a model's device and precision."""
    tensors = chain(model.parameters(), model.buffers(), [torch.zeros(0)])
    return next(tensor for tensor in tensors if tensor.is_floating_point())


class Squashing(NamedTuple):
    """The last softmax, tanh or the like of the output's shape. Without one, all three are the output."""

    before: Tensor
    after: Tensor
    output: Tensor


def watch_squashing(model: Wrapped, x: Tensor) -> Squashing:
    with _SquashWatcher() as watcher:
        output = model.deployed(x)
    before, after = watcher.seen.get(output.shape, (output, output))
    return Squashing(before, after, output)


def before_squashing(model: Wrapped, x: Tensor) -> Tensor:
    return watch_squashing(model, x).before


def logarithm(model: Wrapped, x: Tensor) -> Tensor:
    return model.deployed(x).float().clamp_min(torch.finfo().tiny).log()


class _SquashWatcher(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.seen: dict[torch.Size, tuple[Tensor, Tensor]] = {}

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if not (getattr(func, "__name__", "") in SQUASHING and args and getattr(args[0], "ndim", 0) == 2):
            return func(*args, **(kwargs or {}))
        before, after = args[0].clone(), func(*args, **(kwargs or {}))
        self.seen[before.shape] = before, after
        return after
