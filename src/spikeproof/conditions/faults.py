"""The faults of one simulated chip. They are frozen: every sample and every time step meets the same ones."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from spikeproof import seeds
from spikeproof.nn.step import Number

# Float weights are taken to be stored in this many bits, with one scale for a layer.
FLOAT_BITS = 8
# Mismatch leaves a threshold or a time constant at least this share of its value.
LEAST_SHARE = 0.05
OF_WEIGHTS, OF_NEURONS = ("weights", "bits"), ("thresholds", "time_constants", "dead", "stuck")


@dataclass(frozen=True)
class Faults:
    """`weights`, `thresholds` and `time_constants` are relative standard deviations, and the others chances.

    A draw depends on the seed and the layer's name, so a stronger fault is the same one, further along.
    """

    seed: int
    weights: float = 0.0
    bits: float = 0.0
    thresholds: float = 0.0
    time_constants: float = 0.0
    dead: float = 0.0
    stuck: float = 0.0
    _drawn: dict[tuple, Tensor] = field(default_factory=dict, init=False, repr=False, compare=False)

    @property
    def in_weights(self) -> bool:
        return any(getattr(self, name) for name in OF_WEIGHTS)

    @property
    def in_neurons(self) -> bool:
        return any(getattr(self, name) for name in OF_NEURONS)

    def weight(self, name: str, weight: Tensor, width: int | None) -> Tensor:
        """`width` is the number of bits of whole weights, and None for floats."""
        if self.bits:
            weight = weight + self._flips(name, weight.detach(), width)
        if self.weights:
            weight = weight * (1 + self.weights * self._draw(name, "weights", weight.shape, weight))
        return weight

    def threshold(self, name: str, threshold: Number, shape: Sequence[int], like: Tensor) -> Number:
        return threshold * self._factor(name, "thresholds", shape, like) if self.thresholds else threshold

    def leak(self, name: str, leak: Number, shape: Sequence[int], like: Tensor) -> Number:
        """λ = 1 − 1/τ, with mismatch in τ. A neuron that does not leak stays so."""
        if not self.time_constants or (not isinstance(leak, Tensor) and leak == 1):
            return leak
        lowest = torch.as_tensor(leak).to(like).clamp(max=0)
        return (1 - (1 - leak) / self._factor(name, "time_constants", shape, like)).maximum(lowest)

    def spikes(self, name: str, spikes: Tensor) -> Tensor:
        """spikes: [T, N, ...]. A dead neuron sends none, and a stuck one sends one at every step."""
        if not (self.dead or self.stuck):
            return spikes
        lots = self._draw(name, "lots", spikes.shape[2:], spikes, uniform=True)
        return (spikes * (lots >= self.dead)).where(1 - lots > self.stuck, 1.0)

    def _flips(self, name: str, weight: Tensor, width: int | None) -> Tensor:
        """What flipped bits add to weights in two's complement. The rounding itself is left out."""
        bits = width or FLOAT_BITS
        unit = 1.0 if width else (weight.abs().max() / (2 ** (bits - 1) - 1)).clamp(min=1e-30)
        whole, change = (weight / unit).round().long(), torch.zeros_like(weight)
        generator = seeds.generator(self.seed, name, "bits", device=weight.device)
        for bit in range(bits):
            flipped = torch.rand(weight.shape, generator=generator, device=weight.device) < self.bits
            worth = -(2**bit) if bit == bits - 1 else 2**bit
            change += flipped * (worth * (1 - 2 * ((whole >> bit) & 1)))
        return change * unit

    def _factor(self, name: str, kind: str, shape: Sequence[int], like: Tensor) -> Tensor:
        return (1 + getattr(self, kind) * self._draw(name, kind, shape, like)).clamp(min=LEAST_SHARE)

    def _draw(
        self, name: str, kind: str, shape: Sequence[int], like: Tensor, uniform: bool = False
    ) -> Tensor:
        if (key := (name, kind, tuple(shape))) not in self._drawn:
            generator = seeds.generator(self.seed, *key, device=like.device)
            draw = torch.rand if uniform else torch.randn
            self._drawn[key] = draw(tuple(shape), generator=generator, device=like.device)
        return self._drawn[key] if uniform else self._drawn[key].to(like.dtype)


def whole_width(weights: Iterable[Tensor], declared: int | None = None) -> int | None:
    """The bits that hold these weights, and at least those `declared`. None unless all are whole numbers."""
    largest = 0
    for weight in (each.detach() for each in weights):
        if not torch.equal(weight, weight.round()):
            return None
        largest = max(largest, int(weight.max()), -int(weight.min()) - 1)
    return max(largest.bit_length() + 1, declared or 2)
