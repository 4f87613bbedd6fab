"""The dynamic LIF neuron, trained to keep its membrane stable under perturbation (Ding et al., 2024)."""

from functools import cached_property
from typing import Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn

from spikeproof.defenses.base import Defense, Descend, Step
from spikeproof.defenses.companion import already_perturbed, authors_attack
from spikeproof.defenses.variants import (
    Variant,
    check_shape,
    leaky_sums,
    neurons,
    other_neurons,
    recorded_currents,
    replace_neurons,
)
from spikeproof.nn.neuron import LIF
from spikeproof.records.settings import LARGEST, Number


class DynamicLIF(Variant):
    """The current of step t reaches the membrane as a[t]·I[t], with one learned a per step."""

    def __init__(self, plain: LIF, shape: torch.Size) -> None:
        super().__init__(plain)
        self.gains = nn.Parameter(torch.ones(shape[0]))

    def drive(self, currents: Tensor) -> Tensor:
        check_shape(currents.shape[:1], self.gains.shape, self)
        return currents * self.gains.view(-1, *[1] * (currents.ndim - 1))


def membrane_perturbation(clean: Tensor, perturbed: Tensor, leak: float) -> Tensor:
    """MS-MPPD: the mean of e², with e[t] = λ·e[t−1] + I[t] − Ĩ[t] and no reset. Currents are [T, N, ...]."""
    return leaky_sums(clean.detach().float() - perturbed.float(), leak).square().mean()


class Dlif(Defense):
    """The neuron is u[t] = λ·u[t−1]·(1 − s[t−1]) + a[t]·I[t], with one learned gain a for each layer and
    step.

    The loss mixes the clean and a perturbed batch. It adds the mean of e² at the last spiking layer (MPPD),
    where e[t] = λ·e[t−1] + I[t] − Ĩ[t] and the clean current I gets no gradient.

    The training modes of `DingJianhao/stable-snn` are `dlif` with `noise = 0`, `dlif`, `dlif,at`, and
    `dlif,rat` with `rat.relative_eps = 0.5`. Their FGSM first adds noise of deviation 0.001, and ours does
    not.
    """

    noise: Number = Field(8 / 255, ge=0, le=LARGEST)
    """The deviation of the Gaussian perturbation, which is not clipped. Beside `at` or `rat`, their inputs
    replace it.
    """
    clean_weight: float = Field(0.5, ge=0, le=1)
    """The clean batch's share of the cross-entropy."""
    mppd: float = Field(1.0, ge=0, le=LARGEST)
    """The weight of the mean of e²."""

    recipe_defaults: ClassVar[dict[str, Any]] = {
        "neuron": {"tau": 100.0, "reset": "hard"},
        "at": authors_attack(0.5),
    }
    conflicts: ClassVar[dict[str, str]] = other_neurons("dlif")

    def modify(self, model: nn.Module) -> None:
        replace_neurons(model, "dlif", DynamicLIF)

    def craft(self, step: Step) -> Tensor:
        if not self.noise or already_perturbed(step):
            return step.x
        return step.x + self.noise * torch.randn(step.x.shape, generator=step.generator, device=step.x.device)

    def update(self, step: Step, descend: Descend) -> None:
        descend(_WatchedStep.of(step))

    def loss(self, step: Step, loss: Tensor) -> Tensor:
        if not self.noise and not already_perturbed(step):
            return loss
        assert isinstance(step, _WatchedStep)
        logits, currents = step.perturbed_pass
        clean_logits, clean_currents = step.watch(step.clean)
        mixed = loss + self.clean_weight * (step.task_loss(clean_logits) - step.task_loss(logits))
        return mixed + self.mppd * membrane_perturbation(clean_currents, currents, step.last_neuron.leak)


class _WatchedStep(Step):
    """Keeps the last spiking layer's currents beside the logits, which saves a third pass."""

    @cached_property
    def last_neuron(self) -> LIF:
        return [*neurons(self.model).values()][-1]

    @cached_property
    def perturbed_pass(self) -> tuple[Tensor, Tensor]:
        return self.watch(self.x)

    @cached_property
    def logits(self) -> Tensor:
        return self.perturbed_pass[0]

    def watch(self, x: Tensor) -> tuple[Tensor, Tensor]:
        with recorded_currents([self.last_neuron]) as currents:
            return self.logits_on(x), currents[self.last_neuron]
