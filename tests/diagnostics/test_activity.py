import pytest
import torch
from torch import nn

import spikeproof
from spikeproof.defenses.pni import Pni
from spikeproof.defenses.stod import Stod
from spikeproof.diagnostics.firing import measure_firing
from spikeproof.diagnostics.operations import count_operations, spike_denominator
from spikeproof.diagnostics.orthogonality import measure_kernels
from spikeproof.diagnostics.randomness import is_random, measure_randomness
from spikeproof.nn.backend import reference_kernels
from spikeproof.nn.ctrw import RandomWeight
from spikeproof.nn.neuron import LIF


@pytest.fixture(autouse=True)
def plain_pytorch():
    with reference_kernels():
        yield


class Applies(nn.Module):
    def __init__(self, function, **layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleDict(layers)

    def forward(self, x):
        return self.function(x, **self.layers)


def test_firing_by_hand():
    # Without a leak, these currents fire never, at steps 2 and 4, and always. In the second sample 1 stays still.
    model = Applies(lambda x, lif: lif(x.expand(4, -1, -1)), lif=LIF(tau=None, threshold=2.0))
    x = torch.tensor([[0.0, 1.0, 2.0], [0.0, 0.0, 2.0]])
    (layer,) = measure_firing(model, [(x[:1], None), (x[1:], None)])
    assert (layer.layer, layer.neurons) == ("lif", 3)
    assert layer.rates == pytest.approx([2 / 6, 3 / 6, 2 / 6, 3 / 6])
    assert (layer.rate, layer.dead, layer.saturated) == pytest.approx((10 / 24, 1 / 3, 1 / 3))
    assert layer.near_threshold == pytest.approx(10 / 24)
    edges, shares = layer.distances.edges, layer.distances.shares
    occupied = {
        round(edge, 1): round(24 * share) for edge, share in zip(edges, shares, strict=False) if share
    }
    assert occupied == {-1.0: 12, -0.6: 2, 0.0: 10}


def test_a_relu_that_runs_twice_counts_as_two_layers():
    model = Applies(lambda x, relu: relu(-relu(x)[:, :1]), relu=nn.ReLU())
    first, second = measure_firing(model, [(torch.tensor([[1.0, -1.0], [2.0, 3.0]]), None)] * 2)
    assert (first.rate, first.dead, first.saturated, first.distances) == (0.75, 0, 0.5, None)
    assert (second.layer, second.neurons, second.dead) == ("relu (call 2)", 1, 1)


def test_operations_by_hand():
    def network(spikes, conv, pooled, real):
        conv(spikes)
        return real(pooled(nn.functional.avg_pool2d(spikes, 2).flatten(1)))

    model = Applies(network, conv=nn.Conv2d(1, 2, 3, padding=1), pooled=nn.Linear(4, 5), real=nn.Linear(5, 3))
    spikes = torch.zeros(2, 1, 4, 4)
    spikes[0, 0, 0, 0] = spikes[0, 0, 1, 1] = spikes[1, 0, 3, 1] = 1
    found = count_operations(model, [(spikes[:1], None), (spikes[1:], None)])
    # A corner spike reaches 4 positions, an inner one 9 and one at an edge 6, in 2 channels; there are 2 samples.
    assert [
        (layer.layer, layer.inputs, layer.acs, layer.macs, layer.unpooled_acs) for layer in found.layers
    ] == [
        ("conv", "spikes", (4 + 9 + 6) * 2 / 2, 0, None),
        ("pooled", "summed spikes", 0, 4 * 5, 3 * 5 / 2),
        ("real", "real", 0, 5 * 3, None),
    ]
    assert found.picojoules == pytest.approx(19 * 0.9 + 35 * 4.6)
    assert found.unpooled_picojoules == pytest.approx((19 + 7.5) * 0.9 + 15 * 4.6)


def test_layers_with_noisy_weights_are_counted_apart():
    model = nn.Sequential(nn.Linear(4, 5), nn.Linear(5, 3))
    Pni().modify(model)
    layers = count_operations(model, [(torch.tensor([[1.0, 0, 0, 1]]), None)]).layers
    assert [(layer.layer, layer.acs, layer.macs) for layer in layers] == [("0", 2 * 5, 0), ("1", 0, 5 * 3)]


def test_added_spikes_are_no_longer_binary():
    model = Applies(lambda x, conv: conv(x + x), conv=nn.Conv2d(2, 4, 1, stride=2, groups=2))
    (layer,) = count_operations(model, [(torch.ones(1, 2, 4, 4), None)]).layers
    assert (layer.acs, layer.macs, layer.unpooled_acs) == (0, 4 * 2 * 2, 2 * 4 * 2 * 2)


@pytest.mark.parametrize(
    ("values", "q"),
    [([0, 0], 1), ([0, 3], 1), ([2 / 49, 1], 49), ([0.5, -0.5], 0), ([1] * 300 + [3 / 255], 0)],
)
def test_pooled_spikes_are_told_from_other_values(values, q):
    assert spike_denominator(torch.tensor(values, dtype=torch.float32)) == q


def small_convnet(shape=(3, 16, 16), **stod):
    model = spikeproof.build("spiking-convnet", shape=shape, classes=2, width=0.125)
    if stod:
        Stod(**stod).modify(model)
    return model.eval(), torch.rand(2, *shape, generator=torch.Generator().manual_seed(0))


def test_a_constant_input_passes_the_first_layer_once_and_stod_makes_that_once_per_step():
    def macs(model, x):
        return {layer.layer: layer.macs for layer in count_operations(model, [(x, None)]).layers}

    plain, stod = macs(*small_convnet()), macs(*small_convnet(patch=8))
    assert plain["stem.0.conv"] == 16 * 16 * 4 * 27 == stod["stem.0.conv"] / 4
    assert stod["stod"] == 4 * 2 * 2 * 192**2


@pytest.mark.parametrize(("start", "cosine"), [("householder", 190 / 192), ("shifts", 0)])
def test_fresh_kernels_have_the_papers_size_and_their_starts_cosine(start, cosine):
    model, x = small_convnet(patch=8, start=start)
    (found,) = measure_kernels(model, x)
    assert (found.parameters, found.orthogonality_error) == (147_456, 0)
    assert found.cosines[0] == pytest.approx([1, cosine, cosine, cosine])
    assert found.seconds_with > 0 and found.seconds_without > 0 and model.layers.stod.enabled


def test_kernels_that_inference_leaves_out_cost_no_time():
    (found,) = measure_kernels(*small_convnet(patch=4, kernels=False))
    assert found.seconds_with is None


def test_random_weights_before_a_linear_layer_give_the_known_cosines_and_spread():
    weight, linear = RandomWeight((400,), floor=0.5, ceiling=3.0), nn.Linear(400, 2, bias=False)
    weight.deviation.data = torch.tensor([0.5, 1.5]).repeat(200)
    linear.weight.data = torch.stack([torch.full((400,), 0.1), torch.zeros(400)])
    model, x = nn.Sequential(weight, linear), torch.ones(16, 400)
    found = measure_randomness(model, x, torch.zeros(16, dtype=torch.long))
    (layer,) = found.weights
    assert (layer.floor, layer.ceiling, layer.sigma_mean, layer.at_floor) == (0.5, 3, 1, 0.5)
    assert layer.expected_cosine == pytest.approx(1 / 2.25)
    assert (layer.cosine, found.gradient_cosine) == pytest.approx((1 / 2.25, 1 / 2.25), abs=0.03)
    assert found.logit_deviation == pytest.approx(0.1 * (400 * 1.25) ** 0.5, rel=0.15)
    assert found.agreement == 1 and sum(layer.sigmas.shares) == pytest.approx(1)


def test_noise_from_the_global_generator_is_noticed():
    x = torch.ones(2, 3)
    assert is_random(Applies(lambda x: x + torch.randn_like(x)), x) and not is_random(nn.Linear(3, 2), x)
