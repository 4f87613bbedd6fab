"""How many survivors a probe must take, and what it rules out by breaking none of them."""

import math

DOUBT = 0.05


def samples_to_rule_out(share: float) -> int | None:
    """So many, chosen at random, hold one of any such share of the survivors but for `DOUBT`. None means all."""
    return math.ceil(math.log(DOUBT) / math.log(1 - share)) if share else None


def ruled_out(tried: int, among: int) -> str:
    """What follows where an attack broke none of `tried` samples, chosen at random `among` more."""
    if tried >= among:
        return ""
    # The chance of missing each of `weak` samples, which is hypergeometric.
    weak, missed = 0, 1.0
    while missed > DOUBT:
        weak, missed = weak + 1, missed * (among - tried - weak) / (among - weak)
    return f" With {1 - DOUBT:.0%} confidence, it would break fewer than {weak} of all {among}."
