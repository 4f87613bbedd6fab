import math

import pytest
import torch

from spikeproof.graph import Graph, Node, layers, walk
from spikeproof.graph.run import GraphNetwork, run
from spikeproof.nn import LIF, swap_gradient
from spikeproof.nn.step import Neuron, integrator, spike_train


@pytest.mark.parametrize(
    ("neuron", "currents", "spikes"),
    [
        (Neuron(), [1, 0.5, 0.5], [1, 0, 1]),
        (Neuron(strict=True), [1, 0.5, 0.5], [0, 1, 0]),
        (Neuron(0.5), [1.5, 0.75, 0], [1, 1, 0]),
        (Neuron(0.5, timing="late"), [1.5, 0.75, 0.75], [1, 0, 1]),
        (Neuron(hard_reset=True, timing="late"), [1, 5, 1], [1, 0, 1]),
        (Neuron(hard_reset=True, reset_value=0.5), [3, 0.25, 0.25], [1, 0, 1]),
        (Neuron(timing="withheld", strict=True), [2.5, 0.25, 0.5], [1, 0, 1]),
        (Neuron(most_spikes=math.inf), [2.5, 0.5, 0.5], [2, 1, 0]),
        (Neuron(most_spikes=2), [5, 0, 0], [2, 2, 1]),
        (Neuron(floor=-1.0), [-5, 2, 0], [0, 1, 0]),
        (Neuron(gain=0.5, drift=0.25), [1, 0, 1], [0, 1, 0]),
        (Neuron(synapse=integrator(0.5)), [0.625, 0, 0], [0, 0, 1]),
        (Neuron(0.5, 4, integer=True), [3, 2.4, 3], [0, 0, 1]),
    ],
)
def test_each_setting_of_a_neuron_gives_the_spikes_worked_out_by_hand(neuron, currents, spikes):
    assert spike_train(torch.tensor(currents).float(), neuron).tolist() == spikes


def chain(*steps_and_layers):
    nodes = [Node("input", layers.Input(True), (), 6, (3,))]
    nodes += [
        Node("", layer, inputs, 1 if isinstance(layer, layers.Total) else 6, (3,))
        for layer, inputs in steps_and_layers
    ]
    return Graph(tuple(nodes))


def subtracting_by_a_cycle():
    return chain(
        (layers.Delay(1), (5,)),
        (layers.Add(), (0, 1)),
        (layers.Integrate(integrator(), 6), (2,)),
        (layers.Fire(Neuron(0.0, hard_reset=True), 6), (3,)),
        (layers.Affine(-torch.ones(3)), (4,)),
        (layers.Total(6, mean=True), (4,)),
    )


def frames():
    return torch.randint(0, 8, (4, 6, 3), generator=torch.Generator().manual_seed(0)) / 8


def test_a_cycle_that_feeds_spikes_back_is_a_soft_reset():
    x = frames()
    assert torch.equal(run(subtracting_by_a_cycle(), x)[4], spike_train(x.transpose(0, 1), Neuron()))


def test_a_delay_may_differ_by_entry_in_a_cycle_and_outside():
    delay, x = layers.Delay(torch.tensor([1, 2, 9]), 7.0), torch.arange(6.0).view(1, 6, 1).expand(1, 6, 3)
    assert run(chain((delay, (0,))), x)[1][:, 0].T.tolist() == [
        [7, 0, 1, 2, 3, 4],
        [7, 7, 0, 1, 2, 3],
        [7] * 6,
    ]
    summed = run(chain((delay, (2,)), (layers.Add(), (0, 1))), x)[2][:, 0].T
    assert summed.tolist() == [[7, 8, 10, 13, 17, 22], [7, 8, 9, 11, 13, 16], [7, 8, 9, 10, 11, 12]]


@pytest.mark.parametrize("rule", ["triangle:1", "arctan:4", "bptr", "rga", "hart", "pdsg", "assg"])
def test_a_graph_has_the_spike_gradients_of_lif(rule):
    layer, x = LIF(tau=2.0), frames().requires_grad_()
    network = GraphNetwork(chain((layers.Fire(layer.neuron, 6), (0,)), (layers.Total(6, mean=True), (1,))))
    cyclic = GraphNetwork(subtracting_by_a_cycle())
    with swap_gradient(torch.nn.ModuleList([layer, network, cyclic]), rule):
        ours, theirs, around = network(x), layer.fire(x.transpose(0, 1)).mean(0), cyclic(x)
    assert torch.equal(ours, theirs) and torch.equal(around, cyclic.graph()(x))
    torch.testing.assert_close(*(torch.autograd.grad(logits.sum(), x)[0] for logits in (ours, theirs)))
    assert torch.autograd.grad(around.sum(), x)[0].any()


def test_a_graph_network_holds_its_tensors_as_buffers():
    neuron = Neuron(threshold=torch.tensor([0.5, 1.0, 2.0]))
    network = GraphNetwork(
        chain((layers.Fire(neuron, 6), (0,)), (layers.Total(6, mean=False), (1,)))
    ).double()
    x = frames().double()
    assert walk(network, x).nodes[1].layer.neuron.threshold.dtype == torch.float64
    torch.testing.assert_close(network.step_logits(x).mean(0), network(x))


def test_a_graph_network_within_another_model_gives_its_nodes():
    inner = GraphNetwork(chain((layers.Fire(Neuron(0.5), 6), (0,)), (layers.Total(6, mean=True), (1,))))
    model, x = torch.nn.Sequential(torch.nn.Hardtanh(0.2, 0.7), inner, torch.nn.Linear(3, 2)), frames()
    graph = walk(model, x)
    assert [type(node.layer) for node in graph.nodes[1:]] == [
        layers.Clip,
        layers.Fire,
        layers.Total,
        layers.Linear,
    ]
    torch.testing.assert_close(graph(x), model(x))
