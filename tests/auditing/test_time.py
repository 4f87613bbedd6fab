"""`--minutes`, on a clock that counts the model's calls."""

import re
from dataclasses import replace

import numpy as np
import pytest
import torch

import spikeproof
from spikeproof import progress
from spikeproof.auditing.cascade.levels import LEVELS
from spikeproof.auditing.running import pace
from spikeproof.auditing.running.resume import JOURNAL
from tests.auditing.test_folders import findings
from tests.auditing.toys import EPS, Tricked, blobs, check, through_numpy, trained

X, Y = blobs(24, 1)

pytestmark = pytest.mark.usefixtures("blank_pages")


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
    brief = replace(LEVELS["quick"], stages=LEVELS["quick"].stages[:2], tuning_steps=5, probe_queries=20)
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
    assert resumed.record.seconds > whole.record.seconds == calls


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


def test_a_log_says_how_far_the_audit_has_come(monkeypatch, capsys):
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LOG_LINES", 0)
    with progress.shown():
        spikeproof.audit(trained(), X, Y, EPS, attacks="fgsm")
    steps = re.findall(r"Steps of the audit: (\d+)/(\d+)", capsys.readouterr().err)
    assert [int(done) for done, _ in steps] == list(range(1, int(steps[0][1]) + 1))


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
