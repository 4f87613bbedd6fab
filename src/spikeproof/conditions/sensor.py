"""Noise in a batch of inputs [N, ...], which has the standard order of axes.

A `strength` is one number, or one for each sample. What belongs to the sensor itself, such as which of its pixels
are hot, follows from `seed` alone, and the rest from `generator`.
"""

from dataclasses import dataclass

import torch
from torch import Generator, Tensor

from spikeproof import seeds
from spikeproof.records.input import InputSpec

# The standard deviation of the logarithm of a pixel's noise rate, as in v2e's noisy sensor.
RATE_SPREAD_IN_DECADES = 0.1


@dataclass(frozen=True)
class Sensor:
    """`low` and `high` broadcast against a sample. `mean` and `peak` are those of the recorded values."""

    spec: InputSpec
    low: Tensor
    high: Tensor
    span: Tensor
    mean: float
    peak: float

    @classmethod
    def of(cls, spec: InputSpec, x: Tensor) -> "Sensor":
        """Where the range has no end, the samples x show how far it reaches."""
        ends = torch.tensor(spec.channel_ranges or [spec.range], dtype=torch.float32).to(x.device)
        low, high = (end.view(-1, *[1] * (len(spec.shape) - 1 - spec.channel_axis)) for end in ends.unbind(1))
        span = high.where(high.isfinite(), x.max()) - low.where(low.isfinite(), x.min())
        return cls(spec, low, high, span, float(x.mean()), float(x.max()))

    def pixels(self, x: Tensor) -> torch.Size:
        """The shape of one frame."""
        return x.shape[1 + self.spec.timed :]


def counts_events(spec: InputSpec) -> bool:
    return spec.units == "events" and spec.range[0] >= 0


def gaussian_noise(x: Tensor, strength: Tensor, sensor: Sensor, seed: int, generator: Generator) -> Tensor:
    noise = torch.randn(x.shape, generator=generator, device=x.device)
    return (x + strength * sensor.span * noise).clamp(sensor.low, sensor.high)


def background(x: Tensor, strength: Tensor, sensor: Sensor, seed: int, generator: Generator) -> Tensor:
    """Poisson events, at a rate that does not depend on what the sensor sees."""
    spread = 10 ** (RATE_SPREAD_IN_DECADES * torch.randn(sensor.pixels(x), generator=seeds.generator(seed)))
    rates = strength * sensor.mean * (spread / spread.mean()).to(x.device)
    return (x + torch.poisson(rates.expand(x.shape), generator)).minimum(sensor.high)


def hot_pixels(x: Tensor, strength: Tensor, sensor: Sensor, seed: int, generator: Generator) -> Tensor:
    """A hot pixel has the data's highest count in every frame."""
    lots = torch.rand(sensor.pixels(x), generator=seeds.generator(seed)).to(x.device)
    return x.where(lots >= strength, sensor.peak)


def dropped_events(x: Tensor, strength: Tensor, sensor: Sensor, seed: int, generator: Generator) -> Tensor:
    kept, held = x.clone(), x > 0
    kept[held] = torch.binomial(x[held], (1 - strength).expand(x.shape)[held], generator)
    return kept
