"""How an attack's gradient gets from the loss to the input."""

from enum import StrEnum
from typing import NamedTuple

from spikeproof.errors import unknown
from spikeproof.nn.gradients import RULES, Rule, SpikeGradient, parse_gradient

OWN_GRADIENT = "model"


class Method(StrEnum):
    """A way to a gradient that takes more than one backward pass, or none."""

    CHOICE = "choice"
    ESTIMATE = "estimate"


# None stands for the backward pass that the model was built with.
Gradient = SpikeGradient | Method | None


def read_gradient(text: str | None) -> Gradient:
    """Read what `--gradient` takes."""
    if text is None or text == OWN_GRADIENT:
        return None
    if text in list(Method):
        return Method(text)
    if text.partition(":")[0] not in RULES:
        raise unknown("gradient", text, [OWN_GRADIENT, *RULES, *Method])
    return parse_gradient(text)


class Route(NamedTuple):
    gradient: Gradient = None
    straight_through: bool = False  # Gradients pass rounding, sampling and other flat steps.
    detach_reset: bool = False  # No gradient passes through a neuron's reset.

    @property
    def spike_gradient(self) -> SpikeGradient | None:
        """What takes the place of the spikes' own backward pass, if anything does."""
        return self.gradient if isinstance(self.gradient, SpikeGradient) else None

    @property
    def rule(self) -> Rule | None:
        return self.spike_gradient.rule if self.spike_gradient else None

    def sharpened(self, factor: float) -> "Route":
        return self._replace(gradient=self.spike_gradient.sharpened(factor)) if self.spike_gradient else self

    def __str__(self) -> str:
        extras = {"straight-through": self.straight_through, "reset detached": self.detach_reset}
        return ", ".join([str(self.gradient or OWN_GRADIENT), *(name for name, on in extras.items() if on)])


def read_route(text: str) -> Route:
    """The route that prints as `text`."""
    gradient, *extras = text.split(", ")
    return Route(read_gradient(gradient), "straight-through" in extras, "reset detached" in extras)
