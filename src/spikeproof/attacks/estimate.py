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
        spacing = max(RELATIVE_SPACING * reach, LEAST_SPACING) * threat.shares(x)
        logits = self.logits(x, rows)
        value = loss(logits)
        gradient = x.new_zeros(len(x), value[0].numel(), entries)
        # Few samples would leave the batch nearly empty. A random draw must stay with its call, though.
        together = 1 if self._access.draws else max(1, self.batch_size // (2 * len(x)))
        for numbers in torch.arange(min(entries, DIRECTIONS)).split(together):
            directions = [spacing * self._direction(number, x, rows) for number in numbers.tolist()]
            ends = [threat.clip(x + sign * each) for each in directions for sign in (1, -1)]
            found = (
                self.logits(torch.cat(ends)).split(len(x))
                if together > 1
                else [self.logits(end, rows) for end in ends]
            )
            for ahead in range(0, len(ends), 2):
                rise = loss(found[ahead]) - loss(found[ahead + 1])
                run = (ends[ahead] - ends[ahead + 1]).flatten(1)
                gradient += rise.reshape(len(x), -1, 1) * torch.where(run != 0, 1 / run, 0)[:, None]
        gradient /= DIRECTIONS if entries > DIRECTIONS else 1
        return LossGradient(value, gradient.reshape(*value.shape, *x.shape[1:]), logits)

    def _direction(self, number: int, x: Tensor, rows: Tensor) -> Tensor:
        if x[0].numel() > DIRECTIONS:
            return (self.uniform(x.shape[1:], rows) - 0.5).sign()
        return (torch.arange(x[0].numel(), device=x.device) == number).view(x.shape[1:]).float()
