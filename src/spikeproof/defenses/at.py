"""Adversarial training: one step from a random start (Wong et al., 2020), or PGD (Madry et al., 2018)."""

import warnings
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from dataclasses import replace
from typing import ClassVar, Literal

import torch
from pydantic import Field, PrivateAttr, field_validator
from torch import Tensor, nn

from spikeproof.attacks.pgd import perturb, training_step
from spikeproof.attacks.threat import Threat
from spikeproof.defenses.base import Defense, Descend, Preparation, Step, Traits
from spikeproof.defenses.latent import PushedStep, Pushes, finding_pushes, require_twin
from spikeproof.defenses.sparsity import SparseWeights
from spikeproof.errors import InputError
from spikeproof.nn.faster import FasterForms
from spikeproof.nn.gradients import GradientRun, SpikingLayer, parse_gradient, swapped_layers
from spikeproof.nn.modes import detached_resets, evaluating, frozen
from spikeproof.nn.random import seeded_draws
from spikeproof.records.settings import LARGEST, Number

EVAL_GRADIENT = (
    "Some neurons, such as those of SpikingJelly 0.0.0.0.14, have a surrogate gradient only in train mode: "
    "call .train() on them in forward()."
)


class InnerAttack(Traits):
    """The attack inside a training step. It sees the model in eval mode."""

    steps: int = Field(1, ge=1, le=1000)
    """The number of attack steps. One step is FGSM, and more are PGD."""
    eps: Number | None = Field(None, ge=0, le=LARGEST)
    """The attack's budget, in the input's units."""
    relative_eps: Number = Field(1.0, ge=0, le=LARGEST)
    """Without `eps`, the budget as a share of the recipe's ε."""
    step_size: Number | None = Field(None, gt=0, le=LARGEST)
    """The size of a step, in the input's units. The default is 2.5ε/steps, kept between ε/4 and 1.25ε."""
    relative_step: Number | None = Field(None, gt=0, le=LARGEST)
    """Without `step_size`, the size of a step as a share of the attack's ε."""
    random_start: bool = True
    """Whether the attack starts at a random point within its budget."""
    surrogate: str | None = None
    """The attack's spike gradient, such as `arctan:10`. The default is the network's own."""
    detach_reset: bool | None = None
    """Whether the attack's gradient leaves out the path through each neuron's reset."""
    draws: Literal["fixed", "fresh"] = "fixed"
    """Whether a randomized model is attacked on one draw, or on a fresh one at each step."""
    warmup: float = Field(0.0, ge=0, le=1)
    """The fraction of the run over which ε grows from zero."""

    @field_validator("surrogate")
    @classmethod
    def _known_gradient(cls, surrogate: str | None) -> str | None:
        return None if surrogate is None else str(parse_gradient(surrogate))

    def phase(self, step: Step) -> Hashable:
        return None if step.progress < self.warmup else "warm"

    def own_budgets(self) -> list[float]:
        return [] if self.eps is None else [self.eps]

    def check_threat(self, name: str, threat: Threat) -> None:
        """Every threat has an attack. That this hook is defined tells the recipe that its ε is needed."""

    def check_users_model(self, name: str, model: nn.Module, x: Tensor) -> None:
        if self.surrogate and not any(isinstance(layer, SpikingLayer) for layer in model.modules()):
            raise InputError(
                f"{name}.surrogate changes the gradient of spikes, and none were found in the model. Leave it out."
            )
        trained = {key: parameter for key, parameter in model.named_parameters() if parameter.requires_grad}
        leaves = [x.clone().requires_grad_(), *trained.values()]
        total = model(leaves[0]).sum()
        slopes = torch.autograd.grad(total, leaves, allow_unused=True) if total.requires_grad else (None,)
        if slopes[0] is None:
            raise InputError(
                f"{name} attacks in eval mode, where the model gives no input gradient. {EVAL_GRADIENT}"
            )
        if cut_off := [key for key, slope in zip(trained, slopes[1:], strict=True) if slope is None]:
            warnings.warn(
                f"{name} attacks in eval mode, where no gradient reaches {cut_off[0]}. {EVAL_GRADIENT}",
                stacklevel=2,
            )

    def attack(self, step: Step, loss: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        """Inputs near `step.x` that raise `loss` of the [T, N, classes] logits, by default the task loss."""
        loss = loss or step.task_loss
        eps = self.relative_eps * step.threat.eps if self.eps is None else self.eps
        step_size = self.step_size or eps * (self.relative_step or training_step(self.steps))
        ramp = self._ramp(step)
        gradients = GradientRun(parse_gradient(self.surrogate)) if self.surrogate else None

        def loss_at(x: Tensor) -> Tensor:
            if gradients:
                gradients.begin_pass()
            return loss(step.logits_on(x))

        with ExitStack() as stack:
            stack.enter_context(evaluating(step.model))
            stack.enter_context(frozen(step.model))
            stack.enter_context(FasterForms().allowed())
            stack.enter_context(seeded_draws(step.model, step.seed, hold=self.draws == "fixed"))
            if self.detach_reset:
                stack.enter_context(detached_resets(step.model))
            if gradients:
                stack.enter_context(swapped_layers(step.model, gradients))
            return perturb(
                loss_at,
                step.x,
                replace(step.threat, eps=eps * ramp),
                steps=self.steps,
                step_size=step_size * ramp,
                random_start=self.random_start,
                generator=step.generator,
            )

    def _ramp(self, step: Step) -> float:
        return min(1.0, step.progress / self.warmup) if self.warmup else 1.0


class OnAdversarialInputs(Defense, InnerAttack):
    clean_weight: float = Field(0.0, ge=0, lt=1)
    """The share of the loss that comes from the clean inputs."""

    def craft(self, step: Step) -> Tensor:
        return self.attack(step)

    def loss(self, step: Step, loss: Tensor) -> Tensor:
        if not self.clean_weight:
            return loss
        clean = step.task_loss(step.logits_on(step.clean))
        return loss + self.clean_weight * (clean - step.task_loss(step.logits))


class AdversarialTraining(SparseWeights, OnAdversarialInputs):
    """Replaces each batch by adversarial inputs, which are made with the model in eval mode."""

    latent: Number | None = Field(None, gt=0, le=1)
    """Train a ReLU twin against the worst rounding of its conversion: move each activation's input this far in
    the direction that raises the loss. It grows with ε over the warm-up.
    """

    replayable_steps: ClassVar[bool] = True

    _pushes: dict[int, Pushes] = PrivateAttr(default_factory=dict)

    def prepare(self, model: nn.Module, preparation: Preparation) -> None:
        if self.latent:
            require_twin(model)

    def craft(self, step: Step) -> Tensor:
        if not self.latent:
            return self.attack(step)
        with finding_pushes(step.model, self.latent * self._ramp(step)) as self._pushes[step.seed]:
            return self.attack(step)

    def update(self, step: Step, descend: Descend) -> None:
        pushes, self._pushes = self._pushes, {}
        descend(PushedStep.of(step, pushes=pushes) if pushes else step)
