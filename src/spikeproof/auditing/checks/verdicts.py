"""What all the checks share: how many samples matter, and how a result is stated."""

from spikeproof.auditing.cascade.state import Cascade
from spikeproof.records.audit import Check

AT_CHANCE = "No further attacks were tried, since the model is no better than chance."


def negligible(cascade: Cascade) -> float:
    """A number of samples too small to put the headline in doubt: one point, and at least two samples."""
    return max(2, 0.01 * len(cascade.worst.clean.correct))


def notable(cascade: Cascade) -> float:
    """More than a black-box attack adds to working gradient attacks: three points."""
    return max(3, 0.03 * len(cascade.worst.clean.correct))


def make_check(name: str, passed: bool, detail: str, remedy: str) -> Check:
    return Check(name=name, passed=passed, detail=detail, remedy=None if passed else remedy)
