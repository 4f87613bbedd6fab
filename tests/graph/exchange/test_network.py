"""Every node type against a trace worked out by hand, cycles, nesting and gradients."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from spikeproof.errors import InputError
from spikeproof.graph.nir.file import NODE_TYPES
from spikeproof.nn import LIF, swap_gradient
from spikeproof.nn.gradients import RULES
from tests.graph.exchange.graphs import (
    chain,
    current_based,
    full,
    integrate_and_fire,
    leaky,
    nir,
    normal,
    ours,
    response,
)

PULSE = [1, 0, 0, 0, 0]


def test_every_node_type_of_the_format_is_known():
    offered = {name for name in nir.ir.__all__ if name[0].isupper()} - {"NIRGraph", "NIRNode"}
    assert offered == set(NODE_TYPES)


@pytest.mark.parametrize(
    ("node", "inputs", "outputs"),
    [
        (nir.Affine(full(2, 1, 1), full(1)), [1, 3], [3, 7]),
        (nir.Linear(full(2, 1, 1)), [1, 3], [2, 6]),
        (nir.Scale(full(-2)), [1, 3], [-2, -6]),
        (nir.Threshold(full(1)), [0.9, 0.9, 1, 1.5], [0, 0, 0, 1]),
        (nir.Delay(full(1.0)), [1, 2, 3, 4], [0, 0, 1, 2]),
        (nir.I(full(4)), [1, 0, 2], [2, 2, 6]),
        (nir.LI(tau=full(1), r=full(4), v_leak=full(2)), [1, 0, 0], [3, 2.5, 2.25]),
        (nir.CubaLI(full(1), full(2), r=full(4), v_leak=full(0), w_in=full(2)), [1, 0, 0], [1, 1.25, 1.1875]),
        (integrate_and_fire(r=2, reset=-1), [1, 0.5, 2, 0.5], [0, 1, 0, 1]),
        (leaky(tau=1, r=2, reset=0.5), [0.75, 0.75, 0.8, 0.7], [0, 1, 1, 0]),
        (current_based(dt=0.5), [1, 0, 0, 1], [0, 1, 0, 1]),
    ],
)
def test_a_node_follows_its_equations(node, inputs, outputs):
    assert response(chain([1], node), inputs, dt=0.5) == outputs


def test_convolutions_pools_and_stacked_matrices_equal_pytorchs():
    x = torch.as_tensor(normal(0, 3, 4, 6, 6))
    weight, bias, two = normal(1, 6, 2, 3, 3), normal(2, 6), np.array([2, 2])
    tensors = torch.as_tensor(weight), torch.as_tensor(bias)
    stacked = normal(3, 4, 6, 5, 6)
    for node, expected in [
        (nir.Conv2d((6, 6), weight, 1, "same", 2, 2, bias), functional.conv2d(x, *tensors, 1, "same", 2, 2)),
        (nir.SumPool2d(two, two, two // 2), 4 * functional.avg_pool2d(x, 2, 2, 1)),
        (nir.AvgPool2d(two, two, 0 * two), functional.avg_pool2d(x, 2)),
        (nir.Linear(stacked), (torch.as_tensor(stacked) @ x[..., None])[..., 0]),
    ]:
        graph = chain([4, 6, 6], node, nir.Flatten(np.array(expected.shape[1:]), 0))
        torch.testing.assert_close(ours(graph, steps=2)(x), expected.flatten(1))
    signal = chain([2, 6], nir.Conv1d(6, weight[..., 0], 2, 1, 1, 1, bias))
    expected = functional.conv1d(x[:, :2, 0], tensors[0][..., 0], tensors[1], 2, 1)
    torch.testing.assert_close(ours(signal, steps=1)(x[:, :2, 0]), expected.flatten(1))


def test_each_entry_has_its_own_delay():
    x = torch.arange(1.0, 5).view(1, 4, 1).expand(1, 4, 3)
    delayed = ours(chain([3], nir.Delay(np.array([0.0, 1, 9]))), dt=1).step_logits(x)
    assert delayed[:, 0].T.tolist() == [[1, 2, 3, 4], [0, 1, 2, 3], [0, 0, 0, 0]]


def looped(back):
    return chain([1], nir.Threshold(full(0.5)), more={"back": back}, edges=[("n0", "back"), ("back", "n0")])


@pytest.mark.parametrize(
    ("back", "outputs"),
    [
        (nir.Scale(full(1)), [1, 1, 1, 1, 1]),
        (nir.Delay(full(1)), [1, 1, 1, 1, 1]),
        (nir.Delay(full(2)), [1, 0, 1, 0, 1]),
        (nir.Delay(full(3)), [1, 0, 0, 1, 0]),
    ],
)
def test_a_cycle_takes_its_delay_or_else_one_step(back, outputs):
    assert response(looped(back), PULSE, dt=1) == outputs


def test_nodes_run_in_a_cycle_as_they_do_outside_one():
    """A cycle takes one step at a time, and other nodes take all at once. This one feeds back zeros."""
    shape, one, two = (2, 4, 4), np.array([1, 1]), np.array([2, 2])
    nodes = [
        nir.Conv2d((4, 4), normal(0, 2, 2, 3, 3), 1, 1, 1, 1, normal(1, 2)),
        integrate_and_fire(*shape),
        nir.SumPool2d(two, two, 0 * two),
        nir.AvgPool2d(one, one, 0 * one),
        nir.Flatten(np.array([2, 2, 2]), 1),
        nir.Conv1d(4, normal(2, 2, 2, 3), 1, 1, 1, 1, normal(3, 2)),
        nir.Flatten(np.array([2, 4]), 0),
        leaky(8, tau=2, r=2),
        nir.Affine(normal(4, 8, 8), normal(5, 8)),
        current_based(8, dt=1),
        nir.Delay(np.arange(8.0) % 3),
        nir.Linear(normal(6, 8, 8)),
        nir.Threshold(full(0.1, 8)),
        nir.CubaLI(full(2, 8), full(3, 8), r=full(1, 8), v_leak=full(0, 8), w_in=full(1, 8)),
        nir.LI(full(2, 8), full(1, 8), full(0, 8)),
        nir.I(full(1, 8)),
        nir.Scale(full(2, 8)),
    ]
    assert {type(node).__name__ for node in nodes} == set(NODE_TYPES) - {"Input", "Output"}
    x = torch.as_tensor(normal(7, 3, 9, *shape))
    expected = ours(chain(shape, *nodes), dt=1).step_logits(x)
    assert expected.std(1).max() > 0
    # A node must get the same shape from both of its sources, so the images and the vectors have a cycle each.
    back = {"images": nir.Scale(full(0, *shape)), "vectors": nir.Scale(full(0, 8))}
    edges = [("n1", "images"), ("images", "n0"), ("n16", "vectors"), ("vectors", "n7")]
    network = ours(chain(shape, *nodes, more=back, edges=edges), dt=1)
    torch.testing.assert_close(network.step_logits(x), expected)


def test_a_bias_in_a_cycle_counts_from_the_first_step():
    assert response(looped(nir.Affine(full(-1, 1, 1), full(1))), [0, 0, 0], dt=1) == [1, 0, 1]


def test_a_delay_in_a_cycle_holds_back_what_comes_from_outside_too():
    graph = chain(
        [1], nir.Delay(full(2)), more={"back": nir.Scale(full(3))}, edges=[("n0", "back"), ("back", "n0")]
    )
    assert response(graph, PULSE, dt=1) == [0, 0, 1, 0, 3]


def test_branches_meet_within_the_step():
    graph = chain([1], nir.Scale(full(2)), nir.Scale(full(3)), edges=[("input", "output"), ("input", "n1")])
    assert response(graph, [1, 2]) == [10, 20]


def test_nested_graphs_run_as_flat_ones():
    inner = looped(nir.Delay(full(2)))
    outer = chain([1], nir.Scale(full(1)), nir.Scale(full(1)), nir.Scale(full(5)))
    outer.nodes["n1"] = chain([1], nir.Scale(full(1)))
    outer.nodes["n1"].nodes["n0"] = inner
    assert response(outer, PULSE, dt=1) == [5, 0, 5, 0, 5]


def test_one_of_several_outputs_must_be_named():
    graph = chain([1], nir.Scale(full(2)), more={"raw": nir.Output(np.array([1]))}, edges=[("input", "raw")])
    with pytest.raises(InputError, match="--output"):
        ours(graph)
    assert response(graph, [3, 4], output="raw") == [3, 4]


@pytest.mark.parametrize("rule", RULES)
def test_a_gradient_is_that_of_our_own_neuron_whatever_the_unit(rule):
    x = torch.as_tensor(normal(0, 6, 4, 5) * 0.5 + 0.5).requires_grad_()
    gradients = []
    network, neuron = ours(chain([5], leaky(5, tau=4, r=256, threshold=64)), dt=1), LIF(tau=4, reset="hard")
    for model, run in (
        (network, lambda: network.step_logits(x.transpose(0, 1))),
        (neuron, lambda: neuron(x)),
    ):
        with swap_gradient(model, rule):
            gradients += torch.autograd.grad((run() * torch.arange(6.0).view(6, 1, 1)).sum(), x)
    assert gradients[1].abs().sum() > 0
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("rule", RULES)
def test_every_gradient_passes_a_cycle_and_changes_no_value(rule):
    nodes = nir.Linear(normal(0, 6, 5)), current_based(6, dt=1), nir.Linear(normal(1, 3, 6))
    graph = chain(
        [5], *nodes, more={"back": nir.Linear(normal(2, 6, 6))}, edges=[("n1", "back"), ("back", "n1")]
    )
    network, x = ours(graph, dt=1), torch.as_tensor(normal(3, 4, 8, 5)).requires_grad_()
    with torch.no_grad():
        expected = network(x)
    with swap_gradient(network, rule):
        logits = network(x)
    assert torch.equal(logits, expected)
    assert torch.autograd.grad(logits[:, 0].sum(), x)[0].flatten(1).abs().sum(1).min() > 0


def test_samples_are_flattened_repeated_or_refused():
    graph = chain([4], nir.I(full(1, 4)))
    assert ours(graph, dt=1, steps=3, reduce="last")(torch.ones(1, 1, 2, 2)).tolist() == [[3] * 4]
    assert ours(graph, dt=1, reduce="sum")(torch.ones(1, 3, 1, 2, 2)).tolist() == [[6] * 4]
    for options, shape, message in [
        ({}, (1, 4), "Give --steps"),
        ({"steps": 2}, (1, 3, 4), "3 steps of their own"),
        ({}, (1, 3, 5), r"takes \[4\] at each step"),
    ]:
        with pytest.raises(InputError, match=message):
            ours(graph, **options)(torch.ones(shape))


@pytest.mark.parametrize(
    ("graph", "options", "message"),
    [
        (chain([1], leaky(tau=1e-5)), {}, "time constants of at least dt"),
        (chain([1], nir.Delay(full(-1))), {}, "delays from 0"),
        (chain([3], nir.Linear(full(1, 2, 4))), {}, "Linear node 'n0' cannot run"),
        (chain([3], integrate_and_fire(4)), {}, r"shape \[4\], and it gets \[3\]"),
        (chain([3], nir.Linear(full(1, 2, 3)), edges=[("input", "output")]), {}, "beside"),
        (chain([1], nir.Scale(full(1)), edges=[("n0", "n0")]), {}, "no neuron or delay"),
        (chain([1], more={"lost": nir.Scale(full(1))}, edges=[("lost", "output")]), {}, "No path"),
        (chain([1], more={"second": nir.Input(np.array([1]))}), {}, "2 Input"),
        (chain([1 << 20, 1 << 20], nir.Scale(full(1))), {}, "limit of"),
        (chain([1]), {"reading": "nors"}, "Did you mean 'norse'"),
        (chain([1]), {"reading": "snntorch", "dt": 1}, "no choice of dt"),
        (chain([1]), {"dt": 0}, "dt"),
        (chain([1]), {"dt": float("nan")}, "dt"),
    ],
)
def test_a_graph_that_cannot_run_is_refused(graph, options, message):
    with pytest.raises(InputError, match=message):
        ours(graph, **options)
