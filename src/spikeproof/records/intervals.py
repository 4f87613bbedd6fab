"""Confidence intervals of accuracies, and the paired test of their differences.

A table of scores `[K, N]` has a row for each seed and a column for each sample. Both are drawn
at random, and a sample that is hard in one row is hard in the others, so each is a source of error of its own.
"""

import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from spikeproof.records.audit import Accuracy

ERROR_RATE = 0.05
Z_95 = NormalDist().inv_cdf(1 - ERROR_RATE / 2)
SMALLEST_P = 1e-6


class Spread(NamedTuple):
    """The variance that one source of error gives a mean, and the degrees of freedom of that estimate."""

    variance: float
    freedom: float


class Tested(NamedTuple):
    difference: float
    low: float
    high: float
    p: float


def wilson(accuracy: float, samples: float) -> Accuracy:
    """`accuracy` with its 95% Wilson score interval."""
    prior = Z_95**2 / samples
    centre = (accuracy + prior / 2) / (1 + prior)
    half = math.sqrt(prior * accuracy * (1 - accuracy) + prior**2 / 4) / (1 + prior)
    low, high = max(centre - half, 0.0), min(centre + half, 1.0)
    return Accuracy(accuracy=accuracy, low=min(low, accuracy), high=max(high, accuracy))


def over_devices(accuracy: float, devices: Sequence[float], samples: int, repeats: int) -> Accuracy:
    """`accuracy` with a 95% interval that covers the choice of both simulated devices and samples.

    In each of the `repeats`, the samples were dealt at random among new devices, whose accuracies these are. Their
    spread therefore holds 1/`repeats` of the samples' variance too. The interval is never narrower than Wilson's.
    """
    alone, spread = (
        wilson(accuracy, samples),
        _margin([_between_rows(np.array(devices)[:, None])], ERROR_RATE),
    )
    below, above = (
        max(margin, math.hypot(spread, margin * math.sqrt(1 - 1 / repeats)))
        for margin in (accuracy - alone.low, alone.high - accuracy)
    )
    return Accuracy(accuracy=accuracy, low=max(accuracy - below, 0.0), high=min(accuracy + above, 1.0))


def paired_test(first: np.ndarray, second: np.ndarray, comparisons: int = 1) -> Tested:
    """How far `first` lies above `second`, on the same two or more samples and with seeds of their own.

    The interval and p have Bonferroni's correction for `comparisons`. A table with one row is taken as fixed, so
    the result is then about that checkpoint and not about its method.
    """
    from scipy.optimize import brentq

    gaps = first.mean(0) - second.mean(0)
    difference, count = float(gaps.mean()), len(gaps)
    # One more sample won by each side, so that a few samples that all agree do not pass for certainty.
    squares = np.square(np.append(gaps, (1, -1)) - difference).sum()
    spreads = [Spread(squares / (count - 1) / count, count - 1)]
    if seeds := [_between_rows(scores) for scores in (first, second) if len(scores) > 1]:
        spreads.append(_welch(seeds))

    def excess(log_p: float) -> float:
        return _margin(spreads, math.exp(log_p) / comparisons) - abs(difference)

    if excess(0) >= 0:
        p = 1.0
    else:
        least = math.log(SMALLEST_P)
        p = SMALLEST_P if excess(least) <= 0 else math.exp(brentq(excess, least, 0))
    margin = _margin(spreads, ERROR_RATE / comparisons)
    return Tested(difference, max(difference - margin, -1.0), min(difference + margin, 1.0), p)


def _between_rows(scores: np.ndarray) -> Spread:
    return Spread(float(scores.mean(1).var(ddof=1)) / len(scores), len(scores) - 1)


def _welch(spreads: list[Spread]) -> Spread:
    """Welch's sum, with its degrees of freedom rounded down and capped.

    With two or three seeds, a variance that is small by luck inflates them, and the test would err twice as often.
    """
    total, fewest = sum(each.variance for each in spreads), min(each.freedom for each in spreads)
    if not total or len(spreads) == 1:
        return Spread(total, fewest)
    freedom = 1 / sum((each.variance / total) ** 2 / each.freedom for each in spreads)
    return Spread(total, max(fewest, min(math.floor(freedom), 2 * fewest - 1)))


def _margin(spreads: list[Spread], error_rate: float) -> float:
    """Each source keeps its own quantile of Student's t, so that many samples cannot make up for few seeds."""
    from scipy.special import stdtrit

    return math.sqrt(sum(stdtrit(each.freedom, error_rate / 2) ** 2 * each.variance for each in spreads))
