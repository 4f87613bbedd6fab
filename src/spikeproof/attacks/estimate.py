"""Gradients from finite differences of the logits, for a model whose backward pass is of no use."""

import torch
from torch import Tensor

from spikeproof.attacks.target import Loss, LossGradient, Target

DIRECTIONS = 128
# Wide enough to reach across rounding and spikes.
RELATIVE_SPACING, LEAST_SPACING = 0.5, 1 / 255


class EstimatingTarget(Target):
    """Central differences along each axis of a small input, or else along random signs (SPSA, Spall 1992)."""

    def _slope(self, x: Tensor, loss: Loss, rows: Tensor) -> LossGradient:
        threat, entries = self._threat, x[0].numel()
        reach = {"linf": threat.eps, "l2": threat.eps / entries**0.5}.get(threat.norm, 1 / RELATIVE_SPACING)
        spacing = max(RELATIVE_SPACING * reach, LEAST_SPACING)
        logits = self.logits(x, rows)
        value = loss(logits)
        gradient = x.new_zeros(len(x), value[0].numel(), entries)
        for number in range(min(entries, DIRECTIONS)):
            direction = spacing * self._direction(number, x, rows)
            ahead, behind = ((x + sign * direction).clamp(threat.low, threat.high) for sign in (1, -1))
            rise = loss(self.logits(ahead, rows)) - loss(self.logits(behind, rows))
            run = (ahead - behind).flatten(1)
            gradient += rise.reshape(len(x), -1, 1) * torch.where(run != 0, 1 / run, 0)[:, None]
        gradient /= DIRECTIONS if entries > DIRECTIONS else 1
        return LossGradient(value, gradient.reshape(*value.shape, *x.shape[1:]), logits)

    def _direction(self, number: int, x: Tensor, rows: Tensor) -> Tensor:
        if x[0].numel() > DIRECTIONS:
            return (self.uniform(x.shape[1:], rows) - 0.5).sign()
        return (torch.arange(x[0].numel(), device=x.device) == number).view(x.shape[1:]).float()
