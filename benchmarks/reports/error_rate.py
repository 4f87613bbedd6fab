"""How often the paired test errs and detects, on simulated audits. Writes results/reports/error-rate.json.

python -m benchmarks.reports.error_rate
"""

from collections.abc import Sequence

import numpy as np

from benchmarks import results
from spikeproof.records.intervals import over_devices, wilson
from spikeproof.records.ranking import rank

TRIALS = 2000
# Each method's number of seeds and their spread, and the number of samples. A spread of 0.1 is 2 points.
CASES = {
    "3 seeds, 2 points of spread": ([(3, 0.1)] * 2, 200),
    "3 seeds, 6 points of spread": ([(3, 0.3)] * 2, 200),
    "3 seeds, one method erratic": ([(3, 0.9), (3, 0.2)], 500),
    "3 seeds against 8": ([(3, 0.6), (8, 0.1)], 300),
    "2 seeds against 5": ([(2, 0.5), (5, 0.05)], 300),
    "5 seeds, 20 samples": ([(5, 0.1)] * 2, 20),
    "4 methods of 3 seeds": ([(3, 0.1)] * 4, 200),
    "4 methods of 5 seeds": ([(5, 0.1)] * 4, 200),
}
# Moves the first method's accuracy from 50% to about 65%.
LEAD = 0.65


def simulated(
    random: np.random.Generator, methods: Sequence[tuple[int, float]], samples: int, lead: float = 0.0
) -> dict[str, np.ndarray]:
    """A sample is right if its ease, the method's knack for it, the seed's luck and noise add up to over 0."""
    ease, scores = 1.5 * random.normal(size=samples), {}
    for number, (seeds, spread) in enumerate(methods):
        knack, luck = 0.3 * random.normal(size=samples), spread * random.normal(size=(seeds, 1))
        total = ease + knack + luck + 0.5 * random.normal(size=(seeds, samples)) + lead * (number == 0)
        scores[str(number)] = (total > 0).astype(float)
    return scores


def best_seeds_apart(scores: dict[str, np.ndarray]) -> bool:
    """Whether the intervals of some two methods' best seeds do not overlap."""
    best = [wilson(table.mean(1).max(), table.shape[1]) for table in scores.values()]
    return max(each.low for each in best) > min(each.high for each in best)


def coverage(random: np.random.Generator, spread: float, samples: int, repeats: int, trials: int) -> float:
    """How often a stress test's interval holds the true accuracy, which is 50%."""
    held = 0
    for _ in range(trials):
        (scores,) = simulated(random, [(10 * repeats, spread)], samples).values()
        shares = [rows for _ in range(repeats) for rows in np.split(random.permutation(samples), 10)]
        devices = [scores[number, rows].mean() for number, rows in enumerate(shares)]
        interval = over_devices(np.mean(devices), devices, samples, repeats)
        held += interval.low <= 0.5 <= interval.high
    return held / trials


def main() -> None:
    random, found = np.random.default_rng(0), {}
    for name, case in CASES.items():
        equal = [simulated(random, *case) for _ in range(TRIALS)]
        found[name] = {
            "samples": case[1],
            "errors": np.mean([any(d.shown for d in rank(scores).differences) for scores in equal]),
            "errors_of_best_seeds": np.mean([best_seeds_apart(scores) for scores in equal]),
            "detected": np.mean(
                [rank(simulated(random, *case, LEAD)).winner == "0" for _ in range(TRIALS // 4)]
            ),
        }
        print(name, found[name], flush=True)
    covered = {f"{spread:g}": coverage(random, spread, 200, 1, TRIALS) for spread in (0, 0.1, 0.3, 1)}
    results.write(
        "reports/error-rate", {"trials": TRIALS, "cases": found, "covered_by_devices_spread": covered}
    )


if __name__ == "__main__":
    main()
