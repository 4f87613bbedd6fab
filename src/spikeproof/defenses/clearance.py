"""A penalty on membranes near the threshold, where a small change of the input turns a spike."""

import torch
from pydantic import Field
from torch import Tensor, nn

from spikeproof.defenses.base import Defense, Step, require_spiking
from spikeproof.defenses.variants import neurons, recorded_currents
from spikeproof.records.settings import LARGEST


class Clearance(Defense):
    """Adds weight·mean(max(0, 1 − |u − θ| / width)) to the loss. It costs one more forward pass."""

    weight: float = Field(1.0, ge=0, le=LARGEST)
    """The penalty's weight."""
    width: float = Field(0.1, gt=0, le=LARGEST)
    """The distance from the threshold at which the penalty ends."""

    def modify(self, model: nn.Module) -> None:
        require_spiking(model, "clearance")

    def loss(self, step: Step, loss: Tensor) -> Tensor:
        layers = neurons(step.model).values()
        with recorded_currents(layers) as currents:
            step.logits_on(step.x)
        distances = (layer.trace(currents[layer]).distances for layer in layers)
        nearness = [(1 - distance.abs() / self.width).relu().mean() for distance in distances]
        return loss + self.weight * torch.stack(nearness).mean()
