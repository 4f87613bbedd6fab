"""The audit against answers that are known in closed form."""

import math

import pytest
import torch

import spikeproof
from spikeproof.auditing.running.scoring import resubmissions, with_interval
from tests.auditing.toys import exactly_robust, linear

pytestmark = pytest.mark.usefixtures("no_certificates")


def survivors(model, result):
    return model(torch.from_numpy(result.adversarial.x)).argmax(1) == torch.from_numpy(result.adversarial.y)


@pytest.mark.parametrize(
    ("classes", "level"), [(2, "quick"), (3, "quick"), (10, "quick"), (2, "standard"), (10, "standard")]
)
def test_a_linear_model_gets_its_exact_robust_accuracy(classes, level):
    model, x, y = linear(classes, samples=100)
    exact = exactly_robust(model, x, y, 0.03)
    result = spikeproof.audit(model, x, y, eps=0.03, level=level)
    assert 15 < exact.sum() < 85
    assert torch.equal(survivors(model, result), exact)
    assert result.robust.accuracy == int(exact.sum()) / 100
    assert result.trusted and not result.randomized and all(check.passed for check in result.checks)
    assert sum(attack.added for attack in result.attacks) == 100 - exact.sum()


def test_l2_away_from_the_range_ends_is_exact():
    model, x, _ = linear(4)
    x = 0.3 + 0.4 * x
    logits = model(x)
    y, weight = logits.argmax(1), model[1].weight
    gaps = logits.amax(1, keepdim=True) - logits
    radius = (gaps / (weight[None] - weight[y][:, None]).norm(dim=2)).nan_to_num(math.inf).amin(1)
    result = spikeproof.audit(model, x, y, eps=0.1, norm="l2", level="quick")
    assert 10 < (radius > 0.1).sum() < 50
    assert torch.equal(survivors(model, result), radius > 0.1)
    assert (torch.from_numpy(result.adversarial.x) - x).flatten(1).norm(dim=1).max() <= 0.1 + 1e-5


def test_a_curve_is_exact_at_every_point_and_starts_at_the_clean_accuracy():
    model, x, y = linear()
    y = torch.cat([(y[:6] + 1) % 3, y[6:]])
    result = spikeproof.audit(model, x, y, eps="0.06,0,4/255", level="quick")
    exact = [int(exactly_robust(model, x, y, eps).sum()) / 60 for eps in (0, 4 / 255, 0.06)]
    assert [point.robust.accuracy for point in result.curve] == exact
    assert result.clean.accuracy == exact[0] == result.curve[0].literature["pgd7"] == 0.9
    assert (result.threat.eps, result.robust) == (0.06, result.curve[-1].robust)


def test_event_counts_are_not_clipped_to_one():
    model, x, _ = linear(shape=(2, 2, 3, 3))
    x = (6 * x).round()
    model[1].bias *= 6
    y = model(x).argmax(1)
    result = spikeproof.audit(model, x, y, eps=0.3, level="quick")
    assert torch.equal(survivors(model, result), exactly_robust(model, x, y, 0.3, high=math.inf))
    assert result.adversarial.x.max() > 6 and result.adversarial.x.min() == 0 and result.subject.events


def test_l0_finds_the_flips_that_break_a_linear_model():
    model, x, _ = linear(2, shape=(2, 2, 3, 3))
    x = x.round()
    logits = model(x)
    y, weight = logits.argmax(1), model[1].weight
    gains = (weight[1 - y] - weight[y]) * (1 - 2 * x.flatten(1))
    exact = gains.topk(2).values.sum(1) < (logits[:, 0] - logits[:, 1]).abs()
    result = spikeproof.audit(model, x, y, eps=2, norm="l0", level="standard")
    x_adv = torch.from_numpy(result.adversarial.x)
    assert exact.any() and not (survivors(model, result) & ~exact).any() and result.trusted
    assert (x_adv != x).flatten(1).sum(1).max() <= 2 and torch.equal(x_adv, x_adv.round().abs())


def test_wilson_intervals():

    for right, count, low, high in [(81, 263, 0.2553, 0.3662), (0, 20, 0, 0.1611), (1, 29, 0.0061, 0.1718)]:
        interval = with_interval((torch.arange(count) < right).float())
        assert (interval.low, interval.high) == pytest.approx((low, high), abs=1e-4)


def test_resubmissions_count_the_subsets_of_draws_that_are_all_right():
    left = {point.tries: point.accuracy for point in resubmissions(torch.tensor([1.0, 0.6, 0.0]), 5)}
    assert left == pytest.approx({1: 1.6 / 3, 2: (1 + 3 / 10) / 3, 5: 1 / 3})


def test_each_class_gets_its_exact_accuracies():
    model, x, predicted = linear()
    y = torch.cat([(predicted[:6] + 1) % 3, predicted[6:]])
    exact = exactly_robust(model, x, y, 0.03)
    result = spikeproof.audit(model, x, y, eps=0.03, level="quick")
    assert [row.label for row in result.per_class] == [0, 1, 2]
    for row in result.per_class:
        members = y == row.label
        assert row.samples == members.sum()
        assert row.clean == int((predicted == y)[members].sum()) / row.samples
        assert row.robust == int(exact[members].sum()) / row.samples
