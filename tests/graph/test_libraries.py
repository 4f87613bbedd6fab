"""The libraries' neurons as leaves of the graph. The library itself is the oracle."""

import math

import pytest
import torch
from torch import nn

import spikeproof
from spikeproof.adapters.driving import drive
from spikeproof.attacks.threat import Threat
from spikeproof.graph import NotUnderstood, layers, walk
from spikeproof.graph.bounds.arithmetic import EXACT, FLOAT32
from spikeproof.graph.bounds.interval import Interval
from spikeproof.graph.bounds.proof import prove
from spikeproof.graph.bounds.rules import bound
from spikeproof.graph.bounds.training import training_margins
from spikeproof.graph.tracing.leaves import leaf_of
from spikeproof.nn.step import neuron_step
from tests.devices.stand_in import stand_in
from tests.graph.bounds.networks import bounds, grid, margins, retimings

snn = pytest.importorskip("snntorch")
norse = pytest.importorskip("norse.torch")
jelly = pytest.importorskip("spikingjelly.activation_based.neuron")
sinabs = pytest.importorskip("sinabs")
from norse.torch.functional.reset import reset_subtract  # noqa: E402
from sinabs import activation  # noqa: E402

WIDTH, STEPS, LABEL = 4, 4, torch.tensor([1])


def each(low, high):
    return torch.linspace(low, high, WIDTH)


def box(**settings):
    return norse.LIFBoxCell(norse.LIFBoxParameters(tau_mem_inv=torch.tensor(600.0), **settings))


NEURONS = {
    "leaky": lambda: snn.Leaky(0.9),
    "leaky-zero": lambda: snn.Leaky(0.7, 0.6, reset_mechanism="zero"),
    "leaky-none": lambda: snn.Leaky(1, 1, reset_mechanism="none"),
    "leaky-undelayed": lambda: snn.Leaky(0.9, 0.3, reset_delay=False),
    "leaky-zero-undelayed": lambda: snn.Leaky(0.9, reset_mechanism="zero", reset_delay=False),
    "leaky-learnt": lambda: snn.Leaky(each(0.4, 1.2), each(0.3, 1), learn_beta=True, learn_threshold=True),
    "leaky-graded": lambda: snn.Leaky(0.8, graded_spikes_factor=each(-1, 2.5), init_hidden=True),
    "synaptic": lambda: snn.Synaptic(0.6, 0.8, learn_alpha=True),
    "synaptic-zero": lambda: snn.Synaptic(0.6, 0.8, reset_mechanism="zero"),
    "synaptic-undelayed": lambda: snn.Synaptic(0.6, 0.8, reset_delay=False),
    "if": lambda: jelly.IFNode(),
    "if-soft": lambda: jelly.IFNode(0.7, None, step_mode="m"),
    "lif": lambda: jelly.LIFNode(v_threshold=0.4, step_mode="m"),
    "lif-at-rest": lambda: jelly.LIFNode(3.0, v_threshold=0.1, v_reset=-0.3),
    "lif-soft": lambda: jelly.LIFNode(1.7, False, v_reset=None),
    "plif": lambda: jelly.ParametricLIFNode(1.5, v_threshold=0.6, v_reset=0.1, step_mode="m"),
    "box": lambda: box(v_th=each(0.2, 0.8), v_leak=torch.tensor(0.1), v_reset=torch.tensor(-0.2)),
    "box-soft": lambda: box(v_th=torch.tensor(0.4), reset_method=reset_subtract),
    "cell": lambda: norse.LIFCell(norse.LIFParameters(v_th=torch.tensor(0.2))),
    "sequence": lambda: norse.LIF(norse.LIFParameters(v_th=torch.tensor(0.2))),
    "integrator": lambda: norse.LICell(),
    "iaf": lambda: sinabs.layers.IAF(torch.tensor(0.4)),
    "iaf-floor": lambda: sinabs.layers.IAF(each(0.3, 1), min_v_mem=-0.3, spike_fn=activation.MaxSpike(2)),
    "iaf-reset": lambda: sinabs.layers.IAF(reset_fn=activation.MembraneReset(0.2), min_v_mem=-0.1),
    "sinabs-lif": lambda: sinabs.layers.LIF(each(1, 4), 2.0, torch.tensor(0.2)),
    "sinabs-single": lambda: sinabs.layers.LIF(
        3.0, spike_fn=activation.SingleSpike, reset_fn=activation.MembraneSubtract(0.6), norm_input=False
    ),
}


def through(neurons, x):
    """[T, N, ...] from a fresh state, as each library's tutorials call it."""
    library = type(neurons).__module__.partition(".")[0]
    if library == "sinabs":
        neurons.reset_states()
        return neurons(x.transpose(0, 1)).transpose(0, 1)
    if library == "spikingjelly":
        neurons.reset()
        return neurons(x) if neurons.step_mode == "m" else torch.stack([neurons(step) for step in x])
    if isinstance(neurons, norse.LIF):
        return neurons(x)[0]
    state, outputs = [None] if library == "norse" else neurons.reset_mem(), []
    state = state if isinstance(state, list | tuple) else [state]
    for step in x:
        output, *state = [neurons(step)] if getattr(neurons, "init_hidden", False) else neurons(step, *state)
        outputs.append(output)
    return torch.stack(outputs)


class Net(nn.Module):
    def __init__(self, make, seed=3):
        super().__init__()
        torch.manual_seed(seed)
        self.first, self.second, self.neurons = nn.Linear(3, WIDTH), nn.Linear(WIDTH, WIDTH), make()
        self.outputs = make()
        nn.init.normal_(self.first.weight, 0.6), nn.init.normal_(self.second.weight, 0.6)

    def forward(self, x):
        x = x.expand(STEPS, *x.shape) if x.ndim == 2 else x.transpose(0, 1)
        return through(self.outputs, self.second(through(self.neurons, self.first(x)))).sum(0)


@pytest.mark.parametrize("name", NEURONS)
def test_exhaustive_search_in_the_library(name):
    image = torch.tensor([0.05, 0.5, 0.7])
    frames = torch.tensor([[1.0, 0, 0], [0, 2, 0], [0, 0, 0], [1, 0, 1]])
    x, (candidates, threat) = (
        (image, grid(image, 0.15, 11)) if len(name) % 3 else (frames, retimings(frames, 1))
    )
    models = (Net(NEURONS[name], seed) for seed in range(30))
    model = next(model for model in models if margins(model, candidates, LABEL).std(0).any())
    lowest, reached = bounds(model, x[None], LABEL, threat)[0], margins(model, candidates, LABEL)
    assert lowest.isfinite().all() and (lowest <= reached.amin(0)).all()


@pytest.mark.parametrize("name", [name for name in NEURONS if name not in ("integrator", "leaky-graded")])
@torch.no_grad()
def test_the_librarys_own_rounding_at_the_threshold(name):
    """The last current brings each membrane to its threshold, after the earlier steps have been rounded."""
    module = NEURONS[name]()
    layer = layers.Fire(leaf_of(module).neuron(), 8).map(torch.Tensor.double)
    currents = torch.randn(8, 500, WIDTH, generator=torch.Generator().manual_seed(0)).double() + 0.3
    _, state = layer.advance(currents[:-1].float().double())
    low, high = (neuron_step(layer.neuron, state, 0 * currents[0] + end).distance for end in (0, 1))
    currents[-1] = (low / (low - high)).nan_to_num(0, 0, 0)
    spikes, currents = through(module, currents.float()), currents.float().double()
    assert (spikes == layer(currents)).double().mean() > 0.9
    for arithmetic in (EXACT, FLOAT32):
        found = bound(layer, arithmetic, Interval(currents, 0 * currents)).per_step()
        assert ((found.lower <= spikes) & (spikes <= found.upper)).all() == (arithmetic is FLOAT32)
    assert (found.radius[:-1] == 0).double().mean() > 0.99


@pytest.mark.parametrize("rates", [False, True])
@pytest.mark.parametrize("name", ["leaky-learnt", "synaptic", "plif", "sinabs-lif"])
def test_training_bounds_reach_every_parameter(name, rates):
    model, x = Net(NEURONS[name]), torch.rand(40, 3, generator=torch.Generator().manual_seed(0))
    graph, learnt = walk(model, x), [p for p in model.parameters() if p.requires_grad]
    found = training_margins(graph.current(), x, torch.arange(40) % WIDTH, Threat("linf", 0.05), rates).lowest
    assert all(
        gradient.any() and gradient.isfinite().all() for gradient in torch.autograd.grad(found.sum(), learnt)
    )


def kinds(graph):
    return " ".join(type(node.layer).__name__ for node in graph.nodes)


class Looped(nn.Module):
    """`step` gives the output of one step, and `gather` makes logits of the steps."""

    def __init__(self, step, gather):
        super().__init__()
        torch.manual_seed(0)
        self.fc, self.lif, self.step, self.gather = nn.Linear(3, 3), snn.Leaky(0.9, 0.2), step, gather

    def forward(self, x):
        self.lif.reset_mem()
        return self.gather(self.step(self, x) for _ in range(STEPS))


def filled(steps):
    first, *others = steps
    record = first.new_empty(STEPS, *first.shape)
    for t, step in enumerate([first, *others]):
        record[t] = step
    return record.max(0)[0].log_softmax(1)


def added_up(steps):
    first, *others = steps
    total = torch.zeros_like(first)
    for step in (first, *others):
        total += step
    return total / STEPS


def spikes(m, x):
    return m.lif(m.fc(x), m.lif.mem.detach())[0]


@pytest.mark.parametrize(
    ("step", "gather", "expected"),
    [
        (spikes, sum, "Fire Total"),
        (spikes, added_up, "Fire Total Affine"),
        (spikes, filled, "Fire Peak Softmax"),
        (spikes, lambda steps: torch.stack(list(steps), 2).mean(2), "Fire Total"),
        (lambda m, x: m.lif(m.fc(x))[1], lambda steps: list(steps)[-1], "Integrate LastStep"),
    ],
)
def test_a_time_loop_is_rolled_up(step, gather, expected):
    model, x = Looped(step, gather), torch.rand(5, 3, generator=torch.Generator().manual_seed(0))
    graph = walk(model, x)
    assert kinds(graph) == f"Input Linear {expected}"
    torch.testing.assert_close(graph(x), model(x))


def hidden():
    return nn.Sequential(nn.Linear(3, 8), snn.Leaky(0.9, 0.2, init_hidden=True), nn.Linear(8, 4))


def squeezed(**fixed):
    return nn.Sequential(
        nn.Linear(3, 8), sinabs.layers.IAFSqueeze(spike_threshold=torch.tensor(0.2), **fixed), nn.Linear(8, 4)
    )


def used(model):
    """Sinabs keeps the state of the last batch, and draws rows of it for one of another size."""
    model(torch.rand(5 * STEPS, 3))
    return model


class Readout(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.node = nn.Linear(3, 4), jelly.LIFNode(v_threshold=math.inf)

    def forward(self, x):
        self.node(self.fc(x))
        return self.node.v


@pytest.mark.parametrize(
    ("make", "flags"),
    [
        (hidden, {"loop": "audit", "mean": 0.2, "std": 0.5}),
        (
            lambda: norse.SequentialState(nn.Linear(3, 8), NEURONS["cell"](), norse.LILinearCell(8, 4)),
            {"loop": "audit", "reduce": "max"},
        ),
        (lambda: nn.Sequential(nn.Linear(3, 8), NEURONS["lif"](), nn.Linear(8, 4)), {"layout": "TN"}),
        (lambda: used(squeezed(num_timesteps=STEPS)), {"layout": "N*T"}),
        (lambda: squeezed(batch_size=64, num_timesteps=STEPS), {"layout": "N*T"}),
        (Readout, {"loop": "audit", "reduce": "last"}),
    ],
)
def test_a_model_is_certified_as_it_is_driven(make, flags):
    torch.manual_seed(0)
    model, x, flags = make(), torch.rand(12, 3), flags | {"steps": STEPS}
    y = drive(model, x, **flags).module()(x).argmax(1)
    proved = spikeproof.certify(model, x, torch.cat([y[:9], (y[9:] + 1) % 4]), 1e-4, **flags)
    assert proved[:9].sum() > 4 and not proved[9:].any()


class Subclass(snn.Leaky):
    pass


def altered(module, **settings):
    vars(module).update(settings)
    return module


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (
            lambda: Subclass(0.9),
            r"neurons \(Subclass\) is a neuron with dynamics of its own.*Leaky, Synaptic",
        ),
        (lambda: jelly.QIFNode(), r"neurons \(QIFNode\)"),
        (lambda: snn.Leaky(0.9, state_quant=torch.round), r"neurons \(Leaky\) has state_quant"),
        (lambda: snn.Leaky(0.9, spike_grad=torch.sigmoid), "spike_grad whose forward pass is no step"),
        (lambda: altered(snn.Leaky(0.9), fire=torch.relu), "methods replaced"),
        (lambda: norse.LIFCell(norse.LIFParameters(method="adjoint")), "adjoint"),
        (lambda: sinabs.layers.IAF(reset_fn=lambda spikes, state, _: state), "reset_fn of its own"),
    ],
)
def test_what_is_not_known_is_refused_by_name(make, reason):
    with pytest.raises(NotUnderstood, match=reason):
        walk(Net(make), torch.rand(2, 3))


def test_another_version_of_a_neuron_is_found_out_though_the_samples_never_fire(monkeypatch):
    monkeypatch.setattr(snn.Leaky, "_base_sub", lambda self, x: self.beta * (self.mem - self.reset) + x)
    with pytest.raises(NotUnderstood, match="on trial currents"):
        walk(Net(lambda: snn.Leaky(0.5, 100.0)), torch.rand(2, 3))


@pytest.mark.parametrize(
    ("step", "gather", "reason"),
    [
        (lambda m, x: m.lif(m.fc(x), 2 * m.lif.mem)[0], sum, "another state"),
        (lambda m, x: m.lif(m.fc(x), torch.ones(len(x), 3))[0], sum, "not fresh"),
        (lambda m, x: m.lif(m.fc(m.lif(x)[0]))[0], sum, r"lif \(Leaky\)"),
        (spikes, lambda steps: sum(list(steps)[:-1]), "output is not logits"),
        (spikes, lambda steps: torch.stack(list(steps))[1:].sum(0), "some steps only"),
        (lambda m, x: spikes(m, x) + m.lif.reset.mean(), sum, "different|call to call"),
    ],
)
def test_a_loop_that_is_no_plain_one_is_refused(step, gather, reason):
    with pytest.raises(NotUnderstood, match=reason):
        walk(Looped(step, gather), torch.rand(3, 3, generator=torch.Generator().manual_seed(0)))


@pytest.mark.parametrize("kind", ["cuda", "mps"])
def test_a_model_on_another_device_is_proved_on_the_cpu_and_trained_where_it_lies(kind):
    model, x = Net(NEURONS["leaky-learnt"]), torch.rand(12, 3, generator=torch.Generator().manual_seed(0))
    y, threat = model(x).argmax(1), Threat("linf", 0.01)
    expected = prove(model, x, y, threat)
    with stand_in(kind) as rules:
        model, x, y = Net(NEURONS["leaky-learnt"]).to(kind), x.to(kind), y.to(kind)
        found, graph = prove(model, x, y, threat), walk(model, x)
        for rates in (False, True):
            training_margins(graph.current(), x, y, threat, rates).lowest.sum().backward()
    assert not rules.broken and expected.note is None and "proved on the CPU" in found.note
    assert torch.equal(found.certified, expected.certified) and found.certified.any()
