"""Which code runs the neurons."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from spikeproof.nn.gradients import SpikingLayer
from spikeproof.nn.kernels.selfcheck import kernel_agrees
from spikeproof.nn.modes import modules_of

_KERNEL_TYPES = {
    "numba": (torch.float32, torch.bfloat16),
    "triton": (torch.float32, torch.bfloat16, torch.float16),
}
# One entry for each open `reference_kernels` block. A context variable would break a compiled graph.
_reference_blocks: list[None] = []
_verdicts: dict[str, bool] = {}


@contextmanager
def reference_kernels() -> Iterator[None]:
    """Run every neuron of this process in plain PyTorch, for forward passes made within the block."""
    _reference_blocks.append(None)
    try:
        yield
    finally:
        _reference_blocks.pop()


def device_kernel(device: torch.device) -> str:
    if _reference_blocks:
        return "reference"
    if device.type == "cpu":
        return "numba"
    return "triton" if device.type == "cuda" and _passes_check(str(device)) else "reference"


def _passes_check(device: str) -> bool:
    if device not in _verdicts:
        _verdicts[device] = kernel_agrees(torch.device(device))
    return _verdicts[device]


# What `torch.compiler.assume_constant_result` does, without importing the compiler.
_passes_check._dynamo_marked_constant = True  # type: ignore[attr-defined]


def kernel_takes(x: Tensor) -> bool:
    """Whether a fused kernel serves this tensor. `torch.func` can see only through plain PyTorch."""
    transformed = torch._C._are_functorch_transforms_active()
    return not transformed and x.dtype in _KERNEL_TYPES.get(device_kernel(x.device), ())


def kernel_name(model: nn.Module, device: torch.device | str) -> str:
    """What runs the model's neurons on `device`, under the gradient rule in force.

    "numba" or "triton" if that kernel runs them all, "reference" if any runs in plain PyTorch, and
    "none" for a model without our neurons.
    """
    layers = modules_of(model, SpikingLayer)
    if not layers:
        return "none"
    doubles = any(parameter.dtype == torch.float64 for parameter in model.parameters())
    fusable = not doubles and all(layer.fusable for layer in layers)
    return device_kernel(torch.device(device)) if fusable else "reference"
