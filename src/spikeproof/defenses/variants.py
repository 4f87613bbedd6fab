"""What the defenses that bring a neuron of their own have in common."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import accumulate

import torch
from torch import Tensor, nn

from spikeproof.defenses.base import require_spiking
from spikeproof.errors import InputError
from spikeproof.nn.modes import hooked
from spikeproof.nn.neuron import LIF

NEURON_DEFENSES = ("dither", "dlif", "feel", "hosnn", "stog")


class Variant(LIF):
    """Takes the place and the settings of a `plain` neuron."""

    def __init__(self, plain: LIF) -> None:
        super().__init__(
            plain.tau,
            plain.threshold,
            plain.reset,
            plain.initial,
            plain.surrogate,
            plain.detach_reset,
            plain.detach_membrane,
            plain.most_spikes > 1,
        )


def other_neurons(defense: str) -> dict[str, str]:
    """The `conflicts` of a defense that replaces the neurons."""
    return {name: "each brings a neuron of its own" for name in NEURON_DEFENSES if name != defense}


def neurons(model: nn.Module) -> dict[str, LIF]:
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, LIF)}


def replace_neurons(model: nn.Module, defense: str, make: Callable[[LIF, torch.Size], Variant]) -> None:
    """Put `make(neuron, shape)` in each neuron's place. `shape` is [T, ...]: one sample's currents."""
    shapes = current_shapes(model, defense)
    for name, neuron in neurons(model).items():
        if type(neuron) is not LIF:
            raise InputError(
                f"{defense} replaces plain LIF neurons, and {name} is a {type(neuron).__name__} already. "
                "Use one kind of neuron."
            )
        model.set_submodule(name, make(neuron, shapes[name]))


def current_shapes(model: nn.Module, defense: str) -> dict[str, torch.Size]:
    """[T, ...] of one sample's currents, for each neuron layer by name."""
    classifier, layers = require_spiking(model, defense), neurons(model)
    with recorded_currents(layers.values()) as currents:
        classifier.shape_after("head")
    return {name: currents[layer][:, 0].shape for name, layer in layers.items()}


@contextmanager
def recorded_currents(layers: Iterable[nn.Module]) -> Iterator[dict[nn.Module, Tensor]]:
    """The latest currents [T, N, ...] that each of `layers` got within the block, before its `drive`."""
    currents: dict[nn.Module, Tensor] = {}
    with hooked(layers, lambda layer, inputs: currents.update({layer: inputs[0]})):
        yield currents


def check_shape(found: Iterable[int], expected: Iterable[int], layer: nn.Module) -> None:
    """Refuse other time steps or image sizes than those that `layer` has parameters for."""
    if list(found) != list(expected):
        raise InputError(
            f"{type(layer).__name__} has parameters for {list(expected)}, and this input gives it {list(found)}. "
            "Use the image size and the number of frames that the model was trained with."
        )


def leaky_sums(x: Tensor, leak: float) -> Tensor:
    """y[t] = leak·y[t−1] + x[t] along the first axis, from y = 0."""
    return torch.stack(list(accumulate(x.unbind(), lambda total, step: step.add(total, alpha=leak))))
