"""`--minutes` and the estimate of the time left, on a clock that counts the model's calls."""

import re
from dataclasses import replace

import numpy as np
import pytest
import torch

import spikeproof
from spikeproof import progress
from spikeproof.auditing.cascade.levels import LEVELS, QUICK
from spikeproof.auditing.running import pace
from spikeproof.auditing.running.resume import JOURNAL
from tests.auditing.test_folders import findings, no_page  # noqa: F401
from tests.auditing.toys import EPS, Tricked, blobs, check, through_numpy, trained

X, Y = blobs(24, 1)

pytestmark = pytest.mark.usefixtures("no_page")


class Clock:
    """Each call of the model takes a second."""

    def __init__(self):
        self.seconds = 0

    def __call__(self, x):
        self.seconds += 1
        return x


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(pace, "monotonic", lambda: clock.seconds)
    return clock


def survivors(model, result):
    return int((model(torch.from_numpy(result.adversarial.x)).argmax(1) == Y).sum())


@pytest.mark.parametrize(("spiking", "eps"), [(True, [EPS]), (False, [EPS / 2, EPS])], ids=["one", "curve"])
def test_an_audit_that_is_cut_short_is_valid_and_goes_on_to_the_same_result(
    clock, tmp_path, monkeypatch, spiking, eps
):
    brief = replace(QUICK, stages=QUICK.stages[:2], long_stages=(), tuning_steps=5, probe_queries=20)
    monkeypatch.setitem(LEVELS, "quick", brief)
    model, options = Tricked(trained(spiking), clock), {"eps": eps, "level": "quick", "batch_size": 16}
    whole = spikeproof.audit(model, X, Y, **options)
    calls, accuracies = clock.seconds, []
    for seconds in (1, calls / 2):
        clock.seconds = 0
        short = spikeproof.audit(model, X, Y, minutes=seconds / 60, out=tmp_path, **options)
        assert clock.seconds < max(seconds, 150) + 30 and (tmp_path / JOURNAL).exists()
        assert not short.complete and not short.trusted and "--minutes" in check(short, "time-limit").remedy
        assert short.robust.accuracy == survivors(model, short) / 24 >= whole.robust.accuracy
        assert sum(attack.added for point in short.curve for attack in point.attacks) == 24 - survivors(
            model, short
        )
        accuracies.append(short.robust.accuracy)
    assert accuracies[0] == whole.clean.accuracy > accuracies[1]
    clock.seconds = 0
    resumed = spikeproof.audit(model, X, Y, minutes=calls, out=tmp_path, **options)
    assert findings(resumed.record) == findings(whole.record) and resumed.complete and clock.seconds < calls
    assert np.array_equal(resumed.adversarial.x, whole.adversarial.x) and not (tmp_path / JOURNAL).exists()


def test_what_an_attack_found_before_the_time_ran_out_counts(clock):
    model = Tricked(trained(), clock)
    result = spikeproof.audit(model, X, Y, EPS, attacks="pgd(steps=100000)", minutes=3)
    (attack,) = result.attacks
    assert attack.name == "pgd(steps=100000), cut short" and attack.accuracy is None
    assert attack.broken == 24 - survivors(model, result) > 8


def test_a_randomized_model_gets_a_record_however_little_time_there_is(clock, tmp_path):
    model = Tricked(trained(), lambda x: clock(x) + 0.01 * torch.randn_like(x))
    for minutes in (0.01, 3):
        result = spikeproof.audit(model, X, Y, EPS, level="quick", minutes=minutes, out=tmp_path)
        assert not result.complete and result.protocols.averaged == result.robust
    assert result.robust.accuracy < 0.7


def test_the_estimate_of_the_time_left_is_within_a_factor_of_three(clock, monkeypatch, capsys):
    monkeypatch.setattr(progress, "SECONDS_BEFORE_FIRST_ESTIMATE", 0)
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LOG_LINES", 0)
    monkeypatch.setattr(progress, "outlook", lambda share, left: f"<{share} {left} {clock.seconds}>")
    with progress.shown():
        spikeproof.audit(Tricked(trained(), lambda x: clock(x).sin().asin()), X, Y, EPS, level="quick")
    shares, left, now = np.array(re.findall(r"<(\S+) (\S+) (\S+)>", capsys.readouterr().err), float).T
    middle = (now > 0.2 * now[-1]) & (now < 0.8 * now[-1])
    assert np.all(np.abs(np.log(left[middle] / (now[-1] - now[middle]))) < np.log(3))
    assert np.all(np.diff(shares) >= 0) and 0.9 < shares[-1] < 1
    assert shares[0] < 3 * now[0] / now[-1] < 0.6


def test_a_slow_first_pass_does_not_inflate_the_estimate(clock):
    estimates = []
    course = pace.Pace(None, lambda _, left: estimates.append(left + clock.seconds))
    course.begin_task(1000 * pace.work_of(4, 4), 0)
    for call in range(100):
        course.before_pass(X[:4])
        clock.seconds += 0.1 if call else 20
    assert estimates == pytest.approx([120] * len(estimates), abs=1) and len(estimates) > 60


@pytest.mark.parametrize(("seconds", "text"), [(11, "15 s"), (170, "3 min"), (9000, "2.5 h")])
def test_the_time_left_is_rounded(seconds, text):
    assert progress.outlook(0.25, seconds) == f"25% done, about {text} left"


@pytest.mark.filterwarnings("ignore:Clean accuracy")
def test_a_network_at_chance_sets_off_no_escalation(clock):
    stubborn = Tricked(
        trained(), lambda x: clock(x).sin(), lambda logits: logits + torch.tensor([1000.0, 0, 0, 0])
    )
    result = spikeproof.audit(stubborn, X[:10], Y[:10], EPS, level="quick")
    assert not result.trusted and "no better than chance" in check(result, "unbounded").escalation
    assert "escalation" not in {attack.role for attack in result.attacks} and clock.seconds < 1000


def test_a_fallback_that_breaks_nothing_ends_early_and_fills_its_batches(clock):
    model = Tricked(trained(), lambda x: through_numpy(clock(x)))
    result = spikeproof.audit(model, X[:2], Y[:2], 0.001, level="quick")
    estimating = [attack for attack in result.attacks if attack.gradient == "estimate"]
    assert result.robust.accuracy == 1 and not result.trusted
    assert len(estimating) == 1 and clock.seconds < 2400
