"""A neuron and its backward pass, and the plain numbers that a kernel takes for them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from spikeproof.nn.step import Neuron

TRIANGLE, SIGMOID, ARCTAN, RECTANGLE, ASSG = range(5)
# In place of a surrogate: no spikes, but the membrane clipped to [0, threshold], as in a ReLU twin.
RAMP = 5
SHAPES = {"triangle": TRIANGLE, "sigmoid": SIGMOID, "arctan": ARCTAN, "rectangle": RECTANGLE, "assg": ASSG}


# The operators' last arguments. `start` is what the first step adds to its current.
ARGUMENTS = {
    **dict.fromkeys(("leak", "threshold", "start"), float),
    **dict.fromkeys(("hard_reset", "detach_reset", "detach_membrane"), bool),
    "surrogate": int,
    "setting": float,
}


class Dynamics(NamedTuple):
    neuron: Neuron  # The kernels run only a `plain` one.
    detach_reset: bool
    detach_membrane: bool
    surrogate: int
    setting: float  # the surrogate's width or sharpness; ω for ASSG

    def arguments(self) -> tuple:
        """In the order of `ARGUMENTS`."""
        neuron, backward = self.neuron, self[1:]
        assert neuron.plain
        numbers = neuron.leak, neuron.threshold, neuron.leak * neuron.initial
        return *map(float, numbers), neuron.hard_reset, *backward


def named(arguments: Sequence[Any]) -> dict[str, Any]:
    return dict(zip(ARGUMENTS, arguments, strict=True))
