"""Spikes of many values. The expected slope is written out from each neuron's known thresholds."""

import pytest
import torch
from torch import nn

import spikeproof
from spikeproof.nn import LIF
from spikeproof.nn.backend import reference_kernels
from spikeproof.nn.gradients import GradientRun
from spikeproof.nn.surrogates import arctan
from tests.adapters.hand_made import Applying, Sequence
from tests.adapters.kit import (
    STEPS,
    Layers,
    adapted,
    assert_same_gradient,
    counts,
    gradient_of,
    images,
    through,
)

X = images(5, seed=2)
SHARPNESS = 5.0
INTEGER, TERNARY = ([0.5, 1.5, 2.5, 3.5], 1.0), ([-0.5, 0.5], 1.0)


def straight(function):
    class Straight(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return function(x)

        @staticmethod
        def backward(ctx, upstream):
            return upstream

    return Straight.apply


def lent(hard, soft):
    return (hard - soft).detach() + soft


def ternary(v):
    hard = v.sign()
    hard[v.abs() < 0.5] = 0.0
    return lent(hard, v.clamp(-1, 1))


def assigned(v):
    spikes = v.clone()
    spikes[spikes > 0.5] = 1
    spikes[spikes < -0.5] = -1
    spikes[spikes.abs() <= 0.5] = 0
    return lent(spikes, v)


def overwritten(v):
    v.data = v.data.clamp(0, 4).round()
    return v


rounded, floored = straight(torch.round), straight(torch.floor)
# Each with its thresholds and the height of its steps.
NEURONS = {
    "function": (straight(lambda v: v.clamp(0, 4).round()), *INTEGER),
    "idiom": (lambda v: lent(v.clamp(0, 4).round(), v.clamp(0, 4)), *INTEGER),
    "clamp, then function": (lambda v: rounded(v.clamp(0, 4)), *INTEGER),
    "function, then clamp": (lambda v: rounded(v).clamp(0, 4) / 4, INTEGER[0], 0.25),
    "no gradient": (lambda v: (v.relu() + 0.5).floor().clamp(max=4), *INTEGER),
    "in place": (lambda v: v.clamp_(0, 4).round_(), *INTEGER),
    "cast": (lambda v: (v + 0.5).clamp(0, 4).long().float(), *INTEGER),
    "remainder": (lambda v: (v := v.clamp(0, 4) + 0.5) - v % 1, *INTEGER),
    "comparisons": (lambda v: lent(sum((v > edge).float() for edge in INTEGER[0]), v), *INTEGER),
    "broadcast": (lambda v: lent((v[..., None] > torch.tensor(INTEGER[0])).float().sum(-1), v), *INTEGER),
    "buckets": (lambda v: torch.bucketize(v, torch.tensor(INTEGER[0])).float(), *INTEGER),
    "data": (overwritten, *INTEGER),
    "huge sum": (lambda v: v.clamp(0, 4) + 1.5 * 2**23 - 1.5 * 2**23, *INTEGER),
    "ternary": (ternary, *TERNARY),
    "ternary, assigned": (assigned, *TERNARY),
    "ternary function": (straight(lambda v: (v > 0.5).float() - (v < -0.5).float()), *TERNARY),
    "qcfs": (lambda v: floored((v / 2).clamp(0, 1) * 4 + 0.5) / 4 * 2, [0.25, 0.75, 1.25, 1.75], 0.5),
    "fake quantization": (
        lambda v: torch.fake_quantize_per_tensor_affine(v, 0.25, 0, 0, 7),
        [0.125 + 0.25 * level for level in range(7)],
        0.25,
    ),
}


class Network(Layers):
    def __init__(self, one, two=None):
        super().__init__()
        self.one, self.two = Applying(one), Applying(two or one)

    def forward(self, x):
        return self.head(self.two(self.second(self.one(self.first(x)))))


def by_hand(neuron, thresholds, height, nearest=None):
    """`neuron` with an arctan slope on each threshold, in units of the gap between two."""

    def fire(v):
        gap = thresholds[1] - thresholds[0]
        distances = torch.stack([(v.detach() - edge) / gap for edge in thresholds])
        distances = distances.abs().topk(nearest or len(thresholds), 0, largest=False).values
        slope = arctan(distances, SHARPNESS).sum(0) * height / gap
        return neuron(v.detach().clone()) + slope * (v - v.detach())

    return fire


def assert_reached(model, reference, layers=2, **options):
    with adapted(model, **options) as adapter:
        assert counts(adapter) == (layers, layers, 0)
        logits, gradient = through(adapter, X, f"arctan:{SHARPNESS}")
        assert torch.equal(through(adapter, X, f"arctan:{SHARPNESS}", straight=True)[1], gradient)
        assert through(adapter, X)[1].any()
    assert torch.equal(logits, model(X))
    assert_same_gradient(gradient, gradient_of(reference, X)[1])


@pytest.mark.parametrize("name", NEURONS)
def test_every_threshold_gets_the_slope_however_the_staircase_is_written(name):
    assert_reached(Network(NEURONS[name][0]), Network(by_hand(*NEURONS[name])))


@pytest.mark.parametrize("name", ["function", "idiom", "ternary", "fake quantization"])
def test_a_silent_layer_is_found_and_the_models_own_gradient_is_kept(name):
    model = Network(NEURONS[name][0])
    with adapted(model) as adapter:
        assert torch.equal(through(adapter, X)[1], gradient_of(model, X)[1])
    model.norm.running_var.fill_(1e4)
    assert not model.one(model.first(X)).any()
    with adapted(model) as adapter:
        assert counts(adapter) == (2, 2, 0) and through(adapter, X, "arctan")[1].any()


@pytest.mark.parametrize("scale", [1, 1000])
def test_a_staircase_without_end_has_its_nearest_thresholds_wherever_the_membrane_lies(scale):
    def neuron(v):
        return rounded(v * scale) / scale

    def reference(v):
        offset = (v * scale).detach().round()
        near = by_hand(torch.round, [edge + 0.5 for edge in range(-6, 6)], 1.0, nearest=8)
        return (near(v * scale - offset) + offset) / scale

    with adapted(Network(neuron)) as adapter:
        assert counts(adapter) == (2, 2, 0)
        gradient = through(adapter, X, f"arctan:{SHARPNESS}")[1]
    torch.testing.assert_close(gradient, gradient_of(Network(reference), X)[1], rtol=0.02, atol=0.02)


def test_each_channel_may_have_thresholds_of_its_own():
    scales = torch.tensor([0.25, 0.26, 0.5, 0.1])

    def neuron(v):
        return torch.fake_quantize_per_channel_affine(v, scales, torch.zeros(4, dtype=torch.int32), 1, 0, 3)

    known = by_hand(
        neuron, [(level + 0.5) * scales.view(4, 1, 1) for level in range(3)], scales.view(4, 1, 1)
    )
    assert_reached(Network(neuron, torch.tanh), Network(known, torch.tanh), layers=1)


def test_a_ternary_neuron_with_a_reset_is_one_layer_through_time():
    class Looping(Layers):
        def __init__(self, fire):
            super().__init__()
            self.fire = fire

        def forward(self, x):
            current, first, second, logits = self.first(x), 0, 0, 0
            for _ in range(STEPS):
                spikes = self.fire(first := 0.25 * first + current)
                first = first * (1 - spikes.abs())
                spikes = self.fire(second := 0.25 * second + self.second(nn.functional.max_pool2d(spikes, 1)))
                second, logits = second * (1 - spikes.abs()), logits + self.head(spikes)
            return logits

    assert_reached(Looping(ternary), Looping(by_hand(ternary, *TERNARY)))


def test_a_network_of_pytorchs_own_fake_quantizers_is_reached():
    def quantizer():
        module = torch.ao.quantization.FakeQuantize()
        module.scale.fill_(0.02)
        module.disable_observer()
        return module

    parts = Layers()
    model = nn.Sequential(
        *(parts.conv, parts.norm, nn.ReLU(inplace=True), quantizer(), nn.Flatten()),
        *(parts.hidden, nn.ReLU(), quantizer(), parts.head),
    )
    with adapted(model) as adapter:
        assert counts(adapter) == (2, 2, 0)
        own, swapped = (through(adapter, X, rule)[1].flatten() for rule in (None, "arctan:1"))
    assert 0.9 < torch.cosine_similarity(own, swapped, dim=0) < 1


@pytest.mark.parametrize("rule", ["assg", "pdsg"])
@reference_kernels()
def test_adaptive_rules_treat_each_threshold_as_a_spike_of_its_own(rule):
    def last_gradient(model):
        run = GradientRun(rule)
        with adapted(model) as adapter:
            through(adapter, X[:3], run)
            run.keep(torch.tensor([2, 0]))
            return through(adapter, X[[2, 0]], run)[1]

    class Separate(nn.Module):
        def __init__(self):
            super().__init__()
            self.neurons = nn.ModuleList(LIF(None, edge) for edge in INTEGER[0])

        def forward(self, v):
            return sum(neuron(v[None])[0] for neuron in self.neurons)

    expected = last_gradient(Network(Separate(), Separate()))
    assert_same_gradient(last_gradient(Network(NEURONS["function"][0])), expected)


def test_a_named_staircase_keeps_all_its_thresholds():
    neuron = NEURONS["idiom"]
    assert_reached(Network(neuron[0]), Network(by_hand(*neuron)), spike="Applying")


def whole_neuron(threshold, most):
    def run(currents):
        membrane, spikes = 0, []
        for current in currents:
            spikes.append(((membrane := membrane + current) / threshold).floor().clamp(0, most))
            membrane = membrane - spikes[-1] * threshold
        return torch.stack(spikes)

    return straight(run)


def scripted(threshold):
    return torch.jit.CompilationUnit(f"def step(v):\n    return (v / {threshold}).clamp(0, 4).floor()\n").step


OUT_OF_REACH = {
    "a whole integer neuron": lambda: whole_neuron(0.2, 4),
    "a whole neuron that is silent": lambda: whole_neuron(50, 1),
    "a scale taken from the batch": lambda: straight(lambda v: (v / v.max() * 7).round() * v.max()),
    "a step size that follows the input": lambda: lambda v: lent(v // (0.1 + v.abs().mean(-1, True)), v),
    "a codebook": lambda: (
        lambda v: lent(torch.arange(4.0)[(v[..., None] - v.flip(-1)[..., None, :4]).argmin(-1)], v)
    ),
    "TorchScript": lambda: scripted(0.2),
    "silent TorchScript": lambda: scripted(50),
}


@pytest.mark.parametrize("name", OUT_OF_REACH)
def test_a_flat_activation_that_is_no_staircase_is_out_of_reach(name):
    with adapted(Sequence(lambda: Applying(OUT_OF_REACH[name]())), layout="TN", steps=STEPS) as adapter:
        assert [place[:3] for place in adapter.spiking_layers().unreached] == ["one", "two"]


@pytest.mark.parametrize("reachable", [False, True])
def test_an_audit_passes_its_check_on_spiking_layers_only_if_it_reached_them(reachable):
    model = Network(NEURONS["function"][0] if reachable else scripted(0.2))
    result = spikeproof.audit(model, X, model(X).argmax(1), 0.1, attacks="fgsm")
    check = next(check for check in result.checks if check.name == "spiking-layers")
    assert check.passed == reachable and (reachable or not result.trusted)
