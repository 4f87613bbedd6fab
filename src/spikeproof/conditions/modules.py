"""Faults in a model as it is: in its weights, whatever its library, and in its `LIF` layers. Gradients pass."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from spikeproof.conditions.faults import Faults, whole_width
from spikeproof.nn.neuron import LIF
from spikeproof.nn.step import Number


def weights_of(model: nn.Module) -> dict[str, Tensor]:
    """Its matrices and convolution kernels. Biases and the numbers of normalizations are not among them."""
    norms = {id(p) for part in model.modules() if isinstance(part, nn.LayerNorm) for p in part.parameters()}
    return {
        name: parameter
        for name, parameter in model.named_parameters()
        if parameter.is_floating_point() and id(parameter) not in norms and _connects(name, parameter)
    }


@contextmanager
def with_faults(model: nn.Module, faults: Faults) -> Iterator[None]:
    """The model has these faults within the block. Nothing that it owns is written to."""
    with ExitStack() as stack:
        if faults.in_weights:
            weights = weights_of(model)
            width = whole_width(weights.values()) if faults.bits else None
            faulty = {id(weight): faults.weight(name, weight, width) for name, weight in weights.items()}
            for part in model.modules():
                for key, parameter in list(part._parameters.items()):
                    if id(parameter) in faulty:
                        stack.callback(part._parameters.__setitem__, key, parameter)
                        part._parameters[key] = faulty[id(parameter)]  # type: ignore[assignment]
        for name, part in model.named_modules():
            if isinstance(part, LIF):
                own = vars(part)
                for hook, method in _hooks(name, part, faults).items():
                    stack.callback(*((own.__setitem__, hook, own[hook]) if hook in own else (own.pop, hook)))
                    own[hook] = method
        yield


def _connects(name: str, parameter: Tensor) -> bool:
    """A threshold or a scale for each channel may have several axes too, but only one that is longer than 1."""
    named = "weight" in name.rpartition(".")[2]
    return parameter.ndim > 1 and (named or sum(size > 1 for size in parameter.shape) > 1)


def _hooks(name: str, layer: LIF, faults: Faults) -> dict[str, Callable[..., Any]]:
    """Only those that are needed, since any but `emit` takes the layer off its kernel."""
    emit, start, leak_at, threshold_at = layer.emit, layer.start, layer.leak_at, layer.threshold_at
    first: list[Tensor] = []

    def noting_start(current: Tensor) -> Number:
        first[:] = [current]
        return start(current)

    def leak(step: int) -> Number:
        return faults.leak(name, leak_at(step), first[0].shape[1:], first[0])

    def threshold(step: int, membrane: Tensor, previous: Number) -> Number:
        resting = previous if step else faults.threshold(name, previous, membrane.shape[1:], membrane)
        return threshold_at(step, membrane, resting)

    return {
        **({"emit": lambda spikes: emit(faults.spikes(name, spikes))} if faults.dead or faults.stuck else {}),
        **({"start": noting_start, "leak_at": leak} if faults.time_constants else {}),
        **({"threshold_at": threshold} if faults.thresholds else {}),
    }
