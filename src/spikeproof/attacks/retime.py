"""The retiming attack, after Yu et al. (arXiv 2602.03284): events keep their pixel and move between frames."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from spikeproof.attacks.climb import Iterate, Move, climb
from spikeproof.attacks.losses import LossName
from spikeproof.attacks.shifts import as_retiming, expected_counts
from spikeproof.attacks.target import Target
from spikeproof.attacks.threat import TINY, Threat, per_sample

# The appeal that a run's steps can add up to, and the share of the run that it remembers.
TOTAL_APPEAL, MEMORY = 200.0, 0.5
START_APPEAL = 2.0  # Of the frames in which a given start has its events.
CROWDED_PEAKS, CROWDING_ROUNDS = (3, 9, 27), 3


def retime(
    target: Target,
    x: Tensor,
    y: Tensor,
    threat: Threat,
    start: Tensor | None = None,
    *,
    steps: int = 100,
    relative_step: float = 1.0,
    loss: LossName = "margin",
    toward: int = 0,
) -> Tensor:
    """Each event picks its frame by a softmax, whose logits climb the gradient. The model sees whole events.

    The paper has one logit for each event and shift. Ours has one for each frame of a pixel, which all the
    events within reach share, so that memory does not grow with ε. The choices harden as the run goes on.
    With `toward=k`, the loss is the margin to the k-th likeliest wrong class.
    """
    move = retiming(target, x, threat, steps, relative_step)
    return climb(target, x, y, threat, start, move, steps, loss, toward)


def retiming(target: Target, x: Tensor, threat: Threat, steps: int, relative_step: float) -> Move:
    def move(here: Iterate, gradient: Tensor, rows: Tensor, step: int, fresh: Tensor) -> Iterate:
        appeal = here.momentum if step else START_APPEAL * here.x_adv.sign() * per_sample(~fresh, x)
        appeal, offset = (
            _raised(appeal, gradient, steps, relative_step),
            target.uniform((1, *x.shape[2:]), rows),
        )
        return Iterate(_drawn(x[rows], threat, appeal, offset, last=step == steps - 1), appeal, here.square)

    return move


def retime_for_training(
    gradient_at: Callable[[Tensor], Tensor], x_adv: Tensor, x: Tensor, threat: Threat, steps: int
) -> Tensor:
    """The last iterate of a run from `x_adv`, with no bookkeeping and no wait for the device."""
    appeal = torch.zeros_like(x)
    for step in range(steps):
        appeal = _raised(appeal, gradient_at(x_adv), steps, 1.0)
        x_adv = _drawn(x, threat, appeal, 0.5, last=step == steps - 1)
    return x_adv


def one_step(gradient: Tensor, x: Tensor, threat: Threat) -> Tensor:
    """Each event in the frame within reach where the gradient is highest."""
    return retime_for_training(lambda _: gradient, x, x, threat, steps=1)


def _raised(appeal: Tensor, gradient: Tensor, steps: int, relative_step: float) -> Tensor:
    """Every pixel takes a step of the same size, since moving its events costs no other pixel anything."""
    centred = gradient - gradient.mean(1, keepdim=True)
    direction = centred / centred.abs().amax(1, keepdim=True).clamp_min(TINY)
    return (appeal * math.exp(-1 / (MEMORY * steps))).add_(
        direction, alpha=relative_step * TOTAL_APPEAL / steps
    )


def _drawn(x: Tensor, threat: Threat, appeal: Tensor, offset: Tensor | float, last: bool) -> Tensor:
    """Whole events, drawn by their frames' appeal. In the `last` step each takes the most appealing frame."""
    appeal = appeal * 100 if last else appeal
    if math.isfinite(threat.high):
        appeal = _less_crowded(x, threat, appeal)
    return as_retiming(expected_counts(x, threat.reach, appeal), x, threat.reach, threat.limits(x)[1], offset)


def _less_crowded(x: Tensor, threat: Threat, appeal: Tensor) -> Tensor:
    """The appeal less a price on each frame that would get more events than it can hold.

    Sinkhorn's scaling finds the prices. It is slow on sharp choices, so they are sharpened in stages.
    """
    peak, price = appeal.abs().amax(1, keepdim=True).clamp_min(TINY), torch.zeros_like(x)
    for limit in CROWDED_PEAKS:
        scale = (limit / peak).clamp_max(1)
        for _ in range(CROWDING_ROUNDS):
            filled = expected_counts(x, threat.reach, scale * (appeal - price)) / threat.limits(x)[1]
            price = (price + filled.log() / scale).clamp_min(0)
    return scale * (appeal - price)
