"""Few and large weights, which both ibp and at may ask for: a small change of the input then turns few spikes."""

from pydantic import Field
from torch import Tensor, nn
from torch.optim import Optimizer

from spikeproof.defenses.base import Defense, MakeOptimizer, Step
from spikeproof.graph.bounds.proportional import with_proportional_steps
from spikeproof.records.settings import LARGEST


class SparseWeights(Defense):
    # None is left out of a recipe, so a run that sets neither has the name that a stored study knows it by.
    l1: float | None = Field(None, ge=0, le=LARGEST)
    """The weight of a penalty on the weights' absolute values."""
    proportional: bool | None = None
    """Whether the hidden layers' small weights take small steps."""

    def optimizers(self, model: nn.Module, make: MakeOptimizer) -> list[Optimizer]:
        hidden = [weight for weight in _weights(model)[:-1] if weight.is_leaf and weight.requires_grad]
        return [with_proportional_steps(make(hidden))] if self.proportional and hidden else []

    def loss(self, step: Step, loss: Tensor) -> Tensor:
        loss = super().loss(step, loss)
        if not self.l1:
            return loss
        return loss + self.l1 * sum(weight.abs().sum() for weight in _weights(step.model))


def _weights(model: nn.Module) -> list[Tensor]:
    layers = (layer for layer in model.modules() if isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Linear))
    return [*dict.fromkeys(layer.weight for layer in layers)]
