"""Few and large weights, which both ibp and at may ask for: a small change of the input then turns few spikes."""

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.optim import Optimizer

from spikeproof.defenses.base import Defense, MakeOptimizer, Step
from spikeproof.graph.bounds.proportional import with_proportional_steps
from spikeproof.records.settings import LARGEST


class SparseWeights(Defense):
    # None is left out of a recipe, so a run that sets none of these has the name that a stored study knows it by.
    l1: float | None = Field(None, ge=0, le=LARGEST)
    """The weight of a penalty on the weights' absolute values."""
    proportional: bool | None = None
    """Whether the hidden layers' small weights take small steps."""
    decay: float | None = Field(None, ge=0, le=10)
    """A further weight decay, for the hidden layers alone. Behind batch norm it keeps their steps from dwindling.
    In a long run, the weights of a neuron that gets no gradient fade away.
    """

    def optimizers(self, model: nn.Module, make: MakeOptimizer) -> list[Optimizer]:
        hidden = [weight for weight in _weights(model)[:-1] if weight.is_leaf and weight.requires_grad]
        if not hidden or not (self.proportional or self.decay):
            return []
        optimizer = with_proportional_steps(make(hidden)) if self.proportional else make(hidden)
        return [_with_decay(optimizer, self.decay) if self.decay else optimizer]

    def loss(self, step: Step, loss: Tensor) -> Tensor:
        loss = super().loss(step, loss)
        if not self.l1:
            return loss
        return loss + self.l1 * sum(weight.abs().sum() for weight in _weights(step.model))


def _with_decay(optimizer: Optimizer, decay: float) -> Optimizer:
    """It follows the step, since a proportional step would scale the optimizer's own decay too."""

    @torch.no_grad()
    def shrink(*_: object) -> None:
        (group,) = optimizer.param_groups
        for weight in group["params"]:
            weight.mul_(1 - group["lr"] * decay)

    optimizer.register_step_post_hook(shrink)
    return optimizer


def _weights(model: nn.Module) -> list[Tensor]:
    layers = (layer for layer in model.modules() if isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Linear))
    return [*dict.fromkeys(layer.weight for layer in layers)]
