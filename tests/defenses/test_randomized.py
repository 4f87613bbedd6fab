"""PNI, Adv-BNN, Learn2Perturb and TRADES, each against its defining equation."""

import math
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.distributions import Categorical, Normal, kl_divergence
from torch.nn.functional import cross_entropy
from torch.utils._python_dispatch import TorchDispatchMode

import spikeproof
from spikeproof.defenses.adv_bnn import AdvBnn
from spikeproof.defenses.catalog import DEFENSES
from spikeproof.defenses.learn2perturb import Learn2Perturb
from spikeproof.defenses.pni import Pni
from spikeproof.defenses.trades import Trades
from spikeproof.errors import InputError
from spikeproof.nn.noise import FeatureNoise, ParametricNoise
from spikeproof.nn.random import random_layers, seeded_draws
from spikeproof.runs.recipe import Recipe
from spikeproof.training.update import Updater
from tests.defenses.garments import accuracy_after_training
from tests.defenses.test_at import step_for
from tests.training import tiny

RANDOMIZED = ["pni", "adv-bnn", "learn2perturb"]


def linear(*rows):
    model = nn.Linear(len(rows[0]), len(rows), bias=False)
    model.weight.data = torch.tensor(rows)
    return model


def defended(defense, name="convnet", width=0.125):
    model = spikeproof.build(name, shape=(1, 8, 8), classes=3, width=width)
    defense.modify(model)
    return model


def garments(model, **fields):
    return step_for(model, tiny.images()["x_test"], tiny.images()["y_test"], **fields)


def whole_loss(defense, step):
    return defense.loss(step, step.task_loss(step.logits))


def test_pni_adds_noise_of_a_times_the_layers_deviation_and_passes_no_gradient_through_it():
    layer = nn.Linear(300, 200).eval()
    weight, bias = layer.weight.detach().clone(), layer.bias
    Pni().modify(layer)
    noisy = layer.weight
    noise = (noisy - weight).detach()
    assert float(noise.std() / weight.std()) == pytest.approx(0.25, rel=0.02)
    assert abs(noise.mean()) < 1e-3 and layer.bias is bias
    noisy.sum().backward()
    parametrized = layer.parametrizations.weight
    assert parametrized.original.grad.eq(1).all()
    assert float(parametrized[0].scale.grad) == pytest.approx(float(noise.sum()) / 0.25, abs=1e-3)


@pytest.mark.parametrize(
    ("per", "added"), [("layer", [1] * 4), ("channel", [4, 8, 16, 3]), ("element", [36, 288, 1152, 48])]
)
def test_pni_has_scales_for_convolutions_and_linear_layers_alone(per, added):
    model = defended(Pni(per=per))
    assert [m.scale.numel() for m in model.modules() if isinstance(m, ParametricNoise)] == added


@pytest.mark.parametrize(("defense", "suffix"), [(Pni(), "scale"), (Learn2Perturb(), "theta")])
def test_noise_levels_alone_escape_weight_decay(defense, suffix):
    model = defended(defense)
    groups = [optimizer.param_groups[0] for optimizer in Updater(Recipe(), model, [defense]).optimizers]
    decay = {parameter: group["weight_decay"] for group in groups for parameter in group["params"]}
    assert all((decay[p] == 0) == name.endswith(suffix) for name, p in model.named_parameters())


@pytest.mark.parametrize("defense", [Pni(), Learn2Perturb()])
def test_half_the_loss_is_adversarial_to_the_predicted_label_once_the_warm_up_is_over(defense):
    model, x, wrong_label = linear([1.0, -1.0], [0.0, 0.0]), torch.tensor([[0.7, 0.3]]), torch.tensor([1])
    early = step_for(model, x, wrong_label, progress=0.02)
    assert defense.craft(early) is x
    torch.testing.assert_close(whole_loss(defense, early), cross_entropy(model(x), wrong_label))
    late = replace(early, progress=0.06)
    crafted = defense.craft(late)
    torch.testing.assert_close(crafted, torch.tensor([[0.6, 0.4]]))
    halves = (math.log1p(math.exp(0.4)) + math.log1p(math.exp(0.2))) / 2
    assert whole_loss(defense, replace(late, x=crafted)).item() == pytest.approx(halves)


def test_adv_bnn_samples_every_weight_and_bias_around_its_mean():
    model = nn.Sequential(nn.Linear(4, 5000), nn.BatchNorm1d(5000)).eval()
    means = [parameter.detach().clone() for parameter in model.parameters()]
    AdvBnn(prior=0.1).modify(model)
    for drawn, mean in zip(
        (getattr(m, name) for m in model for name in ("weight", "bias")), means, strict=True
    ):
        deviation, offset = torch.std_mean(drawn.detach() - mean)
        assert deviation == pytest.approx(0.1, rel=0.05) and abs(offset) < 0.01


@pytest.mark.parametrize(("scope", "prefix"), [("all", "layers"), ("last", "layers.head")])
def test_adv_bnn_adds_the_kl_to_its_prior_per_training_sample(scope, prefix):
    defense = AdvBnn(alpha=0.3, kl=scope, prior=0.05)
    model = defended(defense)
    parameters, expected = dict(model.named_parameters()), 0
    for name, mean in parameters.items():
        if name.startswith(prefix) and name.endswith("original"):
            log_deviation = parameters[name.replace("original", "0.log_deviation")]
            log_deviation.data += torch.linspace(-1, 1, mean.numel()).view(mean.shape)
            expected += kl_divergence(Normal(mean, log_deviation.exp()), Normal(0.0, 0.05)).sum()
    loss = defense.loss(garments(model, samples=500), torch.tensor(2.0))
    torch.testing.assert_close(loss, 2 + 0.3 / 500 * expected)


def test_learn2perturb_adds_one_draw_for_the_whole_batch():
    theta = torch.tensor([0.1, 2.0]).repeat(20_000, 1)
    noise = (FeatureNoise(theta).eval()(torch.ones(2, 3, 20_000, 2)) - 1).detach()
    assert torch.equal(noise[0, 0], noise[1, 2])
    assert noise[0, 0].std(0).tolist() == pytest.approx([0.1, 2.0], rel=0.02)


def test_learn2perturb_sits_before_the_relu_of_the_stem_and_of_each_block():
    model = defended(Learn2Perturb(), "resnet20", width=1)
    shapes = [tuple(layer.theta.shape) for layer in random_layers(model)]
    assert shapes == [(16, 8, 8)] * 4 + [(32, 4, 4)] * 3 + [(64, 2, 2)] * 3
    assert all(model.output_of(name, torch.rand(2, 1, 8, 8)).min() == 0 for name in ("stem", "stage3"))


@pytest.mark.parametrize(("epoch", "tau"), [(11, 1), (12, 1.5), (14, 25 / 12)])
def test_learn2perturb_first_raises_theta_by_the_regularizer_alone(epoch, tau):
    defense = Learn2Perturb(gamma=0.5)
    model, after_each = defended(defense), []
    weights = model.layers.head[1].weight.detach().clone()
    updater = Updater(Recipe(learning_rate=0.1), model, [defense])
    updater.optimizers[-1].register_step_post_hook(
        lambda *_: after_each.append(
            (random_layers(model)[0].theta.detach().clone(), model.layers.head[1].weight.clone())
        )
    )
    updater(garments(model, epoch=epoch, epochs=350, progress=(epoch - 0.5) / 350))
    (theta, unmoved), (later_theta, moved) = after_each
    torch.testing.assert_close(theta, torch.full_like(theta, 0.25 + 0.1 * 0.5 / tau / (2 * math.sqrt(0.25))))
    assert torch.equal(unmoved, weights) and not torch.equal(moved, weights)
    assert later_theta.unique().numel() > 1


def test_learn2perturb_trains_without_noise_at_first_and_keeps_theta_above_its_floor():
    defense = Learn2Perturb(floor=0.25)
    model = defended(defense)
    updater, layer = Updater(Recipe(), model, [defense]), random_layers(model)[0]
    updater(garments(model, progress=0.02))
    assert layer.draws == 0 and layer.theta.eq(0.25).all() and layer.enabled
    updater(garments(model, progress=0.5))
    assert layer.theta.min() == 0.25 < layer.theta.max()


@pytest.mark.parametrize("per_step", [True, False])
def test_the_trades_loss_and_its_gradient(per_step):
    model = defended(Trades(), "spiking-convnet")
    step = garments(model, per_step_loss=per_step)
    step = replace(step, x=step.x.flip(-2))
    clean, adversarial = (model.step_logits(x) for x in (step.clean, step.x))
    if not per_step:
        clean, adversarial = clean.mean(0, keepdim=True), adversarial.mean(0, keepdim=True)
    p, q = Categorical(logits=clean), Categorical(logits=adversarial)
    expected, found = (6 * kl_divergence(p, q) - p.log_prob(step.y)).mean(), whole_loss(Trades(), step)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(loss, model.layers.head[1].weight) for loss in (found, expected))
    )


def test_the_trades_attack_reaches_a_corner_of_highest_kl_whatever_the_label():
    model, x = linear([1.0, -2.0, 3.0], [0.0, 0.0, 0.0]), torch.full((16, 3), 0.5)
    crafted = [Trades().craft(step_for(model, x, torch.full((16,), label))) for label in (0, 1)]
    assert torch.equal(*crafted)
    shifts = (model(crafted[0]) - model(x))[:, 0].detach()
    torch.testing.assert_close(shifts.abs(), torch.full((16,), 0.6))
    assert shifts.min() < 0 < shifts.max()


def test_the_trades_attack_moves_every_input_of_a_spiking_network():
    model = defended(Trades(), "spiking-convnet", width=0.25)
    step = garments(model)
    for _ in range(30):
        model(step.x)
    assert ((Trades().craft(step) - step.x).flatten(1).abs().mean(1) > 0.03).all()


@pytest.mark.parametrize("name", RANDOMIZED)
@pytest.mark.parametrize(
    "network", ["resnet20", "wrn34-10", "vit-s", "spiking-convnet", "spiking-nf-resnet18"]
)
def test_each_pass_takes_one_draw_per_layer_and_a_draw_can_be_held(name, network):
    model, x = defended(DEFENSES[name](), network, width=1 / 32).eval(), tiny.images()["x_test"]
    before = [layer.draws for layer in random_layers(model)]
    model(x).sum().backward()
    assert [layer.draws - 1 for layer in random_layers(model)] == before != []
    assert all(parameter.grad is not None for parameter in model.parameters())
    with torch.no_grad(), seeded_draws(model, 1, hold=True):
        assert torch.equal(model(x), model(x))


@pytest.mark.parametrize("name", [*RANDOMIZED, "trades", "ctrw"])
def test_a_training_step_reads_no_value_back_from_the_device(name):
    class NoReading(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            assert not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(function.tags)
            return function(*arguments, **keywords or {})

    defense = DEFENSES[name](**{} if name == "ctrw" else {"steps": 1})
    model = defended(defense)
    updater, step = Updater(Recipe(), model, [defense]), garments(model, progress=0.5)
    with NoReading():
        updater(step)
        with pytest.raises(AssertionError):
            step.x.sum().item()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"defense": "pni,at"}, "pni and at cannot be combined"),
        ({"defense": "trades,adv-bnn"}, "cannot be combined"),
        ({"defense": "trades", "trades": {"random_start": False}}, "random_start"),
        ({"defense": "learn2perturb", "learn2perturb": {"noise_from": 0.5}}, "noise_from is 0.5"),
        ({"defense": "pni", "model": nn.Sequential(nn.Flatten(), nn.PReLU()), "width": None}, "has none"),
    ],
)
def test_senseless_requests_are_refused(tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        tiny.train(tmp_path, **settings)


@pytest.mark.parametrize("name", [*RANDOMIZED, "trades", "ctrw"])
def test_each_learns_real_images(tmp_path, name):
    """Ten classes, so chance is 10%."""
    shorter_attack = {} if name == "ctrw" else {name: {"steps": 2}}
    small = {"model": "convnet", "width": 0.25, "epochs": 2, "learning_rate": 0.05}
    assert accuracy_after_training(tmp_path, defense=name, **small, **shorter_attack) > 0.2
