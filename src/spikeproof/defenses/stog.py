"""Stochastic gating: each spike passes with a learned probability, at inference too (Ding et al., 2024)."""

from typing import Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.optim import Optimizer

from spikeproof.defenses.base import Defense, Descend, MakeOptimizer, Step
from spikeproof.defenses.companion import authors_attack
from spikeproof.defenses.variants import Variant, check_shape, other_neurons, replace_neurons
from spikeproof.nn.modes import frozen, modules_of
from spikeproof.nn.neuron import LIF
from spikeproof.nn.random import RandomLayer
from spikeproof.nn.rates import with_gradient_of
from spikeproof.records.settings import LARGEST, Number

LOWEST_PROBABILITY = 0.1
TEMPERATURE = 0.5
# Keeps the odds finite at p = 1.
MARGIN = 1e-3


def sample_gates(probabilities: Tensor, uniform: Tensor) -> Tensor:
    """1 where ℓ = log(p/(1 − p + m)) + log(U/(1 − U + m)) ≥ 0, that is where U ≥ 1 − p + m.

    The gradient is that of the relaxation σ(ℓ/0.5).
    """
    gates = (uniform >= 1 - probabilities + MARGIN).to(uniform.dtype)
    if not (probabilities.requires_grad and torch.is_grad_enabled()):
        return gates
    logit = _log_odds(probabilities) + _log_odds(uniform)
    return with_gradient_of(gates, torch.sigmoid(logit / TEMPERATURE))


def _log_odds(chance: Tensor) -> Tensor:
    return torch.log(chance / (1 - chance + MARGIN))


class Gate(RandomLayer):
    """Drops spikes [T, N, ...], with a fresh draw for each step and sample and no rescaling."""

    def __init__(self, shape: torch.Size, start: float) -> None:
        super().__init__()
        self.probabilities = nn.Parameter(torch.full(shape, start))

    def forward(self, spikes: Tensor) -> Tensor:
        check_shape(spikes.shape[2:], self.probabilities.shape, self)
        uniform = torch.rand(spikes.shape, generator=self.next_generator(spikes.device), device=spikes.device)
        return spikes * sample_gates(self.probabilities, uniform).to(spikes.dtype)


class GatedLIF(Variant):
    def __init__(self, plain: LIF, shape: torch.Size, start: float) -> None:
        super().__init__(plain)
        self.gate = Gate(shape[1:], start)

    def emit(self, spikes: Tensor) -> Tensor:
        return self.gate(spikes)


class Stog(Defense):
    """Each spike passes with its neuron's probability p, drawn for each step and sample, with no rescaling.

    p stays in [0.1, 1]. An SGD of its own descends task_weight·loss + penalty·½·Σp², through a relaxed gate
    at temperature 0.5. We project p after each update, where `DingJianhao/StoG-meets-SNN` clips it in the
    forward pass.

    The penalty lowers p by about 5e-6 per step, so the gates need tens of thousands of steps to matter. For a
    short run, lower `start` or raise `penalty`.
    """

    start: float = Field(1.0, ge=LOWEST_PROBABILITY, le=1)
    """Where p starts."""
    penalty: float = Field(5e-6, ge=0, le=LARGEST)
    """The weight of ½·Σp²."""
    learning_rate: float = Field(0.1, ge=0, le=LARGEST)
    """The rate of p's SGD, which has momentum 0.9 and follows the run's schedule."""
    # The authors' code averages p's gradient over its 8 steps and 64 samples, after the loss has done so.
    task_weight: Number = Field(1 / 512, gt=0, le=LARGEST)
    """Scales the loss's gradient to p, as the authors' code does with its 8 steps and 64 samples."""
    released_sign: bool = False
    """Flip the sign of that gradient, as the authors' code does."""
    freeze_after: float = Field(0.5, ge=0, le=1)
    """The fraction of the run in which p learns."""

    recipe_defaults: ClassVar[dict[str, Any]] = {"at": authors_attack(0.25)}
    conflicts: ClassVar[dict[str, str]] = other_neurons("stog")

    def modify(self, model: nn.Module) -> None:
        replace_neurons(model, "stog", lambda plain, shape: GatedLIF(plain, shape, self.start))

    def optimizers(self, model: nn.Module, make: MakeOptimizer) -> list[Optimizer]:
        # The penalty's gradient is penalty·p, which is weight decay; `maximize` flips the task's gradient alone.
        rate, decay = self.learning_rate * self.task_weight, self.penalty / self.task_weight
        parameters = [gate.probabilities for gate in modules_of(model, Gate)]
        return [torch.optim.SGD(parameters, rate, 0.9, weight_decay=decay, maximize=self.released_sign)]

    def update(self, step: Step, descend: Descend) -> None:
        done_learning = modules_of(step.model, Gate) if step.progress >= self.freeze_after else []
        with frozen(nn.ModuleList(done_learning)):
            descend(step)

    def after_update(self, step: Step) -> None:
        for gate in modules_of(step.model, Gate):
            gate.probabilities.clamp_(LOWEST_PROBABILITY, 1)
