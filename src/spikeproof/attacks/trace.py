"""What one run of an attack cost, and how it went for each sample."""

import torch
from torch import Tensor

from spikeproof.attacks.losses import margin

LAST_SHARE = 0.25


class AttackTrace:
    """`forward` and `backward` count passes of one sample. A sample may be in a batch several times."""

    def __init__(self, y: Tensor) -> None:
        self.forward = self.backward = 0
        self.exhausted = torch.zeros_like(y, dtype=torch.bool)  # Every allowed input was tried, in vain.
        self._y = y
        self._steps: list[tuple[Tensor, Tensor, Tensor]] = []

    def note(self, rows: Tensor, logits: Tensor, gradient: Tensor) -> None:
        peak = gradient.flatten(1).abs().amax(1)
        self._steps.append((rows.clone(), margin(logits, self._y[rows]), (peak == 0) | ~peak.isfinite()))

    def dead_share(self) -> Tensor:
        """[N]: the share of each sample's gradients that were all zero or not finite."""
        dead = torch.zeros_like(self._y)
        for rows, _, is_dead in self._steps:
            dead.index_add_(0, rows, is_dead.to(dead))
        return dead / self._counts().clamp_min(1)

    def late_gain(self) -> Tensor:
        """[N]: how much the last quarter of its steps raised each sample's best margin loss."""
        counts, seen = self._counts(), torch.zeros_like(self._y)
        best = torch.full(self._y.shape, -torch.inf, device=self._y.device)
        early = best.clone()
        for rows, loss, _ in self._steps:
            best.scatter_reduce_(0, rows, loss.nan_to_num(-torch.inf), "amax")
            early = torch.where(seen < (1 - LAST_SHARE) * counts, best, early)
            seen.index_add_(0, rows, torch.ones_like(seen[rows]))
        return (best - early).nan_to_num(0.0, 0.0, 0.0)

    def _counts(self) -> Tensor:
        visits = torch.cat([self._y[:0], *(rows for rows, _, _ in self._steps)])
        return visits.bincount(minlength=len(self._y))
