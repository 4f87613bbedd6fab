"""Updates in which small weights take small steps.

An interval grows with the sum of its weights' absolute values. Adam moves every weight by about the learning
rate, so the many that should be zero jitter around it, and their sum can swamp the few that matter.
"""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

# This is added to each weight's share of its neuron's mean, so that a weight of zero can come back.
LEAST_SHARE = 0.02


def with_proportional_steps(optimizer: Optimizer) -> Optimizer:
    """Scale each weight's step by the root of its size, as a share of the mean size of its neuron's weights.

    That is much like Powerpropagation (Schwarz et al., 2021), but leaves the model's parameters as they are.
    """
    before: dict[Tensor, Tensor] = {}

    def remember(*_: Any) -> None:
        before.update({weight: weight.detach().clone() for weight in optimizer.param_groups[0]["params"]})

    @torch.no_grad()
    def rescale(*_: Any) -> None:
        for weight, old in before.items():
            size = old.abs()
            mean = size.mean(tuple(range(1, size.ndim)), keepdim=True).add_(1e-9)
            weight.copy_(old.lerp_(weight, size.div_(mean).add_(LEAST_SHARE).sqrt_()))

    optimizer.register_step_pre_hook(remember)
    optimizer.register_step_post_hook(rescale)
    return optimizer
