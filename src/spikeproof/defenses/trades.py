"""TRADES (Zhang, Yu, Jiao, Xing, El Ghaoui and Jordan, ICML 2019)."""

from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar, Literal

import torch
from pydantic import Field
from torch import Tensor, nn

from spikeproof.attacks.threat import Threat
from spikeproof.defenses.at import InnerAttack
from spikeproof.defenses.base import Defense, Step
from spikeproof.defenses.randomized import other_attackers, unattacked_logits
from spikeproof.models.classifier import is_spiking
from spikeproof.records.settings import LARGEST

START_DEVIATION = 0.001


class Trades(Defense, InnerAttack):
    """The loss is CE(clean) + β·KL(p(clean) ‖ p(adversarial)), and the attack raises that KL divergence.

    With `loss = "per-step"` it is taken at each time step. The attack starts from Gaussian noise of deviation
    0.001, as in `yaodongyu/TRADES`. So little may flip no spike, so in a spiking network it starts anywhere
    within ε.
    """

    replayable_steps: ClassVar[bool] = True
    conflicts: ClassVar[Mapping[str, str]] = other_attackers("trades")

    steps: int = Field(10, ge=1, le=1000)
    random_start: Literal[True] = True  # the KL has no gradient at the clean input
    beta: float = Field(6.0, ge=0, le=LARGEST)
    """The weight β of the KL divergence."""

    def craft(self, step: Step) -> Tensor:
        clean = unattacked_logits(step)
        # The authors' faint start may flip no spike, and so leave a spiking network's KL without a gradient.
        threat = step.threat if is_spiking(step.model) else _FaintStart(**vars(step.threat))
        return self.attack(replace(step, threat=threat), lambda logits: divergence(step, clean, logits))

    def loss(self, step: Step, loss: Tensor) -> Tensor:
        clean = step.logits_on(step.clean)
        robust = step.task_loss(clean) + self.beta * divergence(step, clean, step.logits)
        return loss - step.task_loss(step.logits) + robust


def divergence(step: Step, clean: Tensor, adversarial: Tensor) -> Tensor:
    """The mean KL between two sets of [T, N, classes] logits, step by step if the recipe's loss is."""
    p, q = (
        (logits.flatten(0, 1) if step.per_step_loss else logits.mean(0)).log_softmax(1)
        for logits in (clean, adversarial)
    )
    return nn.functional.kl_div(q, p, reduction="batchmean", log_target=True)


class _FaintStart(Threat):
    def random_start(self, x: Tensor, generator: torch.Generator | None = None) -> Tensor:
        noise = torch.randn(x.shape, generator=generator, device=x.device, dtype=x.dtype)
        return self.project(x + START_DEVIATION * noise, x)
