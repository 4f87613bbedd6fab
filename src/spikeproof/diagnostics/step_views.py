"""Each time step's input and its part of the input's gradient: the STOD paper's Figure 4."""

import torch
from torch import Tensor, nn

from spikeproof.defenses.base import cross_entropy
from spikeproof.diagnostics.collinearity import by_step
from spikeproof.models.classifier import Classifier, step_logits
from spikeproof.nn.random import fixed_draws
from spikeproof.records.diagnosis import StepViews


def step_views(model: nn.Module, x: Tensor, y: Tensor, per_step_loss: bool, seed: int) -> StepViews:
    with torch.no_grad(), fixed_draws(model, seed, "diagnosis", device=x.device):
        inputs = _stem_inputs(model, x)
    with fixed_draws(model, seed, "diagnosis", device=x.device):
        gradients = input_components(model, x, y, per_step_loss)
    arrays = (x, y, inputs.transpose(0, 1), gradients.transpose(0, 1))
    return StepViews(*(array.cpu().numpy() for array in arrays))


def input_components(model: nn.Module, x: Tensor, y: Tensor, per_step_loss: bool) -> Tensor:
    """(∂L/∂z[t])·∂z[t]/∂x of each sample's own loss, [T, *x.shape]. They sum to the gradient."""
    x = x.detach().requires_grad_()
    logits = step_logits(model, x)
    slopes = torch.autograd.grad(cross_entropy(logits, y, per_step_loss) * len(x), logits)
    return by_step([logits], slopes, [x])[0].unflatten(1, x.shape)


def _stem_inputs(model: nn.Module, x: Tensor) -> Tensor:
    if not isinstance(model, Classifier):
        return x.new_zeros(0, *x.shape)
    return model.output_of(model.positions[model.positions.index("stem") - 1], x)
