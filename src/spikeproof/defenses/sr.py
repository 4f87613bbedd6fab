"""Sparsity regularization of the input gradient (Liu et al., 2024)."""

from dataclasses import replace
from typing import Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor

from spikeproof.defenses.base import Defense, Descend, Step
from spikeproof.defenses.companion import authors_attack
from spikeproof.nn.random import seeded_draws
from spikeproof.records.settings import LARGEST, Number


class SparsityRegularization(Defense):
    """Adds weight·mean(((f(x + h·d) − f(x)) / h)²), with d = sign(∇f). That is about ‖∇f‖₁².

    f is the true class's probability against the best wrong class at x. Beside `at`, x is the adversarial
    input. A randomized model uses one draw for both passes. The weight and the attack's five steps could not
    be checked against `putshua/gradient_reg_defense`.
    """

    weight: float = Field(0.002, ge=0, le=LARGEST)
    """The penalty's weight."""
    h: Number = Field(0.01, gt=0, le=LARGEST)
    """The length of the finite difference. x + h·d is not clipped."""

    recipe_defaults: ClassVar[dict[str, Any]] = {"at": authors_attack(0.25, steps=5, random_start=True)}

    def update(self, step: Step, descend: Descend) -> None:
        x = step.x if step.x.requires_grad else step.x.detach().requires_grad_()
        # Both passes of a randomized model share one draw, or their difference would measure the noise.
        with seeded_draws(step.model, step.seed, hold=True):
            descend(replace(step, x=x))

    def loss(self, step: Step, loss: Tensor) -> Tensor:
        logits = step.logits.mean(0)
        rival = logits.detach().scatter(1, step.y[:, None], -torch.inf).argmax(1)
        here = _confidence(logits, step.y, rival)
        (slope,) = torch.autograd.grad(here.sum(), step.x, retain_graph=True)
        there = _confidence(step.logits_on(step.x.detach() + self.h * slope.sign()).mean(0), step.y, rival)
        return loss + self.weight * ((there - here) / self.h).square().mean()


def _confidence(logits: Tensor, y: Tensor, rival: Tensor) -> Tensor:
    """σ(z_y − z_j) for [N, classes] logits."""
    return torch.sigmoid(logits.gather(1, y[:, None]) - logits.gather(1, rival[:, None]))
