"""`Adversary` and `Bounds` in a training loop of the user's."""

import contextlib
import itertools
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import spikeproof
from spikeproof.adapters.driving import drive
from spikeproof.adapters.foreign.detection.staircases import find_staircase
from spikeproof.adapters.foreign.faster_layers import faster_layers
from spikeproof.attacks.pgd import perturb
from spikeproof.attacks.threat import Threat
from spikeproof.errors import InputError
from tests.adapters.kit import library
from tests.devices.stand_in import stand_in
from tests.hardening import networks
from tests.hardening.networks import BY_STEP, WithOurNeurons, hand_made, seeded
from tests.training import tiny

X, Y = tiny.images()["x_train"], tiny.images()["y_train"]


def test_the_adversary_finds_the_worst_corner_of_a_linear_model_as_its_weights_change():
    model = nn.Sequential(nn.Flatten(), linear := seeded(lambda: nn.Linear(64, 2)))
    x, y = X[:4] / 2 + 0.25, torch.zeros(4, dtype=torch.long)
    adversary = spikeproof.Adversary(model, x, 0.1)
    for eps in (None, 0.05):
        worst = (linear.weight[1] - linear.weight[0]).sign().view(1, 8, 8)
        torch.testing.assert_close(adversary(x, y, eps), x + (eps or 0.1) * worst)
        linear.weight.data.neg_()


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_it_takes_a_model_with_a_scripted_layer():
    model = nn.Sequential(nn.Flatten(), torch.jit.script(linear := seeded(lambda: nn.Linear(64, 2))))
    x, worst = X[:4] / 2 + 0.25, (linear.weight[1] - linear.weight[0]).sign().view(1, 8, 8)
    torch.testing.assert_close(spikeproof.Adversary(model, x, 0.1)(x, [0] * 4), x + 0.1 * worst)


def test_it_leaves_a_model_in_training_as_it_was():
    model = seeded(hand_made).train()
    model(X[:5]).sum().backward()
    membrane, gradient, generator = model[3].membrane, model[1].weight.grad.clone(), torch.get_rng_state()
    state = {key: value.clone() for key, value in model.state_dict().items()}
    with torch.no_grad():
        found = spikeproof.Adversary(model, X, 0.1, **BY_STEP)(X, Y)
    assert (found - X).abs().max() == pytest.approx(0.1) and found.min() >= 0 and not found.requires_grad
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert model[3].membrane is membrane and model[1].weight.grad.equal(gradient)
    assert all(part.training for part in model.modules()) and model[1].weight.requires_grad
    assert torch.get_rng_state().equal(generator)


def test_it_follows_statistics_and_beats_a_surrogate_that_is_too_blunt():
    def loss(x):
        model[3].membrane = 0.0
        return F.cross_entropy(sum(model(x) for _ in range(3)) / 3, Y)

    model = seeded(hand_made).eval()
    tuned, blunt, rates = (
        spikeproof.Adversary(model, X, 0.05, attack, **BY_STEP)
        for attack in ("pgd(steps=5)", "pgd(steps=5,gradient=arctan:0.01)", "pgd(steps=5,gradient=rga)")
    )
    model[2].running_var.fill_(0.02)
    assert loss(tuned(X, Y)) > loss(blunt(X, Y)) and loss(rates(X, Y)) > loss(X)


@pytest.mark.parametrize(
    ("x", "y", "message"), [(X, Y[:3], "3 labels"), (X, Y + 5, "3 classes"), (X - 1, Y, "ranges from")]
)
def test_a_batch_that_does_not_fit_is_named(x, y, message):
    model = WithOurNeurons()
    with pytest.raises(InputError, match=message):
        spikeproof.Adversary(model, X, 0.1, "fgsm(gradient=model)")(x, y)
    with pytest.raises(InputError, match=message):
        spikeproof.Bounds(model, X)(x, y, 0.1)


def test_the_bounds_hold_every_corner_follow_the_weights_and_move_no_statistics():
    model = seeded(WithOurNeurons).train()
    bounds = spikeproof.Bounds(model, X)
    model.hidden.weight.data[:, 4:] = 0
    model.hidden.weight.data *= 20
    model.hidden.bias.data += 0.7
    x, y = X[:1] / 2 + 0.25, Y[:1]
    worst = bounds(x, y, 0.2)
    F.cross_entropy(worst, y).backward()
    assert model.hidden.weight.grad.any() and not model.norm.running_mean.any() and model.norm.training
    corners = x.flatten().repeat(81, 1)
    corners[:, :4] += torch.tensor(list(itertools.product((-0.2, 0, 0.2), repeat=4)))
    logits = model.eval()(corners)
    leads = logits - logits[:, y]
    assert (leads <= worst + 1e-5).all() and (leads.amax(0) > leads[40]).any()
    torch.testing.assert_close(bounds(x, y, 0)[0], leads[40])


def test_the_bounds_follow_a_layer_that_was_replaced():
    model = seeded(WithOurNeurons).eval()
    bounds = spikeproof.Bounds(model, X)
    model.head = seeded(lambda: nn.Linear(16, 3))
    logits = model(X)
    torch.testing.assert_close(bounds(X, Y, 0), logits - logits.gather(1, Y[:, None]))


def test_a_hand_made_neuron_has_no_bounds():
    with pytest.raises(InputError, match=r"no bounds.*Adversary"):
        spikeproof.Bounds(hand_made(), X, **BY_STEP)


def test_train_takes_the_flags_and_later_commands_remember_them(cli, tmp_path):
    library("spikingjelly")
    reference = f"{networks.__file__}:spikingjelly"
    flags = "--loop", "audit", "--steps", 3, "--mean", 0.3, "--set", "at.surrogate=arctan:8"
    sizes = "--epochs", 8, "--set", "batch_size=8", "--set", "optimizer=adamw", "--set", "learning_rate=0.02"
    np.savez(tmp_path / "data.npz", **tiny.images())
    np.save(tmp_path / "all.npy", X)
    run = tmp_path / "run"
    trained = cli(
        "train",
        "--model",
        reference,
        "--data",
        tmp_path / "data.npz",
        "--defense",
        "at",
        *flags,
        *sizes,
        "--out",
        run,
    )
    assert trained.status == 0, trained.err
    assert spikeproof.load(run, code=reference)[2].running_mean.any()
    answers = cli("predict", run, tmp_path / "all.npy", "--code", reference, "--json").json["predictions"]
    assert sum(each["label"] == label for each, label in zip(answers, Y, strict=True)) >= 16
    audited = cli(
        "audit", run, "--code", reference, "--attacks", "fgsm", "--out", tmp_path / "a", "--json"
    ).json
    assert audited["spiking_layers"]["swapped"] == 1


def test_a_silent_network_with_folded_steps_keeps_its_samples_apart():
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 3), nn.ReLU())
    model[1].bias.data.fill_(-100)
    called = drive(model, X, layout="N*T", steps=2).module()
    model[1].bias.data.fill_(1)
    torch.testing.assert_close(called(X), model(X))


@pytest.mark.parametrize("kind", ["cuda", "mps"])
def test_both_run_on_a_stand_in_for_a_gpu(kind):
    with stand_in(kind):
        x, y = X.to(kind), Y.to(kind)
        for attack in ("pgd(steps=1)", "fgsm(gradient=rga)"):
            found = spikeproof.Adversary(seeded(hand_made).to(kind), x, 0.1, attack, **BY_STEP)(x, y)
            assert found.device.type == kind and (found - x).abs().max().item() == pytest.approx(0.1)
        model = seeded(WithOurNeurons).to(kind)
        F.cross_entropy(spikeproof.Bounds(model, x)(x, y, 0.1), y).backward()
        assert model.head.bias.grad.any()


def test_a_built_in_model_refuses_the_flags(tmp_path):
    with pytest.raises(InputError, match="loop, steps: only a model of your own"):
        tiny.train(tmp_path, **BY_STEP)


def test_faster_layers_keep_the_values_and_their_order_in_memory():
    model = seeded(lambda: nn.Sequential(nn.Conv2d(1, 16, 4, 2, 1), nn.Linear(4, 3))).requires_grad_(False)
    x, found = X.clone().requires_grad_(), []
    for way in (contextlib.nullcontext(), faster_layers(model)):
        with way:
            logits = model[1](model[0](x).view(-1, 4))
        found.append((logits, *torch.autograd.grad(logits.sum(), x)))
    torch.testing.assert_close(found[0][0], found[1][0])
    assert (found[0][1] - found[1][1]).norm() < 0.02 * found[0][1].norm()
    assert "_conv_forward" not in vars(model[0]) and "forward" not in vars(model[1])


@pytest.mark.parametrize(("most", "beyond"), [(3, 15.2), (math.inf, 0.2)])
def test_an_even_staircase_gives_the_distance_to_its_nearest_threshold(most, beyond):
    stairs = find_staircase(lambda v: (2 * v).floor().clamp(0, most), torch.zeros(4, 256), None)
    distances, factor = stairs.nearest_edge(torch.tensor([-1.0, 0.6, 0.9, 9.1]))
    assert [*distances.tolist(), factor] == pytest.approx([-3, 0.2, -0.2, beyond, 2], abs=0.01)
    uneven = find_staircase(lambda v: v.clamp(0, 3).square().floor(), torch.zeros(4, 256), None)
    assert uneven.nearest_edge(distances) is None


@pytest.mark.parametrize(("high", "expected"), [(3, [0, 3, 0, 0]), (math.inf, [0, 2, 0, 0])])
@pytest.mark.parametrize("steps", [1, 2])
def test_under_l0_training_changes_the_entries_that_gain_most(high, expected, steps):
    x, slope = torch.tensor([[2.0, 0, 0, 0]]), torch.tensor([-2.0, 3, -9, 1])
    found = perturb(lambda at: at @ slope, x, Threat("l0", 2, 0, high), steps=steps, step_size=1)
    assert found.tolist() == [expected]
