"""Threats, the attack interface and the gradients that plug into it."""

from functools import partial

import pytest
import torch

from spikeproof.adapters.adapter import Adapter
from spikeproof.attacks.choice import SURROGATES, ChoosingTarget
from spikeproof.attacks.estimate import EstimatingTarget
from spikeproof.attacks.losses import cross_entropy, margin
from spikeproof.attacks.pgd import perturb
from spikeproof.attacks.route import Route
from spikeproof.attacks.sa_pgd import checkpoints
from spikeproof.attacks.target import Access, Target
from spikeproof.attacks.threat import Threat, parse_eps
from spikeproof.attacks.trace import AttackTrace
from spikeproof.nn.gradients import ASSG
from tests.auditing.toys import blobs, exactly_robust, linear, trained

X, Y = blobs(12, 1)
THREAT = Threat("linf", 0.1)


def slope(model, x=X, y=Y, kind=Target, **route):
    return kind(Adapter(model), x, y, THREAT, Access(Route(**route))).gradient(x, partial(cross_entropy, y=y))


@pytest.mark.parametrize("text", ["8/255,0.5", "0.5 8/255", "[8/255, 0.5, 0.5]", [0.5, "8/255"]])
def test_eps_is_read_as_people_write_it(text):
    assert parse_eps(text) == [8 / 255, 0.5]


def test_l2_projection_spends_what_clipping_saves():
    x, far = torch.tensor([[0.7, 0.0]]), torch.tensor([[9.7, 9.0]])
    assert Threat("l2", 0.5).project(far, x)[0].tolist() == pytest.approx([1.0, 0.4])
    assert Threat("l2", 5).project(far, x)[0].tolist() == [1, 1]


@pytest.mark.parametrize(
    "threat", [THREAT, Threat("l2", 0.5), Threat("l0", 3, high=torch.inf), Threat("l2", 0)]
)
def test_projections_and_starts_are_allowed_and_far_points_are_not(threat):
    x, generator = X.round(), torch.Generator().manual_seed(0)
    far = x + 3 * torch.randn(x.shape, generator=generator)
    assert threat.contains(threat.project(far, x), x).all() and not threat.contains(far.clamp(0, 1), x).any()
    assert threat.contains(threat.random_start(x, generator), x).all()
    assert not threat.contains(x * torch.nan, x).any()


def test_bare_pgd_reaches_a_linear_models_worst_corner():
    model, x, y = linear(2)
    x_adv = perturb(lambda z: margin(model(z), y), x, Threat("linf", 0.03), steps=4, step_size=0.02)
    assert torch.equal(model(x_adv).argmax(1) == y, exactly_robust(model, x, y, 0.03))


def test_the_step_size_halves_on_apgds_schedule():
    assert checkpoints(100) == [22, 41, 57, 70, 80, 87, 93, 99]


def test_a_samples_gradient_is_the_same_alone_and_in_a_batch():
    assert torch.allclose(slope(trained(), X[:1], Y[:1]).gradient, slope(trained()).gradient[:1], atol=1e-6)


def test_a_detached_reset_changes_the_gradient_alone_and_only_for_the_call():
    model, built_so = trained(True), trained(True)
    built_so.neuron.detach_reset = True
    detached, usual = slope(model, detach_reset=True), slope(model)
    assert torch.equal(detached.gradient, slope(built_so).gradient) and torch.equal(
        detached.logits, usual.logits
    )
    assert not torch.allclose(detached.gradient, usual.gradient)


def test_adaptive_statistics_follow_their_samples_through_a_refill():
    def last_gradient(*passes):
        target = Target(Adapter(trained(True)), X, Y, THREAT, Access(Route(ASSG())))
        for rows in map(torch.tensor, passes):
            gradient = target.gradient(X[rows], partial(margin, y=Y[rows]), rows).gradient
        return gradient

    moved = last_gradient([0, 1, 2], [3, 1, 2], [2, 4, 3, 5])
    for place, passes in enumerate([[[2]] * 3, [[4]], [[3]] * 2, [[5]]]):
        assert torch.allclose(moved[place], last_gradient(*passes)[0], atol=1e-5)
    assert not torch.allclose(moved[0], last_gradient([2])[0], atol=1e-3)


def test_the_choice_of_surrogate_takes_each_samples_best_trial_step():
    def after_step(gradient):
        return cross_entropy(trained(True)(THREAT.project(X + 0.025 * gradient.sign(), X)), Y)

    each = torch.stack([after_step(slope(trained(True), gradient=name).gradient) for name in SURROGATES])
    assert torch.equal(after_step(slope(trained(True), kind=ChoosingTarget).gradient), each.amax(0))
    assert each.argmax(0).unique().numel() > 1


@pytest.mark.parametrize(("shape", "least_cosine"), [((1, 6, 6), 0.999), ((1, 14, 14), 0.5)])
def test_finite_differences_point_along_the_gradient(shape, least_cosine):
    model, x, y = linear(2, samples=4, shape=shape)
    estimate, exact = slope(model, x, y, EstimatingTarget).gradient, slope(model, x, y).gradient
    assert torch.cosine_similarity(estimate.flatten(1), exact.flatten(1)).min() > least_cosine


def test_the_trace_sees_dead_gradients_and_late_gains_at_every_step():
    trace, rows = AttackTrace(torch.zeros(2, dtype=torch.long)), torch.arange(2)
    for rival, gradient in zip([-4.0, -3.0, -3.5, -1.0], [1.0, 0.0, torch.nan, 1.0], strict=True):
        trace.note(rows, torch.tensor([[0, rival], [0, -1]]), torch.tensor([[gradient], [1.0]]))
    assert trace.dead_share().tolist() == [0.5, 0] and trace.late_gain().tolist() == [2, 0]
