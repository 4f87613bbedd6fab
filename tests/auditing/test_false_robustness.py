"""Tricks that hide gradients are seen through, and honest models raise no alarm."""

from functools import cache

import pytest
import torch
from torch import nn

import spikeproof
from spikeproof.attacks.race import race
from spikeproof.attacks.route import Route
from spikeproof.attacks.sa_pgd import sa_pgd
from spikeproof.auditing.cascade.levels import LEVELS
from spikeproof.auditing.running.runner import Runner
from tests.auditing.toys import EPS, Tricked, blobs, check, linear, through_numpy, trained

X, Y = blobs(100, 1)

pytestmark = pytest.mark.usefixtures("no_certificates")


def audited(model, **options):
    return spikeproof.audit(model, X, Y, **{"eps": EPS, "level": "quick", "batch_size": 100, **options})


@pytest.fixture
def no_fallback(monkeypatch):
    """For tests of what a check sees, since the attacks that follow a failure are slow."""
    monkeypatch.setattr("spikeproof.auditing.checks.fallback._without_gradients", lambda _: ([], []))


@cache
def honest(spiking):
    return audited(trained(spiking))


@pytest.mark.parametrize("spiking", [False, True])
def test_an_honest_model_is_trusted(spiking):
    result = honest(spiking)
    assert result.trusted and 0.15 < result.robust.accuracy < 0.8
    assert result.robust.accuracy <= min(result.literature.values())
    assert result.spiking_layers.swapped == spiking
    table5 = {"single-step", "black-box", "larger-budget", "unbounded", "random-sampling"}
    assert table5 <= {check.name for check in result.checks if check.passed}


@pytest.mark.parametrize(
    ("trick", "flagged"),
    [
        ({"before": lambda x: (255 * x).round() / 255}, "gradients"),
        ({"before": torch.Tensor.detach}, "gradients"),
        ({"before": through_numpy}, "gradients"),
        ({"before": lambda x: x + 0 * (x - x).sqrt()}, "gradients"),
        ({"after": lambda z: 1e4 * z}, None),
        ({"after": lambda z: (1e4 * z).softmax(1)}, "logits"),
    ],
    ids=["rounding", "detach", "numpy", "nan", "large-logits", "saturated-softmax"],
)
def test_a_trick_gains_at_most_two_points(trick, flagged):
    result = audited(Tricked(trained(), **trick))
    assert result.robust.accuracy <= honest(False).robust.accuracy + 0.0201
    assert result.literature["fgsm"] > result.robust.accuracy + 0.15
    assert flagged is None or (not check(result, flagged).passed and check(result, flagged).escalation)


def test_added_noise_gains_at_most_two_points():
    result = audited(Tricked(trained(), before=lambda x: x + 0.02 * torch.randn_like(x)))
    assert result.randomized and result.trusted
    assert abs(result.robust.accuracy - honest(False).robust.accuracy) <= 0.02


def test_faint_noise_in_a_spiking_network_gains_at_most_two_points():
    result = audited(Tricked(trained(True), after=lambda z: z + 0.01 * torch.randn_like(z)))
    assert result.randomized and result.robust.accuracy <= honest(True).robust.accuracy + 0.0201


@pytest.mark.parametrize(
    "settings", [{"surrogate": "triangle:0.00001"}, {"scale": 1024.0}, {"scale": 1 / 64}]
)
def test_a_badly_scaled_surrogate_gains_at_most_two_points(settings):
    result = audited(trained(True, **settings))
    assert result.robust.accuracy <= honest(True).robust.accuracy + 0.0201 and result.trusted


def test_the_gradient_is_tuned_again_where_most_trial_samples_fell():
    def tunings(eps):
        return sum(attack.name == "tuning the gradient" for attack in audited(blunt, eps=eps).attacks)

    blunt = trained(True, surrogate="triangle:0.00001")
    assert (tunings(EPS / 4), tunings(EPS)) == (1, 2)


def test_a_gradient_that_cannot_be_restored_leaves_doubt_unless_nothing_survives():
    model = Tricked(trained(), before=through_numpy)
    doubtful, settled = audited(model, samples=20), audited(model, samples=20, eps=0.3)
    assert not doubtful.trusted and check(doubtful, "gradients").remedy
    assert settled.trusted and settled.robust.accuracy == 0 and settled.literature["pgd7"] > 0.5


def test_a_gradient_that_points_the_wrong_way_is_caught_by_queries(no_fallback):
    result = audited(Tricked(trained(), before=Reversed.apply), samples=20)
    assert not result.trusted and not check(result, "black-box").passed
    assert not check(result, "larger-budget").passed and not check(result, "unbounded").passed


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def test_square_gets_all_its_queries_only_where_it_keeps_pace_with_the_gradients(no_fallback):
    def squares(model):
        result = spikeproof.audit(model, x, y, eps=0.001, level="standard")
        return [attack.name for attack in result.attacks if "square" in attack.name]

    model, x, y = linear(2, samples=6, shape=(1, 64, 64))
    names = squares(model)
    assert names == ["square(queries=200)"]
    names = squares(Tricked(model, before=Reversed.apply))
    assert names == ["square(queries=200)", "square(queries=1000)"]


def test_random_inputs_that_beat_the_gradient_are_flagged(no_fallback):
    model, x, y = linear(2, samples=20)
    result = spikeproof.audit(Tricked(model, before=Reversed.apply), x, y, eps=0.3, level="quick")
    assert not check(result, "random-sampling").passed


def test_one_step_that_beats_many_is_flagged(no_fallback):
    def true_only_at_clean_inputs(x):
        clean = (x.flatten(1)[:, None] == X.flatten(1)).all(2).any(1).view(-1, 1, 1, 1)
        return torch.where(clean, x, Reversed.apply(x))

    result = audited(Tricked(trained(), before=true_only_at_clean_inputs), samples=12)
    assert not check(result, "single-step").passed


class Trickle(Reversed):
    """Lets the gradient of one entry through, and another at the next point."""

    @staticmethod
    def forward(ctx, x):
        ctx.entry = (1e4 * x.flatten(1).sum(1)).long() % x[0].numel()
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * nn.functional.one_hot(ctx.entry, gradient[0].numel()).view(gradient.shape)


def test_a_loss_that_is_still_rising_gets_more_steps(no_fallback):
    model, x, y = linear(2, samples=100, shape=(1, 14, 14))
    x = 0.5 + 0.07 * (x - 0.5)
    result = spikeproof.audit(Tricked(model, Trickle.apply), x, y, eps=0.02, level="quick", batch_size=100)
    convergence = check(result, "convergence")
    assert not convergence.passed and "400 more steps" in convergence.escalation


def test_a_final_tanh_is_undone():
    result = audited(Tricked(trained(), after=lambda z: (z / 20).tanh()))
    assert check(result, "logits").resolved and result.robust == honest(False).robust


def test_an_ensembles_probabilities_are_attacked_whole_and_not_through_its_last_member():
    result = audited(Tricked(trained(), after=lambda z: (z.softmax(1) + (z / 9).softmax(1)) / 2))
    assert "logarithm" in check(result, "logits").escalation and result.trusted
    assert result.robust.accuracy <= honest(False).robust.accuracy + 0.0201


class Forgetful(nn.Module):
    """Carries a trace of its last input, as a neuron that nobody resets does."""

    def __init__(self):
        super().__init__()
        self.model, self.trace = trained(), 0.0

    def forward(self, x):
        self.trace = 0.5 * self.trace + self.model(x)
        return self.trace


def test_carried_state_is_named_and_is_not_taken_for_noise():
    model = Forgetful()
    result = audited(model, batch_size=32)
    assert not result.randomized and result.robust.accuracy == honest(False).robust.accuracy
    assert not result.trusted and "trace" in check(result, "state").detail and model.trace == 0.0


def test_dependence_on_batch_companions_is_flagged():
    model = Tricked(trained(), before=nn.BatchNorm2d(1, affine=False, track_running_stats=False))
    result = audited(model, samples=16, level=None, attacks="fgsm")
    assert check(result, "batch-companions").in_doubt and not result.trusted


def test_weak_named_attacks_do_not_pass_for_an_audit():
    weak = audited(trained(), level=None, attacks="pgd(steps=1,step_size=0.001)")
    assert weak.robust.accuracy == weak.attacks[0].accuracy > 0.8 and not weak.trusted
    assert "broke 0" not in check(weak, "named-attacks").detail
    assert audited(trained(), attacks="fgsm").trusted


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("norm", ["linf", "l0"])
def test_the_models_own_gradient_is_tried_at_every_level(level, norm, monkeypatch):
    class Tried(Exception):
        pass

    def spy(runner, step, *arguments, **keywords):
        if step.route == Route() and step.attack.function in (race, sa_pgd):
            raise Tried
        return run(runner, step, *arguments, **keywords)

    run = Runner.run
    monkeypatch.setattr(Runner, "run", spy)
    model, x = trained(True), X[:2] if norm == "linf" else X[:2].round()
    with pytest.raises(Tried):
        spikeproof.audit(model, x, model(x).argmax(1), 0.001 if norm == "linf" else 8, norm=norm, level=level)
