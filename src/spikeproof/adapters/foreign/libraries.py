"""Recognizing the neurons of SpikingJelly, snnTorch, Norse and Sinabs. None of these is ever imported."""

import inspect
from typing import Any

from torch import Tensor, nn

from spikeproof.adapters.foreign.intercept import tensors_in
from spikeproof.graph import NotUnderstood
from spikeproof.graph.membranes import everywhere
from spikeproof.graph.tracing.leaves import leaf_of
from spikeproof.nn.step import Neuron

# Norse's base classes, with whether each takes a whole sequence.
NORSE_BASES = {"SNN": True, "SNNRecurrent": True, "SNNCell": False, "SNNRecurrentCell": False}


def is_neuron(module: nn.Module) -> bool:
    known = is_spikingjelly(module) or _is_sinabs(module) or _norse_base(module) is not None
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


def simple_neuron(module: nn.Module) -> Neuron | None:
    """A library's neuron, if it has no more to it than a leak, a gain, a threshold and a usual reset."""
    try:
        leaf = leaf_of(module)
        if leaf is None or _is_sinabs(module) or not is_neuron(module) or any(leaf.around()):
            return None
        neuron = leaf.neuron()
    except NotUnderstood:
        return None
    plain = everywhere(neuron.drift == 0) and (not neuron.hard_reset or everywhere(neuron.reset == 0))
    return neuron if plain and not neuron.synapse and neuron.most_spikes == 1 else None


def state_keys(model: nn.Module) -> set[str]:
    """The keys of a state dict that hold Sinabs' membranes, in the shape of whatever batch came last."""
    layers = [(path, part) for path, part in model.named_modules() if hasattr(part, "init_state_with_shape")]
    return {f"{path}.{name}".lstrip(".") for path, layer in layers for name in layer._buffers}


def _is_sinabs(module: nn.Module) -> bool:
    """Its leaky integrators have no spike function."""
    return getattr(module, "spike_fn", None) is not None and hasattr(module, "reset_states")


def is_spikingjelly(module: nn.Module) -> bool:
    return hasattr(module, "surrogate_function") and any(
        cls.__module__.startswith("spikingjelly.") for cls in type(module).__mro__
    )


def _norse_base(module: nn.Module) -> str | None:
    """Norse's leaky integrators share the neurons' base classes, but have no threshold."""
    bases = (cls.__name__ for cls in type(module).__mro__ if cls.__module__.startswith("norse."))
    base = next((name for name in bases if name in NORSE_BASES), None)
    return base if base and hasattr(getattr(module, "p", None), "method") else None
