"""What holds for every entry of ATTACKS. A new attack is tested by being listed there."""

import random
from functools import cache

import numpy as np
import pytest
import torch
from torch import nn

from spikeproof.attacks.catalog import ATTACKS
from spikeproof.attacks.losses import margin
from spikeproof.attacks.route import Route
from spikeproof.attacks.target import Access
from spikeproof.attacks.threat import COUNTED, Threat
from spikeproof.nn.gradients import ASSG, RULES
from tests.attacks import bench
from tests.attacks.bench import FRAMES, IMAGE, Mapped, inputs, labels, launch, linear, run, short, threat_for

spiking = cache(bench.spiking)

PAIRS = [
    (name, norm) for name, attack in ATTACKS.items() for norm in attack.norms[: None if attack.bounded else 1]
]
BOUNDED = [(name, norm) for name, norm in PAIRS if ATTACKS[name].bounded]
WITH_GRADIENTS = [name for name, attack in ATTACKS.items() if not attack.queries]
# These try each wrong class in turn, so that a linear model leaves them nothing to miss.
EXACT_FOR_ANY_CLASSES = ("apgd-t", "fab")

every_pair = pytest.mark.parametrize(("name", "norm"), PAIRS)
every_attack = pytest.mark.parametrize("name", ATTACKS)


def case(name, norm=None, shape=None, make=linear):
    """Model, inputs, labels and threat; event frames where the attack needs them."""
    norm = norm or ATTACKS[name].norms[0]
    shape = shape or (FRAMES if norm in COUNTED else IMAGE)
    model, x = make(shape), inputs(shape)
    return model, x, labels(model, x), threat_for(norm, shape)


def allowed(name, x_adv, x, threat):
    limits = threat if ATTACKS[name].bounded else Threat("linf", torch.inf, threat.low, threat.high)
    return x_adv.shape == x.shape and x_adv.dtype == x.dtype and bool(limits.contains(x_adv, x).all())


@every_pair
def test_proposals_keep_to_budget_and_range_on_a_spiking_model(name, norm):
    model, x, y, threat = case(name, norm, make=spiking)
    x_adv = run(name, model, x, y, threat, **short(name))
    assert allowed(name, x_adv, x, threat)
    assert not x_adv.equal(x)
    assert not x_adv.requires_grad


@every_pair
def test_event_counts_are_never_negative_nor_clipped_to_one(name, norm):
    model, x, y, threat = case(name, norm, FRAMES)
    x_adv = run(name, watched := Mapped(model), x, y, threat, **short(name))
    assert torch.cat(watched.seen).min() >= 0
    assert allowed(name, x_adv, x, threat)
    assert x_adv.max() > 2 if norm == "shift" else (x_adv[x == 3] > 2).float().mean() > 0.5


@pytest.mark.parametrize(("name", "norm"), [pair for pair in PAIRS if pair[1] not in COUNTED])
@pytest.mark.parametrize("shape", [(7,), (1, 1, 1), (5, 4), (3, 2, 17), (1, 13, 1)])
def test_any_shape_of_input(name, norm, shape):
    model, x, y, threat = case(name, norm, shape)
    assert allowed(name, run(name, model, x, y, threat, **short(name)), x, threat)


@every_pair
def test_inputs_that_are_not_contiguous(name, norm):
    model, x, y, threat = case(name, norm)
    strided = x.transpose(-1, -3).contiguous().transpose(-1, -3)
    expected = run(name, model, x, y, threat, **short(name))
    torch.testing.assert_close(run(name, model, strided, y, threat, **short(name)), expected)


@pytest.mark.parametrize(("name", "norm"), BOUNDED)
def test_eps_zero_returns_the_input(name, norm):
    model, x, y, threat = case(name, norm)
    assert run(name, model, x, y, Threat(norm, 0, high=threat.high), **short(name)).equal(x)


def linear_task(norm, classes):
    """Samples on both sides of the exact answer, and none within a hair of it."""
    shape = FRAMES if norm in COUNTED else IMAGE
    model = linear(shape, classes)
    x = inputs(shape, 24, low=0.3, high=0.7) if norm == "l2" else inputs(shape, 24).clamp_max(1)
    if norm == "shift":
        # With a weak part that depends on the frame, not every sample can be broken.
        frames = model[1].weight.view(classes, FRAMES[0], -1)
        frames.lerp_(frames.mean(1, keepdim=True), 0.97)
    y = labels(model, x)
    threat = threat_for(
        norm, shape, {"linf": 0.02, "l2": 0.07, "l0": 4 if classes == 2 else 2, "shift": 1}[norm]
    )
    lead = bench.best_lead(model, x, y, threat)
    clear = lead.abs() > 0.02
    assert 3 <= (lead[clear] > 0).sum() <= clear.sum() - 3
    return model, x[clear], y[clear], threat, lead[clear] > 0


@pytest.mark.parametrize(("name", "norm"), [pair for pair in BOUNDED if pair[0] in WITH_GRADIENTS])
def test_gradient_attacks_find_the_exact_answer_for_two_classes(name, norm):
    model, x, y, threat, breakable = linear_task(norm, 2)
    assert (labels(model, run(name, model, x, y, threat)) != y).equal(breakable)


@pytest.mark.parametrize("name", EXACT_FOR_ANY_CLASSES)
@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("classes", [3, 4, 10])
def test_targeted_attacks_find_the_exact_answer_for_more_classes(name, norm, classes):
    model, x, y, threat, breakable = linear_task(norm, classes)
    assert (labels(model, run(name, model, x, y, threat, steps=20)) != y).equal(breakable)


@every_attack
@pytest.mark.parametrize("classes", [2, 3, 4])
def test_few_classes_and_tied_logits(name, classes):
    model, x, y, threat = case(name, make=lambda shape: linear(shape, classes))
    # All logits are zero, as with silent output neurons, yet they have a gradient.
    tied = Mapped(model, lambda logits: logits - logits.detach())
    x_adv, target = launch(name, tied, x, torch.zeros_like(y), threat, **short(name))
    assert allowed(name, x_adv, x, threat)
    assert not target.trace.dead_share().any()


@pytest.mark.parametrize("name", WITH_GRADIENTS)
@pytest.mark.parametrize("factor", [0.0, torch.nan, torch.inf])
def test_dead_gradients_are_counted_and_do_no_harm(name, factor):
    def spoil(logits):
        if logits.requires_grad:
            logits.register_hook(lambda gradient: gradient * factor)
        return logits

    model, x, y, threat = case(name)
    x_adv, target = launch(name, Mapped(model, spoil), x, y, threat, **short(name))
    assert allowed(name, x_adv, x, threat)
    assert (target.trace.dead_share() == 1).all()


@every_pair
def test_a_samples_result_is_the_same_alone_and_in_a_batch(name, norm):
    # Double precision, so that the order of a sum cannot turn a spike or a sign.
    model, x, y, threat = case(name, norm, make=bench.spiking)
    model, x, access = model.double(), x[:3].double(), Access(Route(ASSG()))
    together = run(name, model, x, y[:3], threat, access, **short(name))
    alone = [run(name, model, x[[i]], y[[i]], threat, access, [i], **short(name)) for i in range(3)]
    torch.testing.assert_close(torch.cat(alone), together, atol=1e-5, rtol=0)


@pytest.mark.parametrize("name", [name for name, attack in ATTACKS.items() if attack.refills])
def test_refilling_changes_no_result(name):
    model, x, y, threat = case(name, make=bench.spiking)
    model, x, threat = model.double(), x.double(), Threat("linf", 0.004)
    whole, pieces = (
        run(name, model, x, y, threat, Access(Route(ASSG()), batch_size=size), **short(name))
        for size in (6, 2)
    )
    assert 0 < (labels(model, whole) != y).sum() < len(x)
    torch.testing.assert_close(pieces, whole, atol=1e-5, rtol=0)


@every_attack
def test_the_caller_finds_everything_as_it_was(name):
    model, x, y, threat = case(name, make=bench.spiking)
    model.train()
    weights = {key: value.clone() for key, value in model.state_dict().items()}
    torch_state, numpy_state, python_state = (
        torch.get_rng_state(),
        np.random.get_state()[1],
        random.getstate(),
    )
    with torch.no_grad():
        first = run(name, model, x, y, threat, **short(name))
    assert torch.get_rng_state().equal(torch_state)
    assert (np.random.get_state()[1] == numpy_state).all()
    assert random.getstate() == python_state
    assert all(module.training for module in model.modules())
    assert all(weight.requires_grad and weight.grad is None for weight in model.parameters())
    assert all(value.equal(weights[key]) for key, value in model.state_dict().items())
    assert run(name, model, x, y, threat, **short(name)).equal(first)


@pytest.mark.parametrize("name", WITH_GRADIENTS)
def test_every_spike_gradient_plugs_in(name):
    model, x, y, threat = case(name, make=spiking)
    seen = []
    for rule in RULES:
        gradients = []
        watched = nn.Sequential(nn.Identity(), model)

        def watch(_, __, x, gradients=gradients):
            if x.requires_grad:
                x.register_hook(gradients.append)

        watched[0].register_forward_hook(watch)
        settings = {**short(name), **({"steps": 2} if "steps" in short(name) else {})}
        assert allowed(
            name,
            run(name, watched, x[:2], y[:2], threat, Access(Route(RULES[rule]())), **settings),
            x[:2],
            threat,
        )
        assert gradients[0].any()
        assert not any(gradients[0].equal(other) for other in seen), rule
        seen.append(gradients[0])


@pytest.mark.parametrize("name", [name for name, attack in ATTACKS.items() if attack.queries])
def test_query_attacks_take_no_gradient(name):
    _, target = launch(name, *case(name), **short(name))
    assert target.trace.backward == 0 < target.trace.forward


@pytest.mark.parametrize(("name", "norm"), BOUNDED)
def test_a_lucky_draw_ends_no_attack(name, norm):
    """Each label is wrong from the start, by a little. The attack must still push on."""
    model, x, _, threat = case(name, norm)
    y = model(x).topk(2).indices[:, 1]
    noisy = Mapped(model, lambda logits: logits + 0.01 * torch.randn_like(logits))
    x_adv = run(name, noisy, x, y, threat, Access(draws=2), **short(name))
    assert allowed(name, x_adv, x, threat)
    assert (x_adv != x).flatten(1).any(1).all()
    assert margin(model(x_adv), y).mean() > margin(model(x), y).mean()


@pytest.mark.parametrize(("name", "norm"), PAIRS)
def test_one_held_draw_as_the_batch_shrinks(name, norm):
    model, x, y, threat = case(name, norm)
    noisy = Mapped(model, lambda logits: logits + 0.1 * torch.randn_like(logits))
    assert allowed(name, run(name, noisy, x, y, threat, Access(draws=1, held=True), **short(name)), x, threat)


@pytest.mark.parametrize(("name", "norm"), [pair for pair in PAIRS if pair[1] in ("linf", "l2")])
@pytest.mark.parametrize(("low", "high"), [(-3.0, 5.0), (-torch.inf, torch.inf), (-torch.inf, 5.0)])
def test_signals_keep_to_a_range_of_their_own(name, norm, low, high):
    model, x, threat = linear((3, 20)), inputs((3, 20), low=-3, high=5), Threat(norm, 0.5, low, high)
    x_adv = run(name, model, x, labels(model, x), threat, **short(name))
    assert allowed(name, x_adv, x, threat)
    assert not x_adv.equal(x) and (x_adv[x == -3] < -2).float().mean() > 0.3
