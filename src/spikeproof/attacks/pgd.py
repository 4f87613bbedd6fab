"""Projected gradient descent (Madry et al., 2018) and its one-step case, FGSM (Goodfellow et al., 2015)."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from spikeproof.attacks.losses import LOSSES, LossName
from spikeproof.attacks.retime import retime_for_training
from spikeproof.attacks.target import Target
from spikeproof.attacks.threat import Threat, per_sample


def perturb(
    loss_of_x: Callable[[Tensor], Tensor],
    x: Tensor,
    threat: Threat,
    *,
    steps: int,
    step_size: float,
    random_start: bool = True,
    generator: torch.Generator | None = None,
) -> Tensor:
    """Bare PGD for training: raise the sum of `loss_of_x`, with no bookkeeping and no wait for the device."""

    @torch.enable_grad()
    def gradient_at(x_adv: Tensor) -> Tensor:
        leaf = x_adv.detach().requires_grad_()
        return torch.autograd.grad(loss_of_x(leaf).sum(), leaf)[0].nan_to_num(0.0)

    x = x.detach()
    start = threat.random_start(x, generator) if random_start else x
    if threat.norm == "shift":
        return retime_for_training(gradient_at, start, x, threat, steps)
    if threat.norm == "l0":
        return _with_entries_changed(gradient_at, start, x, threat, steps)
    return ascend(gradient_at, start, x, threat, steps, step_size)


def _with_entries_changed(
    gradient_at: Callable[[Tensor], Tensor], at: Tensor, x: Tensor, threat: Threat, steps: int
) -> Tensor:
    """Each step spends its share of an l0 budget on the entries that gain most by going to an end of their range.

    A count with no limit goes up to the sample's largest, or by one.
    """
    (low, high), found = threat.limits(x), x
    top = per_sample(x.flatten(1).amax(1), x).maximum(x + 1) if math.isinf(threat.high) else high
    for step in range(1, steps + 1):
        gradient = gradient_at(at)
        wanted = torch.where(found != x, found, torch.where(gradient > 0, top, low))
        gains = (gradient * (wanted - x)).masked_fill(found != x, math.inf).flatten(1)
        best = gains.topk(min(int(threat.eps) * step // steps, gains.shape[1]), dim=1).indices
        at = found = x.flatten(1).scatter(1, best, wanted.flatten(1).gather(1, best)).view(x.shape)
    return found


def training_step(steps: int) -> float:
    """The size of a step of so short an attack, as a share of ε."""
    return min(1.25, max(2.5 / steps, 0.25))


def ascend(
    direction_at: Callable[[Tensor], Tensor],
    x_adv: Tensor,
    x: Tensor,
    threat: Threat,
    steps: int,
    size: float,
) -> Tensor:
    for _ in range(steps):
        x_adv = threat.project(x_adv.add(threat.steepest(direction_at(x_adv)), alpha=size), x)
    return x_adv


def pgd(
    target: Target,
    x: Tensor,
    y: Tensor,
    threat: Threat,
    *,
    steps: int = 10,
    step_size: float | None = None,
    relative_step: float = 0.25,
    random_start: bool = True,
    loss: LossName = "ce",
) -> Tensor:
    """PGD as papers run it: the last iterate counts. The step is `step_size`, or else `relative_step` × ε.

    `loss` is `ce`, `margin`, or `cw`, which is the margin capped at 50. `pgd7` is the STOD paper's attack,
    with steps of 0.01 at ε = 8/255, and `pgd20` is the CTRW paper's.
    """
    objective = partial(LOSSES[loss], y=y)
    start = threat.start(x, target.uniform(x.shape[1:])) if random_start else x
    size = relative_step * threat.eps if step_size is None else step_size
    return ascend(lambda x_adv: target.gradient(x_adv, objective).gradient, start, x, threat, steps, size)


def fgsm(target: Target, x: Tensor, y: Tensor, threat: Threat, *, loss: LossName = "ce") -> Tensor:
    """One step of size ε."""
    return pgd(target, x, y, threat, steps=1, relative_step=1, random_start=False, loss=loss)
