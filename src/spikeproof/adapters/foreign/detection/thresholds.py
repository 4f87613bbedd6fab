"""Telling from its values alone whether a function is a single step, and where its threshold lies."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

FAR = 1e4  # Beyond any threshold, and within half precision.
HALVINGS = 40
RISING, FALLING = {"gt", "ge", "greater", "greater_equal"}, {"lt", "le", "less", "less_equal"}
SIGNS = {"sign", "sgn"}
COMPARISONS = RISING | FALLING | SIGNS | {"heaviside"}
NEAR_THE_THRESHOLD = (0.0, 1e-4, -1e-4, 1e-2, -1e-2)


@dataclass(frozen=True)
class Threshold:
    """The output jumps by `height` where argument `membrane` passes argument `threshold` plus `offset`."""

    membrane: int = 0
    threshold: int | None = None
    offset: Tensor | float = 0.0
    height: Tensor | float = 1.0

    def distance(self, args: tuple) -> Tensor:
        distance = args[self.membrane] - self.offset
        return distance if self.threshold is None else distance - args[self.threshold]

    def edges(self, distance: Tensor) -> list[tuple[Tensor, Tensor | float]]:
        """The distance to each threshold, with the factor that its slope takes."""
        return [(distance, self.height)]

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return [getattr(part, "shape", ()) for part in (self.offset, self.height)]


def comparison_threshold(name: str) -> Threshold:
    if name in RISING | FALLING:
        return Threshold(0, 1) if name in RISING else Threshold(1, 0)
    return Threshold(height=2.0 if name in SIGNS else 1.0)


def two_valued(tensor: Tensor, *, or_constant: bool = False) -> bool:
    if tensor.is_sparse or tensor.is_complex() or tensor.is_quantized or not tensor.numel():
        return False
    if len(set(tensor.flatten()[:16].tolist())) > 2:  # This settles most tensors, and far sooner.
        return False
    tensor = tensor.detach().float() if tensor.element_size() == 1 else tensor.detach()
    low, high = tensor.aminmax()
    return bool((or_constant or low != high) and ((tensor == low) | (tensor == high)).all())


def shaped_like(args: tuple, output: Any) -> list[int]:
    """The positions of the arguments of which `output` could be an elementwise function."""
    if not (isinstance(output, Tensor) and output.is_floating_point()):
        return []
    tensors = [(position, arg) for position, arg in enumerate(args) if isinstance(arg, Tensor)]
    return [position for position, arg in tensors if arg.is_floating_point() and arg.shape == output.shape]


@torch.no_grad()
def find_threshold(function: Callable, args: tuple, output: Any, guess: Threshold | None) -> Threshold | None:
    """The step that `function` is for these arguments, if it is one. `guess` is tried first."""
    try:
        if guess and guess.membrane in shaped_like(args, output) and _holds(guess, function, args):
            return guess
    except (RuntimeError, TypeError, IndexError):
        pass  # The guess was for a layer of another shape.
    found = [step for position in shaped_like(args, output) if (step := _search(function, args, position))]
    # A threshold given per neuron makes a falling step of its own.
    return max(found, key=lambda step: float(torch.as_tensor(step.height).mean()), default=None)


@torch.no_grad()
def named_threshold(
    function: Callable, args: tuple, output: Any, guess: Threshold | None
) -> Threshold | None:
    """The user says that `function` is a step, so it gets a threshold even if it is noisy.

    Where bisection finds none, the threshold is put where as many neurons lie above it as have fired.
    """
    if not (positions := shaped_like(args, output)):
        return None
    if step := find_threshold(lambda *probe: function(*probe).round(decimals=3), args, output, guess):
        return step
    low, high = output.aminmax()
    silent = int((output < (low + high) / 2).sum())
    if not silent:
        return guess or Threshold(positions[0])
    membranes = args[positions[0]].flatten().float().sort().values
    return Threshold(positions[0], None, float(membranes[silent - 1 : silent + 1].mean()), float(high - low))


def has_surrogate(function: Callable, args: tuple, position: int, step: Threshold | None) -> bool:
    """A narrow one gives no gradient at the few membranes that were seen, so it is also tried at its threshold."""
    if passes_gradient(function, args, position):
        return True
    if step is None:
        return False
    with torch.no_grad():
        threshold = args[step.membrane] - step.distance(args)
    moved = (
        (*args[: step.membrane], threshold + offset, *args[step.membrane + 1 :])
        for offset in NEAR_THE_THRESHOLD
    )
    return any(passes_gradient(function, each, step.membrane) for each in moved)


def passes_gradient(function: Callable, args: tuple, position: int) -> bool:
    leaf = args[position].detach().clone().requires_grad_()
    try:
        with torch.enable_grad():
            output = _at(function, args, position, leaf)
            (gradient,) = torch.autograd.grad((output * (torch.rand_like(output) + 1)).sum(), leaf)
    except Exception:  # No backward pass was written, or it gives None.
        return False
    return bool(gradient.any())


def _search(function: Callable, args: tuple, position: int) -> Threshold | None:
    """Bisect for each element's threshold."""
    below, above = (torch.full_like(args[position], far) for far in (-FAR, FAR))
    try:
        low, high = (_at(function, args, position, end) for end in (below, above))
        if (low == high).any():
            return None
        for _ in range(HALVINGS):
            middle = (below + above) / 2
            values = _at(function, args, position, middle)
            if not ((values == low) | (values == high)).all():
                return None
            below, above = middle.where(values == low, below), middle.where(values == high, above)
        step = _with_threshold(args, position, above, collapsed(high - low))
        return step if _holds(step, function, args) else None
    except Exception:  # The user's function may refuse such values; a step would not.
        return None


def _with_threshold(args: tuple, position: int, threshold: Tensor, height: Tensor | float) -> Threshold:
    """Prefer a threshold that is one of the arguments, since that may change from pass to pass."""
    for other, arg in enumerate(args):
        if other == position or not (isinstance(arg, Tensor) and arg.is_floating_point()):
            continue
        if arg.ndim > threshold.ndim or any(
            a not in (1, b) for a, b in zip(reversed(arg.shape), reversed(threshold.shape), strict=False)
        ):
            continue
        offset = collapsed(threshold - arg)
        if isinstance(offset, float) and (offset == 0 or isinstance(collapsed(arg), Tensor)):
            return Threshold(position, other, offset, height)
    return Threshold(position, None, collapsed(threshold), height)


def _holds(step: Threshold, function: Callable, args: tuple) -> bool:
    """Whether the output jumps by the step's height at its threshold, and nowhere else that we can see."""
    membrane, distance = args[step.membrane], step.distance(args)
    threshold = membrane - distance
    margin = _tolerance(membrane) * 10 * (1 + threshold.abs() + membrane.abs())
    low, high, actual = (
        _at(function, args, step.membrane, at) for at in (threshold - margin, threshold + margin, membrane)
    )
    agrees = (actual == high.where(distance > 0, low)) | (distance.abs() < margin)
    return bool(agrees.all() and ((high - low - step.height).abs() < 10 * _tolerance(low)).all())


def _at(function: Callable, args: tuple, position: int, value: Tensor) -> Tensor:
    return function(*args[:position], value.clone(), *args[position + 1 :])


def _tolerance(tensor: Tensor) -> float:
    return max(1e-5, torch.finfo(tensor.dtype).eps)


def collapsed(tensor: Tensor) -> Tensor | float:
    """Drop every axis along which the tensor is constant, so that it fits a batch of any size."""
    for axis in range(tensor.ndim):
        first = tensor.narrow(axis, 0, 1)
        if torch.allclose(tensor, first, rtol=_tolerance(tensor), atol=_tolerance(tensor)):
            tensor = first
    return round(float(tensor), 6) if tensor.numel() == 1 else tensor.detach().clone()
