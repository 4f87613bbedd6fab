"""No allowed input may leave the bounds, and where the bounds should be exact, some input must reach them."""

import itertools

import pytest
import torch
from torch import nn

import spikeproof
from spikeproof.attacks.threat import Threat
from spikeproof.defenses.stod import Stod
from spikeproof.graph import Graph, Node, layers, walk
from spikeproof.graph.bounds.arithmetic import EXACT, FLOAT32
from spikeproof.graph.bounds.inputs import allowed_inputs
from spikeproof.graph.bounds.interval import Interval
from spikeproof.graph.bounds.margins import bound_margins, intervals
from spikeproof.graph.bounds.neurons import leaking_sums, membrane_bounds, spike_counts
from spikeproof.graph.bounds.rules import bound
from spikeproof.graph.run import run
from spikeproof.nn import LIF
from spikeproof.nn.backend import reference_kernels
from spikeproof.nn.step import integrator, spike_train
from tests.graph.bounds.networks import (
    NEURONS,
    Stack,
    bounds,
    dense,
    grid,
    margins,
    retimings,
    sparse_changes,
)
from tests.training.cases import ON_IMAGES

LABEL = torch.tensor([1])


def assert_holds(model, x, candidates, threat):
    lowest, reached = bounds(model, x[None], LABEL, threat)[0], margins(model, candidates, LABEL).amin(0)
    assert lowest.isfinite().all() and (lowest <= reached).all()
    return bool((reached < margins(model, x[None], LABEL)[0]).any())


def test_counts_of_a_hand_computed_trace():
    charge = torch.tensor([0.4, 2.9, 2.9, 0.0, 3.5])
    assert spike_counts(charge + 0.5, LIF(None, initial=0.5).neuron).tolist() == [0, 1, 2, 2, 3]


@pytest.mark.parametrize("name", NEURONS)
def test_neuron_bounds_of_a_point_are_its_spikes(name):
    neuron = LIF(**NEURONS[name]).neuron
    currents = torch.randn(6, 200, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    spikes = spike_train(currents, neuron)
    found, _ = membrane_bounds(Interval(currents, 0 * currents), neuron)
    assert torch.equal(found.centre, spikes) and not found.radius.any()
    counts = spike_counts(leaking_sums(currents, neuron.leak, neuron.initial), neuron)
    assert torch.equal(counts, spikes.cumsum(0)) != neuron.hard_reset


@pytest.mark.parametrize("name", NEURONS)
def test_one_neuron_under_every_sequence_of_currents(name):
    neuron, generator = LIF(**NEURONS[name]).neuron, torch.Generator().manual_seed(0)
    centre, radius = torch.rand(2, 4, 1, 100, dtype=torch.float64, generator=generator)
    moves = torch.tensor(list(itertools.product((-1, -0.3, 0.4, 1), repeat=4))).T[..., None]
    counts = spike_train(centre + moves * radius / 4, neuron).cumsum(0)
    found = bound(layers.Fire(neuron, 4), EXACT, Interval(centre, radius / 4)).running(4)
    assert (found.lower <= counts).all() and (counts <= found.upper).all()
    assert torch.equal(found.lower[:, 0], counts.amin(1)) and torch.equal(found.upper[:, 0], counts.amax(1))


@pytest.mark.parametrize("name", NEURONS)
def test_exhaustive_search_under_linf(name):
    x = torch.tensor([0.05, 0.5, 0.7])
    assert any([assert_holds(dense(3, name, seed, steps=4), x, *grid(x, 0.12, 13)) for seed in range(4)])  # noqa: C419


@pytest.mark.parametrize("name", NEURONS)
def test_exhaustive_search_under_shift(name):
    x = torch.tensor([[1.0, 0, 0], [0, 2, 0], [0, 0, 0], [1, 0, 1], [0, 1, 0]])
    assert all(assert_holds(dense(3, name, seed), x, *retimings(x, 1 + seed)) for seed in range(2))


@pytest.mark.parametrize("name", NEURONS)
def test_exhaustive_search_under_l0(name):
    x = torch.tensor([[0.0, 1, 2], [1, 0, 0], [0, 0, 1]])
    assert all(assert_holds(dense(3, name, seed), x, *sparse_changes(x, 1 + seed, 2)) for seed in range(2))


def test_a_changed_entry_counts_in_each_of_its_copies():
    """The reflecting border shows the middle pixel to the corner's filter four times."""
    first = nn.Conv2d(1, 1, 3, padding=1, padding_mode="reflect", bias=False)
    nn.init.ones_(first.weight)
    model, x = Stack(first, nn.Flatten()), torch.zeros(1, 1, 3, 3)
    candidates, threat = sparse_changes(x, 1, 1)
    assert model(candidates).max() == 4
    graph = walk(model, x[None])
    *_, found = intervals(graph, allowed_inputs(graph, x[None], threat), EXACT)
    assert (found.upper >= model(candidates)).all()


def test_one_sum_over_time_and_space_gets_the_allowance_of_all_its_terms():
    """Added one by one to the leading 1, each of the other 4,095 terms is lost."""
    model, x = Stack(), torch.full((1, 64, 2, 8, 8), 2.0**-24)
    model.forward, x[0, 0, :, 0, 0] = lambda x: x.sum((1, 3, 4)), 1
    graph = walk(model, x)
    *_, found = intervals(graph, allowed_inputs(graph, x.double(), Threat("linf", 0)), FLOAT32)
    assert (found.lower <= float(x[0, :, 0].flatten().numpy().cumsum()[-1])).all()


@pytest.mark.parametrize(
    "first", [nn.Conv2d(2, 4, 2, padding=1, groups=2), nn.Linear(2, 3)], ids=["conv", "linear"]
)
def test_the_first_layer_spends_an_l0_budget_exactly(first):
    generator = torch.Generator().manual_seed(0)
    nn.init.normal_(first.weight, generator=generator)
    x = torch.randint(2, (2, 2, 2, 2), generator=generator).float()
    model = Stack(first, LIF(None), nn.Flatten())
    candidates, threat = sparse_changes(x, 2, 1)
    graph = walk(model, x[None])
    _, found, *_ = intervals(graph, allowed_inputs(graph, x[None], threat), EXACT)
    charges = graph.nodes[1].layer(candidates.transpose(0, 1)).cumsum(0)
    torch.testing.assert_close((found.lower[:, 0], found.upper[:, 0]), (charges.amin(1), charges.amax(1)))


@pytest.mark.parametrize("name", NEURONS)
@pytest.mark.parametrize("terms", [3, 600])
def test_rounding_at_the_threshold(name, terms):
    """Each neuron's first membrane is the threshold but for rounding, which the order of the sum decides."""
    generator, layer = torch.Generator().manual_seed(terms), LIF(**NEURONS[name])
    x, weight = torch.rand(1, terms, generator=generator), 30 * torch.randn(300, terms, generator=generator)
    bias = (layer.threshold - layer.leak * layer.initial - x.double() @ weight.double().T).float()[0]
    point = Interval(x[None].double(), torch.zeros(1, 1, terms, dtype=torch.float64))

    def escapes(arithmetic):
        currents = bound(layers.Linear(weight.double(), bias.double()), arithmetic, point)
        found = bound(layers.Fire(layer.neuron, 3), arithmetic, currents).running(3)
        for order in (torch.arange(terms), torch.arange(terms).flip(0), weight[0].argsort()):
            for sums in (x[:, order] @ weight[:, order].T, (x * weight)[:, order].cumsum(1)[None, :, -1]):
                counts = layer((sums + bias).expand(3, -1, -1)).cumsum(0)
                yield bool(((counts < found.lower) | (counts > found.upper)).any())

    assert any(escapes(EXACT))
    assert not any(escapes(FLOAT32))


@pytest.mark.parametrize("name", NEURONS)
def test_the_membranes_own_rounding(name):
    """The last current brings the membrane to the threshold, after earlier steps have been rounded."""
    layer = LIF(**NEURONS[name])
    currents = 3 * torch.randn(12, 1, 3000, generator=torch.Generator().manual_seed(0))
    currents[-1] -= layer.trace(currents.double()).distances[-1].float()
    point = Interval(currents.double(), torch.zeros_like(currents).double())
    fused = layer(currents)
    with reference_kernels():
        counts = torch.stack([fused, layer(currents)]).cumsum(1)
    for arithmetic in (EXACT, FLOAT32):
        found = bound(layers.Fire(layer.neuron, 12), arithmetic, point).running(12)
        assert ((found.lower <= counts) & (counts <= found.upper)).all() == (arithmetic is FLOAT32)


@pytest.mark.parametrize("readout", [layers.Total(4, mean=True), layers.LastStep(4), layers.Peak(4)])
def test_what_two_classes_share_cancels_through_integrators(readout):
    generator = torch.Generator().manual_seed(0)
    weight = 5 + torch.randn(3, 2, generator=generator)
    integrators = layers.Integrate(integrator(0.8, -0.5, 0.1)._replace(synapse=integrator(0.5)), 4)
    chain = layers.Linear(weight, torch.tensor([0.0, 1, 2])), integrators, readout
    nodes = [Node("", layer, (n,), 1 if layer is readout else 4, (3,)) for n, layer in enumerate(chain)]
    graph, x = Graph((Node("", layers.Input(True), (), 4, (2,)), *nodes)), torch.full((4, 2), 0.5)
    corners, threat = grid(x, 0.1, 2)
    wide, reached = graph.map(torch.Tensor.double), margins(graph, corners, LABEL).amin(0)
    lowest = bound_margins(wide, allowed_inputs(wide, x[None].double(), threat), LABEL, FLOAT32).lowest[0]
    assert (lowest <= reached).all()
    assert isinstance(readout, layers.Peak) or torch.allclose(lowest, reached, atol=1e-3)


def far_norm(channels):
    """Batch norm whose shift is a difference of large numbers."""
    norm = nn.BatchNorm2d(channels)
    (
        nn.init.uniform_(norm.weight, -2, 2),
        norm.running_var.uniform_(0.1, 2),
        norm.running_mean.uniform_(90, 100),
    )
    norm.bias.data = norm.weight.data * norm.running_mean / norm.running_var.sqrt()
    return norm


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.conv, self.function = nn.Conv2d(2, 1, 1), function

    def forward(self, x):
        return self.function(self.conv, x)


def in_rows(layer):
    return nn.Sequential(nn.Flatten(2), layer, nn.Unflatten(2, (1, -1)))


LAYERS = {
    "transposed-conv": lambda: nn.ConvTranspose2d(2, 2, 3, 2, 1, 1, groups=2),
    "transposed-conv-1d": lambda: in_rows(nn.ConvTranspose1d(2, 2, 2)),
    "concatenation": lambda: Function(lambda conv, x: torch.cat([conv(x), x[:, 1:]], 1)),
    "channel-mean": lambda: Function(lambda conv, x: torch.stack([x.mean(1), x.amax(1)], 1)),
    "average-1d": lambda: in_rows(nn.AvgPool1d(3, 2, 1, count_include_pad=False)),
    "maximum-1d": lambda: in_rows(nn.MaxPool1d(2, dilation=2)),
    "adaptive-1d": lambda: in_rows(nn.AdaptiveAvgPool1d(7)),
    "adaptive-maximum": lambda: nn.AdaptiveMaxPool2d(3),
    "adaptive-maximum-1d": lambda: in_rows(nn.AdaptiveMaxPool1d(5)),
    "sum": lambda: nn.LPPool2d(1, 2),
    "upsample": lambda: nn.Upsample(scale_factor=1.5),
    "softmax": lambda: nn.Softmax(3),
    "log-softmax": lambda: nn.LogSoftmax(-1),
    "conv": lambda: nn.Conv2d(2, 2, 3, 2, 2, 2, groups=2),
    "reflecting-conv": lambda: nn.Conv2d(2, 2, 3, padding=1, padding_mode="reflect"),
    "norm": lambda: far_norm(2),
    "average": lambda: nn.AvgPool2d(3, 2, 1, ceil_mode=True, count_include_pad=False),
    "adaptive": lambda: nn.AdaptiveAvgPool2d(3),
    "maximum": lambda: nn.MaxPool2d(3, 2, 1),
    "clip": lambda: nn.Hardtanh(0.1, 0.7),
    "linear": lambda: nn.Linear(5, 4),
}


def assert_every_node_holds(model, x, *budgets):
    """Corners of the box, and points within it, stay inside the bounds at every node and step."""
    graph = walk(model, x)
    for eps in budgets:
        assert_nodes_hold(model, graph, x, eps)


def assert_nodes_hold(model, graph, x, eps):
    generator = torch.Generator().manual_seed(0)
    moves = torch.randn(24, *x.shape[1:], generator=generator).mul(3).clamp(-1, 1)
    inputs = (x.double() + eps * 0.999 * moves).float().clamp(0, 1)
    values, wide = run(graph, inputs), graph.map(torch.Tensor.double)
    found = intervals(wide, allowed_inputs(wide, x.double(), Threat("linf", eps)), FLOAT32)
    for node, value, interval in zip(graph.nodes, values, found, strict=True):
        steps = len(value)
        for within, real in (
            (interval.per_step(), value.double()),
            (interval.running(steps), value.double().cumsum(0)),
        ):
            assert ((within.lower <= real) & (real <= within.upper)).all(), node
    lowest = bound_margins(wide, allowed_inputs(wide, x.double(), Threat("linf", eps)), LABEL, FLOAT32).lowest
    assert (lowest <= margins(model, inputs, LABEL)).all()


@pytest.mark.parametrize("kind", LAYERS)
@torch.no_grad()
def test_each_layer_before_and_after_neurons(kind):
    for seed, (first, second) in enumerate([("counting-scaled", "leaky"), ("leaky-hard", "counting")]):
        torch.manual_seed(seed)
        make, neurons = LAYERS[kind], (LIF(**NEURONS[first]), LIF(**NEURONS[second]))
        after = nn.Linear(4, 3) if kind == "linear" else make()
        model = Stack(make(), neurons[0], after, neurons[1], nn.Flatten()).eval()
        assert_every_node_holds(model, torch.rand(1, 3, 2, 5, 5), 0, 0.02)


@pytest.mark.parametrize("name", sorted(set(ON_IMAGES) - {"vit-s", "resnet32", "resnet44", "resnet56"}))
@torch.no_grad()
def test_built_in_models(name):
    side, frames = (32, ()) if "vgg" in name else (8, (2,) * (len(name) % 2))
    neuron = NEURONS["counting" if "net" in name else "leaky"]
    shape = (*frames, 2, side, side)
    model = spikeproof.build(name, shape=shape, classes=3, width=0.04, steps=2, neuron=neuron)
    if name in ("spiking-convnet", "spiking-wrn16"):
        Stod(patch=3).modify(model)
    x = torch.rand(8, *shape, generator=torch.Generator().manual_seed(0))
    for parameter in model.parameters():
        parameter.add_(0.05)
    for _ in range(3):
        model(x)
    assert_every_node_holds(model.eval(), x[:1], 1e-3)
