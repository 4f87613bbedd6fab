"""Making a library's layers run, and show their spikes, where they would use a kernel of their own."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from spikeproof.adapters.foreign.intercept import replaced
from spikeproof.adapters.foreign.libraries import is_spikingjelly
from spikeproof.errors import InputError

GPU_BACKENDS = ("cupy", "triton")


@contextmanager
def exposed(neurons: Iterable[nn.Module]) -> Iterator[None]:
    """Have SpikingJelly's neurons call their surrogate from Python, with the arithmetic of eval mode."""
    with ExitStack() as undo:
        for neuron in neurons:
            attributes = vars(neuron)
            surrogate = neuron._modules.get("surrogate_function")
            if name := _backend_attribute(neuron):
                undo.enter_context(replaced(attributes, name, "torch"))
            elif surrogate is not None and attributes.get("_neuron_precision") is None:
                undo.enter_context(replaced(neuron._modules, "surrogate_function", _Unfused(surrogate)))
            if any(
                cls.__name__ == "ILIFNode" for cls in type(neuron).__mro__
            ):  # Its kernel takes no surrogate.
                undo.enter_context(replaced(attributes, "multi_step_forward", partial(_step_by_step, neuron)))
            # Neurons that normalize their membrane or learn online do other things in training mode.
            if not neuron._buffers and not any("online" in cls.__module__ for cls in type(neuron).__mro__):
                undo.enter_context(replaced(attributes, "training", True))
            if (
                hasattr(neuron, "jit_eval_single_step_forward_hard_reset_no_decay_input")
                and neuron.v_reset == 0
            ):
                undo.enter_context(
                    replaced(attributes, "neuronal_charge_no_decay_input_reset0", _charge_as_in_eval)
                )
        yield


@contextmanager
def summing_pools(model: nn.Module) -> Iterator[None]:
    """PyTorch's LP pooling, which is Sinabs' sum pooling, passes no gradient to a window without spikes."""
    with ExitStack() as undo:
        for pool in model.modules():
            if isinstance(pool, nn.LPPool2d) and pool.norm_type == 1:
                undo.enter_context(replaced(vars(pool), "forward", partial(_sum_pool, pool)))
        yield


@contextmanager
def runnable_backends(model: nn.Module, device: torch.device) -> Iterator[list[str]]:
    """Switch neurons whose GPU backend cannot run here to PyTorch's. Gives a note for each such backend."""
    switched: list[str] = []
    with ExitStack() as undo:
        for neuron in filter(is_spikingjelly, model.modules()):
            name = _backend_attribute(neuron)
            backend = vars(neuron).get(name)
            if backend in GPU_BACKENDS and not (device.type == "cuda" and backend in sys.modules):
                undo.enter_context(replaced(vars(neuron), name, "torch"))
                switched.append(backend)
        yield [
            f"The {switched.count(backend)} neurons with backend='{backend}' ran on SpikingJelly's PyTorch "
            f"backend, since {backend} needs to be installed and to have a GPU."
            for backend in dict.fromkeys(switched)
        ]


def built_without_cupy(build: Callable[[], nn.Module]) -> nn.Module:
    """SpikingJelly 0.0.0.0.14 refuses to build a CuPy neuron without CuPy. If it does, try without that check."""
    try:
        return build()
    except InputError as error:
        if "spikingjelly.clock_driven" in str(error) or "argument 'backend'" in str(error):
            raise InputError(f"{error} It may be written for SpikingJelly 0.0.0.0.14.") from error.__cause__
        if "CuPy is not installed" not in str(error):
            raise
    with ExitStack() as undo:
        for table in [vars(found) for name, found in sys.modules.items() if name.startswith("spikingjelly.")]:
            for name in table.keys() & {"check_backend", "check_backend_library"}:
                check = table[name]
                undo.enter_context(
                    replaced(table, name, lambda kind, check=check: kind == "cupy" or check(kind))
                )
        return build()


def _step_by_step(neuron: Any, currents: Tensor) -> Tensor:
    return torch.stack([neuron.single_step_forward(current) for current in currents])


def _sum_pool(pool: nn.LPPool2d, x: Tensor) -> Tensor:
    size = pool.kernel_size
    area = size * size if isinstance(size, int) else size[0] * size[1]
    return nn.functional.avg_pool2d(x, size, pool.stride or size, 0, pool.ceil_mode) * area


def _backend_attribute(neuron: nn.Module) -> str:
    """`backend` is a property in `activation_based`, a plain attribute in `clock_driven`, and gone in 2.0."""
    return next((name for name in ("_backend", "backend") if name in vars(neuron)), "")


class _Unfused(nn.Module):
    """SpikingJelly 2 keeps its fused operator for surrogates of its own classes."""

    def __init__(self, surrogate: nn.Module) -> None:
        super().__init__()
        vars(self)["surrogate"] = surrogate

    def forward(self, *args: Any) -> Tensor:
        return self.surrogate(*args)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["surrogate"], name)


def _charge_as_in_eval(current: Tensor, membrane: Tensor, tau: float) -> Tensor:
    # In training mode 0.0.0.0.14 multiplies by 1 − 1/tau instead, which rounds differently.
    return membrane - membrane / tau + current
