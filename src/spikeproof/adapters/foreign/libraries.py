"""What is particular to SpikingJelly, snnTorch, Norse and Sinabs. None of them is ever imported."""

import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from spikeproof.adapters.foreign.intercept import replaced, tensors_in
from spikeproof.errors import InputError

GPU_BACKENDS = ("cupy", "triton")
NORSE_BASES = {"SNN": True, "SNNRecurrent": True, "SNNCell": False, "SNNRecurrentCell": False}


class Dynamics(NamedTuple):
    """u[t] = leak·u[t−1] + gain·input[t], with a spike at `threshold`."""

    leak: Tensor | float
    threshold: Tensor | float
    gain: Tensor | float = 1.0


def is_neuron(module: nn.Module) -> bool:
    known = _is_spikingjelly(module) or _is_sinabs(module) or _norse_base(module) is not None
    return known or hasattr(module, "spike_grad")


def current_of(neuron: nn.Module, args: tuple, kwargs: dict[str, Any]) -> Tensor | None:
    """The input of one call of a neuron, whether it is given by position or by keyword."""
    first = kwargs.get(next(iter(inspect.signature(neuron.forward).parameters), "")) if kwargs else None
    return next(iter(tensors_in([*args, first, *kwargs.values()])), None)


def takes_sequence(neuron: nn.Module) -> bool:
    """Whether one call takes [T, N, ...]."""
    if base := _norse_base(neuron):
        return NORSE_BASES[base]
    return getattr(neuron, "step_mode", "s") == "m"


def takes_samples_first(neuron: nn.Module) -> bool:
    """Whether one call takes [N, T, ...]. Sinabs' Squeeze layers take [N·T, ...] instead."""
    return _is_sinabs(neuron) and not hasattr(neuron, "squeeze_forward")


def takes_one_step(neuron: nn.Module) -> bool:
    if base := _norse_base(neuron):
        return not NORSE_BASES[base]
    return getattr(neuron, "step_mode", None) == "s" or hasattr(neuron, "reset_mem")


def dynamics(neuron: Any) -> Dynamics | None:
    """For the libraries' plain integrate-and-fire neurons, leaky or not."""
    library, name = type(neuron).__module__.partition(".")[0], type(neuron).__name__
    if (
        library == "spikingjelly"
        and name in ("IFNode", "LIFNode", "ParametricLIFNode")
        and not neuron.v_reset
    ):
        if name == "IFNode":
            return Dynamics(1.0, neuron.v_threshold)
        decay = 1 / neuron.tau if name == "LIFNode" else float(neuron.w.sigmoid())
        return Dynamics(1 - decay, neuron.v_threshold, decay if neuron.decay_input else 1.0)
    if (library, name) == ("snntorch", "Leaky") and bool((neuron.graded_spikes_factor == 1).all()):
        return Dynamics(neuron.beta.clamp(0, 1), neuron.threshold)
    if (library, name) == ("norse", "LIFBoxCell") and not any(
        map(_nonzero, (neuron.p.v_leak, neuron.p.v_reset))
    ):
        decay = neuron.dt * neuron.p.tau_mem_inv
        return Dynamics(1 - decay, neuron.p.v_th, decay)
    return None


def hiding_spikes(model: nn.Module) -> list[nn.Module]:
    """The neurons that may fire inside a kernel, or without their surrogate, in eval mode."""
    return [module for module in model.modules() if _is_spikingjelly(module)]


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
        for neuron in hiding_spikes(model):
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


def _sum_pool(pool: nn.LPPool2d, x: Tensor) -> Tensor:
    size = pool.kernel_size
    area = size * size if isinstance(size, int) else size[0] * size[1]
    return nn.functional.avg_pool2d(x, size, pool.stride or size, 0, pool.ceil_mode) * area


def _backend_attribute(neuron: nn.Module) -> str:
    """`backend` is a property in `activation_based`, a plain attribute in `clock_driven`, and gone in 2.0."""
    return next((name for name in ("_backend", "backend") if name in vars(neuron)), "")


def _is_sinabs(module: nn.Module) -> bool:
    """Its leaky integrators have no spike function."""
    return getattr(module, "spike_fn", None) is not None and hasattr(module, "reset_states")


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


def _is_spikingjelly(module: nn.Module) -> bool:
    return hasattr(module, "surrogate_function") and any(
        cls.__module__.startswith("spikingjelly.") for cls in type(module).__mro__
    )


def _norse_base(module: nn.Module) -> str | None:
    """Norse's leaky integrators share the neurons' base classes, but have no threshold."""
    bases = (cls.__name__ for cls in type(module).__mro__ if cls.__module__.startswith("norse."))
    base = next((name for name in bases if name in NORSE_BASES), None)
    return base if base and hasattr(getattr(module, "p", None), "method") else None


def _nonzero(value: Tensor | float) -> bool:
    return bool(value.any() if isinstance(value, Tensor) else value)
