"""A NIR node as a layer, which takes [T, N, ...] and a state, and gives [T, N, ...] and the next state."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from spikeproof.errors import InputError
from spikeproof.graph.nir.file import kind
from spikeproof.graph.nir.neurons import Neurons, Unfired
from spikeproof.graph.nir.readings import NEURONS, Reading
from spikeproof.nn.blocks import over_time

MAX_DELAY = 1 << 16  # steps


class Instant(nn.Module):
    """A node without memory: `function` of one step [N, ...] and of the node's arrays."""

    def __init__(self, function: Any, arrays: dict[str, np.ndarray] | None = None, **settings: Any) -> None:
        super().__init__()
        self.function, self.settings = function, settings
        for name, values in (arrays or {}).items():
            self.register_buffer(name, torch.as_tensor(np.asarray(values, dtype=np.float32)))

    def forward(self, x: Tensor, state: None = None) -> tuple[Tensor, None]:
        return over_time(partial(self.function, **self._buffers, **self.settings), x), None

    def extra_repr(self) -> str:
        return f"{self.function.__name__}, {self.settings}"


class Delay(nn.Module):
    """Each entry of the input, `steps` later. The state is the input's past."""

    steps: Tensor

    def __init__(self, steps: np.ndarray) -> None:
        super().__init__()
        self.register_buffer("steps", torch.as_tensor(steps).long())
        self.longest = int(steps.max())

    def forward(self, x: Tensor, state: Tensor | None = None) -> tuple[Tensor, Tensor]:
        past = x if state is None else torch.cat([state, x])
        now = torch.arange(len(past) - len(x), len(past), device=x.device).view(-1, *[1] * (x.ndim - 1))
        then = (now - self.steps).expand(x.shape)
        return past.gather(0, then.clamp(min=0)) * (then >= 0), past[max(len(past) - self.longest, 0) :]


def delay_steps(node: Any, dt: float) -> np.ndarray:
    """A Delay node's delays, to the nearest step."""
    steps = np.rint(np.asarray(node.delay, dtype=np.float64) / dt)
    if not 0 <= steps.min() <= steps.max() <= MAX_DELAY:
        raise InputError(f"it needs delays from 0 to {MAX_DELAY:,} steps of dt = {dt:g}")
    return np.asarray(steps)


def layer_for(node: Any, reading: Reading, dt: float, in_cycle: bool) -> nn.Module:
    """`in_cycle` says that the input of a Delay node arrives a step late already."""
    name = kind(node)
    if name in reading.lacks:
        raise InputError("its importer cannot run this type of node")
    if name in NEURONS:
        equations = reading.equations(node, dt)
        return Neurons(equations) if equations.firing else Unfired(equations)
    match name:
        case "Delay":
            return Delay(np.asarray(delay_steps(node, dt) - in_cycle))
        case "Affine":
            return Instant(_affine, {"weight": node.weight, "bias": node.bias})
        case "Linear":
            return Instant(_affine, {"weight": node.weight})
        case "Scale":
            return Instant(torch.mul, {"other": node.scale})
        case "Conv1d" | "Conv2d":
            convolve = functional.conv1d if name == "Conv1d" else functional.conv2d
            settings = _whole(node, "stride", "padding", "dilation", "groups")
            return Instant(convolve, {"weight": node.weight, "bias": node.bias}, **settings)
        case "SumPool2d" | "AvgPool2d":
            settings = _whole(node, "kernel_size", "stride", "padding")
            return Instant(
                functional.avg_pool2d, **settings, divisor_override=1 if name == "SumPool2d" else None
            )
        case "Flatten":
            # These importers hand the axes to PyTorch as they stand, so that axis 1 is a sample's first.
            shift = 0 if reading.flatten_counts_batch else 1
            axes = _whole(node, "start_dim", "end_dim")
            axes = {key: max(axis + shift, 1) if axis >= 0 else axis for key, axis in axes.items()}
            return Instant(torch.flatten, **axes)
    return Instant(_unchanged)


def _affine(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Axes of the weight before its last two hold separate matrices."""
    if weight.ndim == 2:
        return functional.linear(x, weight, bias)
    product = torch.einsum("...oi,n...i->n...o", weight, x)
    return product if bias is None else product + bias


def _unchanged(x: Tensor) -> Tensor:
    return x


def _whole(node: Any, *keys: str) -> dict[str, Any]:
    """The node's settings as Python's own integers, lists of them, or a word such as "same"."""
    return {key: np.asarray(getattr(node, key)).tolist() for key in keys}
