"""The table of conditions."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Generator, Tensor

from spikeproof import seeds
from spikeproof.conditions import sensor
from spikeproof.conditions.faults import OF_NEURONS, OF_WEIGHTS, Faults
from spikeproof.errors import InputError, look_up
from spikeproof.records.input import InputSpec
from spikeproof.records.settings import parse_fraction


@dataclass(frozen=True)
class Condition:
    """It either `disturbs` the inputs, or its strength is that of these `faults`."""

    unit: str
    strengths: tuple[float, ...]
    headline: float
    disturbs: Callable[[Tensor, Tensor, sensor.Sensor, int, Generator], Tensor] | None = None
    of_events: bool = False
    faults: tuple[str, ...] = ()
    strongest: float = 1.0

    @property
    def in_weights(self) -> bool:
        return bool(set(self.faults) & set(OF_WEIGHTS))

    @property
    def in_neurons(self) -> bool:
        return bool(set(self.faults) & set(OF_NEURONS))

    def misfit(self, spec: InputSpec) -> str | None:
        """Why it does not apply to such inputs, if it does not."""
        if self.disturbs is None or self.of_events == sensor.counts_events(spec):
            return None
        return (
            "The inputs are not counts of events." if self.of_events else "The inputs are counts of events."
        )


_RELATIVE = (0.05, 0.1, 0.2, 0.4)
_RARE = (0.001, 0.003, 0.01, 0.03)

# Inputs are disturbed in this order, so that only real events are dropped and a hot pixel hides the rest.
CONDITIONS = {
    "gaussian-noise": Condition(
        "σ as a share of the range", (0.02, 0.05, 0.1, 0.2), 0.1, sensor.gaussian_noise
    ),
    "dropped-events": Condition("Share of events", (0.1, 0.25, 0.5, 0.75), 0.25, sensor.dropped_events, True),
    "background": Condition(
        "Background events per real event", (0.1, 0.3, 1, 3), 1, sensor.background, True, strongest=100
    ),
    "hot-pixels": Condition("Share of pixels", _RARE, 0.003, sensor.hot_pixels, True),
    "weight-noise": Condition("σ as a share of each weight", _RELATIVE, 0.1, faults=("weights",)),
    "bit-flips": Condition("Share of the weights' bits", (0.0001, 0.001, 0.01), 0.001, faults=("bits",)),
    "threshold-mismatch": Condition(
        "σ as a share of each threshold", _RELATIVE[1:], 0.1, faults=("thresholds",)
    ),
    "mismatch": Condition(
        "σ of weights, thresholds and τ",
        _RELATIVE[:3],
        0.1,
        faults=("weights", "thresholds", "time_constants"),
    ),
    "dead-neurons": Condition(
        "Share of neurons that never fire", (0.01, 0.05, 0.1, 0.3), 0.05, faults=("dead",)
    ),
    "stuck-neurons": Condition("Share of neurons that always fire", _RARE[1:], 0.01, faults=("stuck",)),
}


def parse_condition(text: str) -> tuple[str, list[float]]:
    """Read "background" or "background=0.5,1". The strengths are those that it gives."""
    name, equals, listed = (part.strip() for part in text.partition("="))
    name = name.replace("_", "-")
    strongest = look_up("condition", name, CONDITIONS).strongest
    strengths = [parse_fraction(part) for part in listed.split(",")] if equals else []
    if not all(0 < strength <= strongest for strength in strengths):
        raise InputError(
            f"The strengths of {name} are {listed}. Give numbers above 0 and up to {strongest:g}, as in "
            f"{name}={CONDITIONS[name].headline:g}."
        )
    return name, strengths


def faults_of(strengths: Mapping[str, float], seed: int) -> Faults:
    """One chip under all of these conditions. Two sources of noise in one number add in quadrature."""
    sizes: dict[str, float] = {}
    for name, strength in strengths.items():
        for fault in CONDITIONS[name].faults:
            sizes[fault] = math.hypot(sizes.get(fault, 0.0), strength)
    return Faults(seed, **sizes)


def disturbed(
    x: Tensor, strengths: Mapping[str, Tensor | float], source: sensor.Sensor, seed: int, generator: Generator
) -> Tensor:
    """x as the sensor of this `seed` gives it under these conditions. A strength may be one for each sample."""
    for name, condition in CONDITIONS.items():
        if condition.disturbs and name in strengths:
            strength = torch.as_tensor(strengths[name]).to(x).view(-1, *[1] * (x.ndim - 1))
            x = condition.disturbs(x, strength, source, seeds.derive(seed, name), generator)
    return x
