"""SNN-RAT: adversarial training with weights kept near orthogonal (Ding et al., 2022)."""

from typing import Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn

from spikeproof import seeds
from spikeproof.defenses.at import InnerAttack
from spikeproof.defenses.base import Defense, Step
from spikeproof.defenses.companion import already_perturbed, authors_attack
from spikeproof.models.spiking_wrn import Mixture
from spikeproof.records.settings import LARGEST, Number

# Of a linear layer with this many rows or more, each step moves only this share.
MANY_ROWS, ROW_SHARE = 200, 0.3


class RegularizedAdversarialTraining(Defense, InnerAttack):
    """Trains on its own FGSM inputs, or on those of `at`, and keeps the weights near orthogonal.

    After each update, every convolution's and linear layer's weights take the step W ← (1 + β)·W − β·W·Wᵀ·W.
    A linear layer of 200 rows or more moves a random 30% of them. In `spiking-wrn16`, each block's two shares
    are then projected onto the simplex.
    """

    relative_eps: Number = Field(0.25, ge=0, le=LARGEST)
    random_start: bool = False
    beta: float = Field(0.001, ge=0, le=0.1)
    """The step's size β. It is unchecked for VGG-11: `putshua/SNN-RAT` defaults to 0.0005, and names 0.004
    for WRN-16.
    """
    bptr_share: float = Field(0.0, ge=0, le=1)
    """The share of batches that are attacked through firing rates. The authors' code does not mix gradients.
    """

    recipe_defaults: ClassVar[dict[str, Any]] = {"weight_decay": 0.0, "at": authors_attack(0.25)}

    def craft(self, step: Step) -> Tensor:
        if already_perturbed(step):
            return step.x
        through_rates = torch.rand((), generator=seeds.generator(step.seed, "rat")) < self.bptr_share
        return (self.model_copy(update={"surrogate": "bptr"}) if through_rates else self).attack(step)

    def after_update(self, step: Step) -> None:
        # Not the step's own generator: every rank must choose the same rows.
        generator = seeds.generator("rat", step.progress)
        for layer in step.model.modules():
            if isinstance(layer, Mixture):
                layer.shares.copy_(onto_simplex(layer.shares))
            elif isinstance(layer, nn.Conv2d | nn.Linear) and layer.weight.requires_grad:
                rows = _rows_to_move(layer, generator)
                layer.weight[rows] = retract(layer.weight[rows], self.beta)


def retract(weight: Tensor, beta: float) -> Tensor:
    """(1 + β)·W − β·W·Wᵀ·W, with W as outputs × rest. It moves each nonzero singular value toward 1."""
    matrix = weight.flatten(1)
    return ((1 + beta) * matrix - beta * torch.linalg.multi_dot([matrix, matrix.T, matrix])).reshape(
        weight.shape
    )


def onto_simplex(pair: Tensor) -> Tensor:
    """The nearest two numbers that are not negative and sum to 1."""
    return ((pair - pair.flip(0) + 1) / 2).clamp(0, 1)


def _rows_to_move(layer: nn.Conv2d | nn.Linear, generator: torch.Generator) -> Tensor | slice:
    rows = len(layer.weight)
    if isinstance(layer, nn.Conv2d) or rows < MANY_ROWS:
        return slice(None)
    return torch.randperm(rows, generator=generator)[: int(rows * ROW_SHARE)]
