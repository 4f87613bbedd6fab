"""Each sample's worst case over every attack so far."""

from typing import NamedTuple

import torch
from torch import Tensor

from spikeproof import seeds
from spikeproof.auditing.running.scoring import Score, margin_in


class WorstInputs(NamedTuple):
    """For each sample, the worst input so far and its danger."""

    x: Tensor
    danger: Tensor


class WorstCase:
    """`correct` and `danger`, each [N], follow the audit's course. `everyone` are the rows worth attacking.

    The `inputs` of a resumed audit are ahead of that course until it has caught up, so they keep a danger of
    their own.
    """

    def __init__(
        self,
        x: Tensor,
        clean: Score,
        randomized: bool,
        seed: int,
        resumed: WorstInputs | None,
        quantum: float = 0.0,
    ) -> None:
        """`quantum` is the step by which logits move, if they are counts."""
        self.clean, self._randomized, self._quantum = clean, randomized, quantum
        self.correct = clean.correct.clone()
        # A randomized model's clean input would be kept for a few unlucky draws, so it does not compete.
        self.danger = torch.full_like(clean.danger, -torch.inf) if randomized else clean.danger.clone()
        self.inputs = resumed or WorstInputs(x.clone(), self.danger.clone())
        self.everyone = torch.arange(len(x)) if randomized else clean.correct.nonzero()[:, 0]
        self.certified = torch.zeros(len(x), dtype=torch.bool)  # At the ε in hand.
        self._shuffle = torch.randperm(len(x), generator=seeds.generator(seed, "probe"))

    def offer(self, rows: Tensor, correct: Tensor, danger: Tensor, x: Tensor | None) -> None:
        """Take each result that is worse than the sample's worst so far. A stored result comes without `x`."""
        worse = danger > self.danger[rows]
        self.correct[rows[worse]], self.danger[rows[worse]] = correct[worse], danger[worse]
        if x is not None:
            worse = danger > self.inputs.danger[rows]
            self.inputs.x[rows[worse]], self.inputs.danger[rows[worse]] = x[worse], danger[worse]

    def survivors(self, near: float | None = None) -> Tensor:
        """The samples that have neither fallen nor a certificate.

        With `near`, only those whose margin is less than that share of what the attacks took from it. That
        includes every sample of a randomized model that is wrong on some draws, or nearly so.
        """
        rows = ((self.correct > 0) & ~self.certified).nonzero()[:, 0]
        if near is None or not len(rows):
            return rows
        now, clean = (
            margin_in(d) if self._randomized else d for d in (self.danger[rows], self.clean.danger[rows])
        )
        taken = (now - clean).clamp_min(0)
        typical = taken[now < 0].median().nan_to_num(0.0)
        # A count does not show how near it is to its next step.
        return rows[-now - self._quantum <= near * taken.clamp_min(typical.clamp_min(self._quantum))]

    def sure_survivors(self, count: int | None = None) -> Tensor:
        """Survivors that are right on most draws."""
        rows = self.survivors()
        return self.some(rows[self.correct[rows] > 0.5], count)

    def some(self, rows: Tensor, count: int | None) -> Tensor:
        """A seeded random choice of `count` of `rows`, or all for None."""
        return rows[self._shuffle[rows].argsort()[:count].sort().values]
