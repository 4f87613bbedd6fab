"""The kernels as PyTorch operators, so that `torch.compile` takes them into its graph.

fire                pool(LIF(scale·x + shift)) for x: [T, ...], or [1, ...] if it is the same at every step.
                    Channels are the last axis, and pooling wants [T, N, H, W, C].
                    `jitter`, float32 or bfloat16 in the shape of one step, is added to the first membrane.
fire_and_track      The same, and updates ASSG's statistics. Inductor fails on an operator that may change
                    tensors but is given none, so these are two.
fire_backward       ∂L/∂x, and with a centre [Σg, Σg·(x − centre)] per channel for the currents' gradient g.
batch_statistics    Batch norm in training: each channel's mean, biased variance, scale and shift. The running
                    statistics and their count follow as in PyTorch.
through_statistics  Adds to ∂L/∂x what reaches x through that mean and variance, and gives ∂L/∂weight.

They trust the shapes that `fused.py` gives them.
"""

import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from spikeproof.nn.kernels.dynamics import Dynamics
from spikeproof.nn.kernels.layout import output_shape

_DYNAMICS = ", ".join(f"{kind.__name__} {name}" for name, kind in Dynamics.__annotations__.items())
_INPUT = "Tensor x, Tensor? scale, Tensor? shift, Tensor? jitter"
_FIRE = f"({_INPUT}, {{}}, SymInt steps, bool pooled, {_DYNAMICS}) -> Tensor"
_SCHEMAS = {
    "fire": _FIRE.format("Tensor? means, Tensor? deviations"),
    "fire_and_track": _FIRE.format("Tensor(a!) means, Tensor(b!) deviations"),
    "fire_backward": f"(Tensor upstream, {_INPUT}, Tensor? centre, "
    f"Tensor? means, Tensor? deviations, bool pooled, {_DYNAMICS}) -> (Tensor, Tensor)",
    "batch_statistics": "(Tensor x, Tensor weight, Tensor bias, Tensor(a!) running_mean, Tensor(b!) running_var, "
    "Tensor(c!) batches, float momentum, float eps) -> (Tensor, Tensor, Tensor, Tensor)",
    "through_statistics": "(Tensor(a!) gradient, Tensor x, Tensor sums, Tensor mean, Tensor variance, "
    "Tensor scale, float eps) -> Tensor",
}


def _deferred(module: str, name: str) -> Callable:
    """Numba and Triton take a while to import, so that waits for the first call."""
    return lambda *arguments: getattr(importlib.import_module(f"{__package__}.{module}"), name)(*arguments)


# Not `torch.library.custom_op`: its first call imports the whole compiler, also in a run that never compiles.
_library = torch.library.Library("spikeproof", "DEF")
for _name, _schema in _SCHEMAS.items():
    _library.define(_name + _schema)
    _function = _name.removesuffix("_and_track")
    _library.impl(_name, _deferred("cpu", _function), "CPU")
    _library.impl(_name, _deferred("gpu", _function), "CUDA")

ops = torch.ops.spikeproof


@torch.library.register_fake("spikeproof::fire", lib=_library)
@torch.library.register_fake("spikeproof::fire_and_track", lib=_library)
def _(
    x: Tensor,
    scale: Any,
    shift: Any,
    jitter: Any,
    means: Any,
    deviations: Any,
    steps: int,
    pooled: bool,
    *_: Any,
) -> Tensor:
    return x.new_empty(output_shape(x, steps, pooled))


@torch.library.register_fake("spikeproof::fire_backward", lib=_library)
def _(
    upstream: Tensor, x: Tensor, scale: Any, shift: Any, jitter: Any, centre: Tensor | None, *_: Any
) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(2, 0 if centre is None else x.shape[-1], dtype=torch.float32)


@torch.library.register_fake("spikeproof::batch_statistics", lib=_library)
def _(x: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(x.shape[-1], dtype=torch.float32) for _ in range(4))


@torch.library.register_fake("spikeproof::through_statistics", lib=_library)
def _(gradient: Tensor, *_: Any) -> Tensor:
    return gradient.new_empty(gradient.shape[-1], dtype=torch.float32)
