"""Training a ReLU twin with noise as large as the rounding that spikes will bring."""

from typing import Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn

from spikeproof.defenses.base import Defense
from spikeproof.errors import InputError
from spikeproof.records.settings import LARGEST


class NoisyRate(nn.Hardtanh):
    """A ReLU clipped to [0, 1]. In training, uniform noise of ±1/(2·levels) is added before the clip."""

    def __init__(self, levels: float) -> None:
        super().__init__(0.0, 1.0)
        self.levels = levels

    def forward(self, x: Tensor) -> Tensor:
        if self.training:
            x = x + torch.empty_like(x).uniform_(-0.5 / self.levels, 0.5 / self.levels)
        return super().forward(x)


class Rounding(Defense):
    """In training, adds noise of ±1/(2·levels) before each clipped ReLU."""

    levels: float = Field(4.0, ge=1 / LARGEST, le=LARGEST)
    """The number of time steps to prepare for."""

    replayable_steps: ClassVar[bool] = True
    recipe_defaults: ClassVar[dict[str, Any]] = {"activation": "clipped"}

    def modify(self, model: nn.Module) -> None:
        clipped = [name for name, layer in model.named_modules() if isinstance(layer, nn.Hardtanh)]
        if not clipped:
            raise InputError(
                "rounding prepares a ReLU twin for conversion, and this model has no clipped ReLU. "
                'Use a model such as convnet, with activation = "clipped".'
            )
        for name in clipped:
            model.set_submodule(name, NoisyRate(self.levels))
