"""A neuron and its backward pass, as the plain numbers that a kernel takes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

TRIANGLE, SIGMOID, ARCTAN, RECTANGLE, ASSG = range(5)
# In place of a surrogate: no spikes, but the membrane clipped to [0, threshold], as in a ReLU twin.
RAMP = 5
SHAPES = {"triangle": TRIANGLE, "sigmoid": SIGMOID, "arctan": ARCTAN, "rectangle": RECTANGLE, "assg": ASSG}


class Dynamics(NamedTuple):
    """The operators' last arguments."""

    leak: float
    threshold: float
    start: float  # what the first step adds to its current
    hard_reset: bool
    detach_reset: bool
    detach_membrane: bool
    surrogate: int
    setting: float  # the surrogate's width or sharpness; ω for ASSG


def named(arguments: Sequence[Any]) -> dict[str, Any]:
    return dict(zip(Dynamics._fields, arguments, strict=True))
