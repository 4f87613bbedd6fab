"""What an architecture is built from: the data's shape, the width, and the kind of activation."""

import math
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator
from torch import nn

from spikeproof.errors import InputError
from spikeproof.nn.neuron import LIF
from spikeproof.records.settings import LARGEST, Settings


class NeuronSettings(Settings):
    """The arguments of `spikeproof.nn.LIF`."""

    tau: float | Literal["none"] = 1.1
    """The membrane's time constant τ, at least 1. The leak factor is λ = 1 − 1/τ, and `"none"` means no leak.
    """
    threshold: float = Field(default=1.0, le=LARGEST)
    """The threshold θ."""
    reset: Literal["soft", "hard"] = "soft"
    """A soft reset subtracts θ from the membrane, and a hard one sets it to zero."""
    initial: float = Field(default=0.0, ge=-LARGEST, le=LARGEST)
    """The membrane before the first step. It leaks like any other."""
    surrogate: str = "triangle:1"
    """The spike gradient that the network trains with."""
    detach_reset: bool = False
    """Pass no gradient through the reset."""
    detach_membrane: bool = False
    """Pass no gradient through time."""
    several_spikes: bool | None = None
    """Fire once for each θ that the membrane holds, and not just once in a step."""

    @field_validator("tau", mode="before")
    @classmethod
    def _spell_no_leak(cls, tau: Any) -> Any:
        return "none" if tau is None or tau == math.inf else tau

    def arguments(self) -> dict[str, Any]:
        return {**self.model_dump(exclude_none=True), "tau": None if self.tau == "none" else self.tau}


class ModelSettings(Settings):
    width: float = Field(1.0, gt=0, le=16)
    """Multiplies every number of channels."""
    steps: int = Field(4, ge=1, le=1024)
    """The number of time steps, T. Event data has one step per frame."""
    copies: list[Annotated[int, Field(ge=1, le=16)]] | None = None
    """For each convolution of a spiking network with a ReLU twin, how many neurons stand for one of the twin's.
    Conversion staggers their thresholds, so that k of them round k times as finely.
    """
    encoder: Literal["direct", "rate"] = "direct"
    """`direct` repeats the image at each step. `rate` draws spikes from its pixels, which makes the model
    randomized.
    """
    activation: Literal["relu", "clipped"] = "relu"
    """The activation of a ReLU network. `clipped` limits it to [0, 1]."""
    neuron: NeuronSettings = NeuronSettings()
    """The neuron of a spiking network. The defaults are the STOD paper's."""


@dataclass(frozen=True)
class Blueprint:
    name: str
    shape: tuple[int, ...]  # of one sample at one step
    classes: int
    spiking: bool
    settings: ModelSettings

    def channels(self, at_full_width: int) -> int:
        return max(1, round(at_full_width * self.settings.width))

    def copies(self, convolutions: int) -> list[int]:
        copies = [1] * convolutions if self.settings.copies is None else self.settings.copies
        if len(copies) != convolutions:
            raise InputError(
                f"{self.name} has {convolutions} convolutions, and copies has {len(copies)} numbers."
            )
        return copies

    def activation(self) -> nn.Module:
        """A neuron in a spiking network, and a ReLU, plain or clipped to [0, 1], in its twin."""
        if self.spiking:
            return LIF(**self.settings.neuron.arguments())
        return nn.ReLU() if self.settings.activation == "relu" else nn.Hardtanh(0.0, 1.0)

    def size_after_halving(self, times: int) -> tuple[int, int]:
        _, height, width = self.shape
        if min(height, width) < 2**times:
            raise InputError(
                f"{self.name} halves its input {times} times, so it needs at least {2**times}×{2**times} "
                f"pixels, and the data has {height}×{width}. Use a shallower model or larger images."
            )
        return height >> times, width >> times
