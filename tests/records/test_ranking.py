import numpy as np
import pytest
from scipy import stats

from benchmarks.reports.error_rate import coverage, simulated
from spikeproof.records.intervals import paired_test
from spikeproof.records.ranking import rank


@pytest.mark.parametrize(
    "methods", [[(3, 0.3)] * 2, [(3, 0.9), (3, 0.2)], [(2, 0.5), (5, 0)], [(5, 0.3)] * 4]
)
def test_equal_methods_are_told_apart_no_more_often_than_promised(methods):
    random = np.random.default_rng(0)
    errors = [any(d.shown for d in rank(simulated(random, methods, 200)).differences) for _ in range(400)]
    assert np.mean(errors) < 0.08  # 5%, and three standard errors


def test_a_real_lead_is_found_and_its_interval_holds_it():
    random = np.random.default_rng(0)
    rankings = [rank(simulated(random, [(3, 0.1)] * 2, 200, lead=0.9)) for _ in range(100)]
    truth = stats.norm.cdf(0.9 / np.linalg.norm([1.5, 0.3, 0.1, 0.5])) - 0.5
    assert sum(ranking.winner == "0" for ranking in rankings) > 90
    assert sum(r.differences[0].low < truth < r.differences[0].high for r in rankings) > 90


def test_two_checkpoints_get_the_paired_t_test():
    first, second = simulated(np.random.default_rng(0), [(1, 0)] * 2, 5000, lead=0.05).values()
    ours, scipys = paired_test(first, second), stats.ttest_rel(first[0], second[0])
    assert (ours.low, ours.high) == pytest.approx(scipys.confidence_interval(), abs=1e-4)
    assert ours.p == pytest.approx(scipys.pvalue, rel=0.05)
    assert paired_test(first, second, comparisons=3).p == pytest.approx(min(1, 3 * ours.p))


def test_a_handful_of_samples_shows_nothing():
    assert (
        paired_test(np.ones((3, 5)), np.zeros((3, 5))).p
        > 0.05
        > paired_test(np.ones((3, 8)), np.zeros((3, 8))).p
    )


@pytest.mark.parametrize(("spread", "repeats"), [(0, 1), (1, 1), (0, 5), (0.5, 5)])
def test_an_interval_over_devices_holds_the_truth(spread, repeats):
    assert 0.91 < coverage(np.random.default_rng(0), spread, 200, repeats, trials=400) < 0.995
