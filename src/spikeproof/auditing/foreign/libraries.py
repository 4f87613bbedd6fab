"""What is particular to SpikingJelly, snnTorch and Norse. Neurons are known by their attributes, not imported."""

import inspect
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from torch import Tensor, nn

from spikeproof.auditing.foreign.watcher import replaced, tensors_in

NORSE_BASES = {"SNN": True, "SNNRecurrent": True, "SNNCell": False, "SNNRecurrentCell": False}


class Dynamics(NamedTuple):
    """u[t] = leak·u[t−1] + gain·input[t], with a spike at `threshold`."""

    leak: Tensor | float
    threshold: Tensor | float
    gain: Tensor | float = 1.0


def is_neuron(module: nn.Module) -> bool:
    return _is_spikingjelly(module) or hasattr(module, "spike_grad") or _norse_base(module) is not None


def current_of(neuron: nn.Module, args: tuple, kwargs: dict[str, Any]) -> Tensor | None:
    """The input of one call of a neuron, whether it is given by position or by keyword."""
    first = kwargs.get(next(iter(inspect.signature(neuron.forward).parameters), "")) if kwargs else None
    return next(iter(tensors_in([*args, first, *kwargs.values()])), None)


def takes_sequence(neuron: nn.Module) -> bool:
    """Whether one call takes [T, N, ...]."""
    if base := _norse_base(neuron):
        return NORSE_BASES[base]
    return getattr(neuron, "step_mode", "s") == "m"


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
            if "_backend" in attributes:
                undo.enter_context(replaced(attributes, "_backend", "torch"))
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
