"""What PNI, Adv-BNN, Learn2Perturb and TRADES share: each brings an inner attack of its own."""

from dataclasses import replace
from typing import Literal

import torch
from pydantic import Field
from torch import Tensor, nn

from spikeproof.defenses.at import OnAdversarialInputs
from spikeproof.defenses.base import Step
from spikeproof.errors import InputError
from spikeproof.nn.modes import evaluating, modules_of
from spikeproof.nn.random import seeded_draws
from spikeproof.records.settings import Number

WEIGHTED = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Linear)
ATTACKING_DEFENSES = ("at", "trades", "hire", "rat", "pni", "adv-bnn", "learn2perturb")


def other_attackers(name: str) -> dict[str, str]:
    """The `conflicts` of a defense that has an inner attack."""
    reason = "each crafts adversarial inputs of its own, and the second would start from the first one's"
    return {other: reason for other in ATTACKING_DEFENSES if other != name}


class HalfAdversarial(OnAdversarialInputs):
    """½ CE(clean) + ½ CE(adversarial) from `attack_from` on, with PGD-7 against the predicted label."""

    steps: int = Field(7, ge=1, le=1000)
    draws: Literal["fixed", "fresh"] = "fresh"
    clean_weight: float = Field(0.5, ge=0, lt=1)
    attack_from: Number = Field(0.0, ge=0, lt=1)
    """The fraction of the run that trains on clean inputs alone."""

    def craft(self, step: Step) -> Tensor:
        if step.progress < self.attack_from:
            return step.x
        return self.attack(replace(step, y=unattacked_logits(step).mean(0).argmax(1)))

    def loss(self, step: Step, loss: Tensor) -> Tensor:
        return loss if step.progress < self.attack_from else super().loss(step, loss)


@torch.no_grad()
def unattacked_logits(step: Step) -> Tensor:
    """[T, N, classes] on `step.x`, in eval mode and under the draw that the inner attack starts with."""
    with evaluating(step.model), seeded_draws(step.model, step.seed):
        return step.logits_on(step.x)


def weighted_layers(model: nn.Module, defense: str, kinds: tuple[type[nn.Module], ...]) -> list[nn.Module]:
    layers = modules_of(model, kinds)
    if not any(isinstance(layer, WEIGHTED) for layer in layers):
        raise InputError(
            f"{defense} adds noise to the weights of nn.Conv and nn.Linear layers, and "
            f"{type(model).__name__} has none. Build the model from those."
        )
    return layers
