"""Folding keeps a network's function, and the integer network is what Python's own integers give."""

import copy

import pytest
import torch
from torch import nn

from spikeproof.errors import InputError
from spikeproof.graph import walk
from spikeproof.graph.folding import WEIGHTED, fold
from spikeproof.graph.integer.network import integer_network
from spikeproof.graph.layers import Fire
from spikeproof.graph.run import Neurons
from spikeproof.nn import LIF, OrthogonalKernels, swap_gradient
from spikeproof.nn.gradients import RULES
from spikeproof.nn.step import Neuron
from tests.graph.exchange.networks import SOFT, images, lively

SHAPE = (1, 8, 8)


@pytest.fixture(scope="module")
def model():
    return lively(neuron=SOFT)


@pytest.fixture(scope="module")
def whole(model):
    return integer_network(model, SHAPE, 8)


@pytest.mark.parametrize("name", ["spiking-convnet", "sew-resnet18", "spiking-wrn16", "spiking-nf-resnet18"])
def test_folding_keeps_the_logits(name):
    model, x = lively(name).double(), images().double()
    graph = walk(model, x)
    folded = fold(graph)
    assert not {type(node.layer).__name__ for node in folded.nodes} & {"BatchNorm", "Select"}
    assert graph(x).std(0).min() > 0
    torch.testing.assert_close(folded(x), graph(x), rtol=0, atol=1e-9)


def in_python(currents, leak, threshold, hard_reset, membrane):
    spikes = []
    for current in currents:
        kept = abs(membrane) * round(leak * 4096) >> 12
        membrane = max(-32768, min(32767, (kept if membrane > 0 else -kept) + current))
        spikes.append(int(membrane >= threshold))
        if spikes[-1]:
            membrane = 0 if hard_reset else membrane - threshold
    return spikes


@pytest.mark.parametrize(
    "neuron", [Neuron(1.0, 4096, False, 2048), Neuron(3001 / 4096, 7, False, 3), Neuron(0.5, 100, True, -51)]
)
def test_neurons_truncate_and_saturate_as_integers_do(neuron):
    generator = torch.Generator().manual_seed(0)
    reach = torch.tensor([2 * neuron.threshold, 50_000]).repeat(200)
    currents = (torch.rand(12, 1, 400, generator=generator, dtype=torch.float64) * 2 - 1).mul(reach).round()
    expected = [in_python(map(int, column), *neuron[:4]) for column in currents[:, 0].T]
    layer = Fire(neuron._replace(integer=True, saturates=True), 12)
    assert layer(currents)[:, 0].T.tolist() == expected
    assert Neurons()(currents.requires_grad_(), layer)[0][:, 0].T.tolist() == expected


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_weights_fill_their_bits_and_no_more(model, bits):
    nodes = integer_network(model, SHAPE, bits).graph().nodes
    for weight in (node.layer.weight for node in nodes if isinstance(node.layer, WEIGHTED)):
        assert weight.abs().max() == 2 ** (bits - 1) - 1 and not (weight % 1).any()


def test_more_bits_come_closer_to_the_float_network(model):
    x = images(32)
    errors = [(integer_network(model, SHAPE, bits)(x) - model(x)).abs().mean() for bits in (2, 5, 8)]
    assert errors[0] > errors[1] > errors[2] and errors[2] < model(x).std(0).mean() / 3


def test_the_bits_depend_on_neither_batch_nor_threads_nor_precision(model, whole):
    x, threads = images(), torch.get_num_threads()
    expected = whole(x)
    assert torch.equal(torch.cat([whole(sample) for sample in x.split(1)]), expected)
    with torch.autocast("cpu"):
        assert torch.equal(copy.deepcopy(whole).float()(x), expected)
    torch.set_num_threads(2)
    try:
        assert torch.equal(integer_network(model, SHAPE, 8)(x), expected)
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("rule", RULES)
def test_every_gradient_reaches_the_input_and_changes_no_value(whole, rule):
    x = images().requires_grad_()
    with swap_gradient(whole, rule):
        logits = whole(x)
    assert torch.equal(logits, whole(x.detach()))
    assert torch.autograd.grad(logits[:, 0].sum(), x)[0].flatten(1).abs().sum(1).min() > 0


def test_the_gradient_points_where_the_float_networks_does(model, whole):
    x = images(16).requires_grad_()
    first, second = (torch.autograd.grad(network(x)[:, 0].sum(), x)[0] for network in (model, whole))
    assert torch.cosine_similarity(first.flatten(), second.flatten(), 0) > 0.8


def test_a_users_own_network_has_an_integer_form():
    class Own(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.neurons, self.last = nn.Linear(2, 1), LIF(tau=None), nn.Linear(1, 2)

        def forward(self, x):
            return self.last(self.neurons(self.first(x).expand(4, -1, -1)).sum(0))

    own = Own()
    own.load_state_dict(
        {
            "first.weight": torch.tensor([[1.0, -0.5]]),
            "first.bias": torch.tensor([0.125]),
            "last.weight": torch.tensor([[1.0], [-1.0]]),
            "last.bias": torch.tensor([0.0, 3.0]),
        }
    )
    logits = integer_network(own, [2], 8)(torch.tensor([[0.0, 0.0], [0.5, 0.0], [1.0, 1.0], [1.0, 0.0]]))
    torch.testing.assert_close(
        logits, torch.tensor([[0, 3], [2, 1], [2, 1], [4, -1]]).double(), rtol=0, atol=0.02
    )


def test_what_has_no_integer_form_is_refused():
    turned, broken, huge = lively(), lively(), lively()
    huge.layers.head[1].weight.data[0, 0] = 1e30
    turned.insert_after("normalize", "stod", OrthogonalKernels(1, 2, 4))
    broken.layers.stem[0].norm.bias.data[0] = 1e9
    for model, message in [
        (lively("convnet"), "only spiking networks"),
        (lively(encoder="rate"), "random"),
        (turned, "stod.kernels=false"),
        (broken, "bias that is not finite, or far too large"),
        (huge, "weights that are far too large"),
    ]:
        with pytest.raises(InputError, match=message):
            integer_network(model, SHAPE, 8)
