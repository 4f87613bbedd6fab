import contextlib
import math

import pytest
import torch

import spikeproof
from spikeproof.attacks.threat import Threat
from spikeproof.defenses.base import Step
from spikeproof.defenses.ibp import IntervalTraining
from spikeproof.graph import walk
from spikeproof.graph.bounds.arithmetic import EXACT
from spikeproof.graph.bounds.proportional import with_proportional_steps
from spikeproof.graph.bounds.rescaling import recentre, step_shares
from spikeproof.graph.bounds.sharpening import can_sharpen, sharpen
from spikeproof.graph.bounds.training import training_margins
from spikeproof.nn import LIF
from spikeproof.nn.backend import reference_kernels
from spikeproof.nn.kernels import counts
from spikeproof.nn.modes import batch_norms
from tests.graph.bounds.networks import NEURONS, Stack, bounds
from tests.training import tiny

THREAT = Threat("linf", 0.003)


def setting(name, frames, neuron):
    shape = (*frames, 2, 8, 12)
    model = spikeproof.build(name, shape=shape, classes=3, width=0.3, steps=3, neuron=NEURONS[neuron])
    generator = torch.Generator().manual_seed(0)
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm1d | torch.nn.BatchNorm2d):
            torch.nn.init.uniform_(layer.weight, -0.5, 0.5, generator=generator)
    return model, torch.rand(5, *shape, generator=generator), torch.arange(5) % 3


@pytest.mark.parametrize("rates", [False, True])
@pytest.mark.parametrize(("frames", "neuron"), [((), "counting"), ((3,), "counting-scaled")])
def test_the_kernel_matches_the_reference(frames, neuron, rates, monkeypatch):
    model, x, y = setting("spiking-compact", frames, neuron)
    graph, results = walk(model, x), []
    for path in (contextlib.nullcontext, reference_kernels):
        with path():
            found = training_margins(graph.current(), x, y, THREAT, rates).lowest
        results.append((found, torch.autograd.grad(found.sin().sum(), [*model.parameters()])))
        monkeypatch.setattr(counts, "bound_spikes", None)
    assert all(gradient.any() for gradient in results[0][1])
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("neuron", ["counting", "leaky"])
def test_training_sees_the_bounds_of_the_model_that_it_leaves(neuron, monkeypatch):
    monkeypatch.setattr("spikeproof.graph.bounds.training.MOMENTUM", 1.0)
    model, x, y = setting("spiking-convnet", (), neuron)
    trained_on = training_margins(walk(model, x).current(), x, y, THREAT).lowest
    proved = bounds(model.eval(), x, y, THREAT, EXACT).float()
    assert (trained_on <= proved + 1e-5).all()
    assert neuron == "leaky" or torch.allclose(trained_on, proved, atol=1e-5)


def test_winograds_form_gives_the_bounds_of_the_direct_one():
    torch.manual_seed(0)
    model = Stack(torch.nn.Conv2d(32, 64, 3, padding=1), torch.nn.AvgPool2d(14), torch.nn.Flatten(), steps=1)
    x, y = torch.rand(64, 32, 14, 14), torch.arange(64)
    weight = model.layers[0][0].weight
    if not torch.backends.mkl.is_available():
        pytest.skip("needs Winograd's form")
    graph, results = walk(model, x), []
    for path in (contextlib.nullcontext, reference_kernels):
        with path():
            found = training_margins(graph.current(), x, y, THREAT).lowest
        results.append((found, torch.autograd.grad(found.sin().mean(), weight)))
    assert not torch.equal(results[0][0], results[1][0])
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)


def test_a_sharpened_run_is_not_averaged(tmp_path):
    with pytest.raises(spikeproof.InputError, match="ibp and ema cannot be combined"):
        tiny.train(tmp_path, defense=["ibp", "ema"], ibp={"sharpen": 8})


def test_a_model_without_bounds_is_refused(tmp_path):
    with pytest.raises(spikeproof.InputError, match=r"ibp needs bounds for every layer.*random at inference"):
        tiny.train(tmp_path, defense="ibp", encoder="rate")


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"defense": "ibp", "norm": "l2"}, "and not l2"),
        ({"defense": "ibp", "norm": "l0"}, "may take any count"),
        ({"defense": "hire", "norm": "shift"}, "adds noise"),
        ({"defense": "ibp", "norm": "shift", "data": tiny.images()}, "holds none"),
    ],
)
def test_a_threat_that_cannot_be_trained_against_is_refused(settings, reason, tmp_path):
    with pytest.raises(spikeproof.InputError, match=reason):
        tiny.train(tmp_path / "run", **{"data": tiny.frames(), "eps": 1, **settings})
    assert not (tmp_path / "run").exists()


def test_a_step_grows_with_the_root_of_the_weights_share():
    weight = torch.nn.Parameter(torch.tensor([[0.02, -1.98], [0.0, 0.0]]))
    weight.grad = torch.ones(2, 2)
    with_proportional_steps(torch.optim.SGD([weight], 0.1)).step()
    expected = [[0.02 - 0.1 * 0.2, -1.98 - 0.1 * 2**0.5], [-0.1 * 0.02**0.5] * 2]
    torch.testing.assert_close(weight.data, torch.tensor(expected))


@pytest.mark.parametrize(("proportional", "moved"), [(False, [0.1, 0.1]), (True, [0.02, 0.1 * 2**0.5])])
def test_decay_shrinks_each_hidden_weight_by_one_share_of_the_current_rate(proportional, moved):
    hidden, head = torch.nn.Linear(2, 1), torch.nn.Linear(1, 2)
    hidden.weight.data, hidden.weight.grad = torch.tensor([[0.02, -1.98]]), torch.ones(1, 2)
    defense = IntervalTraining(decay=0.5, proportional=proportional)
    (optimizer,) = defense.optimizers(
        torch.nn.Sequential(hidden, head), lambda some: torch.optim.SGD(some, 1.0)
    )
    optimizer.param_groups[0]["lr"] = 0.1
    optimizer.step()
    assert [id(weight) for weight in optimizer.param_groups[0]["params"]] == [id(hidden.weight)]
    torch.testing.assert_close(
        hidden.weight.data[0], 0.95 * (torch.tensor([0.02, -1.98]) - torch.tensor(moved))
    )


@pytest.mark.parametrize(
    ("leniency", "smoothing", "worst"),
    [(0, 0, math.log(4)), (0.5, 0, 1.0), (1, 0, 0.75), (0, 0.2, 0.9 * math.log(4) + 0.1 * math.log(4 / 3))],
)
def test_the_loss_of_a_known_case(leniency, smoothing, worst):
    """The two logits are equal at the centre, and the wrong one can lead by log 3."""
    model, x, losses = Stack(torch.nn.Linear(1, 2), steps=1), torch.full((2, 1), 0.5), []
    model.layers[0][0].load_state_dict(
        {"weight": torch.tensor([[0.0], [4.0]]), "bias": torch.tensor([2.0, 0])}
    )
    threat = Threat("linf", math.log(3) / 4)
    step = Step(model, x, x, torch.tensor([0, 1]), threat, torch.Generator(), smoothing=smoothing)
    defense = IntervalTraining(warmup=0, leniency=leniency, central=0.3)
    defense.update(step, lambda bounded: losses.append(bounded.task_loss(bounded.logits).item()))
    assert losses == [pytest.approx(worst + 0.3 * math.log(2))]


@pytest.mark.parametrize("rates", [False, True])
def test_under_autocast_the_bounds_are_near_those_in_float32(rates):
    model, x, y = setting("spiking-compact", (), next(iter(NEURONS)))
    graph = walk(model, x)
    fine = training_margins(graph.current(), x, y, THREAT, rates).lowest
    with torch.autocast("cpu"):
        coarse = training_margins(graph.current(), x, y, THREAT, rates).lowest
    assert 0 < (coarse - fine).norm() < 0.1 * fine.norm()
    assert all(slope.any() for slope in torch.autograd.grad(coarse.sum(), [*model.layers.stem.parameters()]))


@pytest.mark.parametrize("neuron", ["leaky", "leaky-hard"])
def test_sharpening_makes_the_bounds_of_one_step_come_true(neuron):
    model, x, y = setting("spiking-compact", (), neuron)
    for _ in range(30):
        model(x)
    graph, found = walk(model, x), []
    for path in (contextlib.nullcontext, reference_kernels):
        with path():
            found.append(
                training_margins(graph, x, y, THREAT, True, fixed_statistics=True, sharp=True).lowest
            )
    assert can_sharpen(graph) and found[0].std(0).all()
    sharpen(graph.current(), 1e5)
    torch.testing.assert_close(found, [bounds(model.eval(), x, y, THREAT, EXACT).float()] * 2)


def test_only_currents_with_a_weight_and_a_bias_of_their_own_are_sharpened():
    def graph(first, neuron="leaky", steps=2):
        later = LIF(**NEURONS[neuron]), torch.nn.Linear(3, 3), LIF(), torch.nn.Linear(3, 2)
        return walk(Stack(first, *later, steps=steps), torch.rand(2, 3) if steps else torch.rand(2, 2, 3))

    assert can_sharpen(graph(torch.nn.Linear(3, 3)))
    assert not can_sharpen(graph(torch.nn.Linear(3, 3, bias=False)))
    assert not can_sharpen(graph(torch.nn.Linear(3, 3), "counting"))
    assert not can_sharpen(graph(torch.nn.Linear(3, 3), steps=None))


def test_a_run_is_sharp_between_its_epochs_and_at_its_end():
    model, x, y = setting("spiking-compact", (), "leaky")
    defense, weight, sizes = IntervalTraining(sharpen=8), batch_norms(model)[0].weight, []
    for number in range(4):
        step = Step(model, x, x, y, THREAT, torch.Generator(), progress=number / 4, count=4, epochs=2)
        defense.update(step, lambda bounded: sizes.append(float(weight.detach().norm()) * bounded.rates))
        defense.after_update(step)
        sizes.append(float(weight.detach().norm()))
    assert [size / sizes[0] for size in sizes] == [1, 1, 1, 8] * 2


def layers_and_their_graph():
    """A constant current fires this neuron from 2/3 on, and at both steps from 1 on."""
    hidden = torch.nn.Linear(64, 3), torch.nn.Linear(3, 4, bias=False), torch.nn.Linear(4, 2, bias=False)
    norm, x = torch.nn.BatchNorm1d(2), torch.rand(50, 64, generator=torch.Generator().manual_seed(0))
    a, b, c = (LIF(2.0, reset="hard") for _ in range(3))
    model = Stack(hidden[0], a, hidden[1], b, hidden[2], norm, c, torch.nn.Linear(2, 2), steps=2).eval()
    return model, (*hidden, norm), walk(model, x), x


def test_recentring_brings_every_hidden_channel_to_its_band():
    model, (first, bare, _, norm), graph, x = layers_and_their_graph()
    head = {key: value.clone() for key, value in model.layers[-1].state_dict().items()}
    recentre(graph, x, sharp=False)
    currents = first(x).detach()
    later = bare(model.layers[1](currents.expand(2, -1, -1))).detach()
    found = *torch.std_mean(currents, 0, correction=0), later.square().mean((0, 1)), norm.weight, norm.bias
    for values, expected in zip(found, (1 / 3, 5 / 6, 1.0, 1 / 3, 5 / 6), strict=True):
        assert values.tolist() == pytest.approx([expected] * len(values), rel=1e-4)
    torch.testing.assert_close(model.layers[-1].state_dict(), head, rtol=0, atol=0)


def test_a_rescaled_step_follows_the_band_and_the_width_of_a_layer_without_batch_norm():
    model, (first, bare, normalized, norm), graph, x = layers_and_their_graph()
    expected = {first.weight: 1 / 6, first.bias: 1 / 3, bare.weight: 1 / 3, norm.weight: 1 / 3}
    shares = step_shares(graph, sharp=False)
    assert [shares[tensor] for tensor in expected] == pytest.approx(list(expected.values()))
    defense, before = IntervalTraining(rescale=True), (first.weight.clone(), normalized.weight.clone())
    step = Step(model, x, x, torch.zeros(50, dtype=torch.long), THREAT, torch.Generator())
    with torch.no_grad():
        defense.update(step, lambda _: [tensor.add_(6) for tensor in model.parameters()])
        defense.after_update(step)
    torch.testing.assert_close((first.weight, normalized.weight), (before[0] + 1, before[1] + 6))


def test_layers_before_relus_alone_keep_their_whole_steps():
    model = torch.nn.Sequential(torch.nn.Linear(64, 8), torch.nn.ReLU(), torch.nn.Linear(8, 2))
    assert step_shares(walk(model, torch.rand(3, 64)), sharp=False) == {}
