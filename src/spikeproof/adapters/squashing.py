"""Looking behind the softmax, tanh or clamp at a model's end, under which gradients vanish."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

SQUASHING = ("softmax", "sigmoid", "tanh", "clamp", "clip", "hardtanh")

Forward = Callable[[Tensor], Tensor]
Unsquash = Callable[[Forward, Tensor], Tensor]  # Gives the values to attack, from the model as deployed.


def last_squashing(deployed: Forward, x: Tensor) -> tuple[Tensor, Tensor]:
    """The values before and after the last squashing as wide as the output. Without one, both are the output."""
    with _Watcher() as watcher:
        output = deployed(x)
    # A batch that was filled up with copies has more rows than the output.
    shapes = [shape for shape in watcher.seen if shape[1:] == output.shape[1:] and shape[0] >= len(x)]
    before, after = watcher.seen[min(shapes)] if shapes else (output, output)
    return before[: len(x)], after[: len(x)]


def before_squashing(deployed: Forward, x: Tensor) -> Tensor:
    return last_squashing(deployed, x)[0]


def logarithm(deployed: Forward, x: Tensor) -> Tensor:
    return deployed(x).float().clamp_min(torch.finfo().tiny).log()


class _Watcher(TorchFunctionMode):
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
