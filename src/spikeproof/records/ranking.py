"""Which of several methods keeps the most accuracy, as far as a paired test can tell."""

from collections.abc import Mapping
from itertools import combinations
from math import comb

import numpy as np
from pydantic import BaseModel

from spikeproof.records.intervals import ERROR_RATE, paired_test

# Of more methods than this, only the leader's differences are listed.
MOST_LISTED = 6


class Difference(BaseModel):
    """How far the audited accuracy of `first` lies above that of `second`."""

    first: str
    second: str
    difference: float
    low: float
    high: float
    p: float
    seeds: tuple[int, int]

    @property
    def shown(self) -> bool:
        return self.p < ERROR_RATE

    @property
    def of_methods(self) -> bool:
        """With one seed, nothing is known of how a method varies, and only checkpoints are compared."""
        return min(self.seeds) > 1


class Ranking(BaseModel):
    """The differences between methods that were audited alike, the leader's first."""

    differences: list[Difference]
    comparisons: int
    """The number of pairs that the intervals and p are corrected for."""

    @property
    def leads(self) -> list[Difference]:
        return [each for each in self.differences if each.first == self.differences[0].first]

    @property
    def winner(self) -> str | None:
        """The method that is shown to beat every other."""
        return self.leads[0].first if all(each.shown and each.of_methods for each in self.leads) else None


def rank(scores: Mapping[str, np.ndarray], comparisons: int | None = None) -> Ranking:
    """`scores` has a table [seeds, samples] for each of two or more methods.

    The leader is chosen after the fact, so the correction is for all pairs, whichever are listed.
    """
    order = sorted(scores, key=lambda name: -scores[name].mean())
    pairs = (
        combinations(order, 2) if len(order) <= MOST_LISTED else ((order[0], other) for other in order[1:])
    )
    comparisons = comparisons or comb(len(order), 2)
    differences = [
        Difference(
            first=first,
            second=second,
            seeds=(len(scores[first]), len(scores[second])),
            **paired_test(scores[first], scores[second], comparisons)._asdict(),
        )
        for first, second in pairs
    ]
    return Ranking(differences=differences, comparisons=comparisons)
