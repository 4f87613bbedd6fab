"""MI-FGSM (Dong et al., 2018): steps along a running sum of normalized gradients."""

from functools import partial

import torch
from torch import Tensor

from spikeproof.attacks.losses import LOSSES, LossName
from spikeproof.attacks.pgd import ascend
from spikeproof.attacks.target import Target
from spikeproof.attacks.threat import TINY, Threat, per_sample


def unit_mean(x: Tensor) -> Tensor:
    """Each sample over its mean magnitude. All zeros stay zeros."""
    return x / per_sample(x.flatten(1).abs().mean(1), x).clamp_min(TINY)


def mi_fgsm(
    target: Target,
    x: Tensor,
    y: Tensor,
    threat: Threat,
    *,
    steps: int = 10,
    step_size: float | None = None,
    decay: float = 1.0,
    loss: LossName = "ce",
) -> Tensor:
    """The step is ε/4 unless given."""
    objective, momentum = partial(LOSSES[loss], y=y), torch.zeros_like(x)

    def direction_at(x_adv: Tensor) -> Tensor:
        return momentum.mul_(decay).add_(unit_mean(target.gradient(x_adv, objective).gradient))

    return ascend(direction_at, x, x, threat, steps, threat.eps / 4 if step_size is None else step_size)
