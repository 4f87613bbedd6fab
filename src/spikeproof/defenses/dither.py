"""Random initial membranes, at inference too, so that an attacker cannot know which way a neuron rounds."""

from typing import ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn

from spikeproof.defenses.base import Defense
from spikeproof.defenses.variants import Variant, other_neurons, replace_neurons
from spikeproof.nn.neuron import LIF
from spikeproof.nn.random import RandomLayer
from spikeproof.records.settings import LARGEST


class DitheredLIF(Variant):
    """The first step's membrane gets uniform noise of ±spread·θ/2, drawn for each sample and neuron."""

    def __init__(self, plain: LIF, spread: float) -> None:
        super().__init__(plain)
        self.spread, self.stream = spread, RandomLayer()

    def jitter(self, current: Tensor) -> Tensor:
        # Drawn with the channels last, as the kernels read them.
        noise = torch.empty(current.movedim(min(1, current.ndim - 1), -1).shape, device=current.device)
        reach = self.spread * self.threshold / 2
        noise.uniform_(-reach, reach, generator=self.stream.next_generator(current.device))
        return noise.movedim(-1, min(1, current.ndim - 1))


class Dither(Defense):
    """Adds uniform noise to each neuron's first membrane, for each sample. The neuron stays in the fused
    kernel.
    """

    spread: float = Field(1.0, gt=0, le=LARGEST)
    """The noise lies within ±spread·θ/2."""

    conflicts: ClassVar[dict[str, str]] = other_neurons("dither")

    def modify(self, model: nn.Module) -> None:
        replace_neurons(model, "dither", lambda plain, _: DitheredLIF(plain, self.spread))
