"""Each library's reading gives what that library's own importer gives."""

import numpy as np
import pytest
import torch

import spikeproof
from spikeproof.errors import InputError
from tests.graph.exchange.graphs import (
    chain,
    current_based,
    full,
    in_library,
    integrate_and_fire,
    leaky,
    nir,
    normal,
    ours,
    response,
    stored,
)

DT = 1e-4
TWO = np.array([2, 2])


def dense(neuron, recurrent=False):
    layers = nir.Affine(normal(0, 6, 5), normal(1, 6, scale=0.2)), neuron
    if not recurrent:
        return chain([5], *layers)
    back = nir.Affine(normal(2, 6, 6, scale=0.5), normal(3, 6))
    readout = nir.Linear(normal(4, 3, 6))
    return chain([5], *layers, readout, more={"back": back}, edges=[("n1", "back"), ("back", "n1")])


def convolutional(neuron, pool=nir.SumPool2d):
    conv = nir.Conv2d((4, 4), normal(0, 3, 2, 3, 3, scale=0.5), 1, 1, 1, 1, normal(1, 3, scale=0.2))
    flatten = nir.Flatten(np.array([3, 2, 2]), start_dim=-3)
    return chain(
        [2, 4, 4], conv, neuron, pool(TWO, TWO, 0 * TWO), flatten, nir.Affine(normal(2, 3, 12), normal(3, 3))
    )


AGREED = {
    "snntorch": [
        dense(leaky(6, tau=4 * DT, r=4, reset=0.3)),
        dense(leaky(6, tau=4 * DT, r=2)),
        dense(current_based(6, dt=DT, reset=0.3)),
        convolutional(leaky(3, 4, 4, tau=4 * DT, r=4), nir.AvgPool2d),
    ],
    "spikingjelly": [
        dense(integrate_and_fire(6, r=1 / DT, reset=-0.5)),
        dense(leaky(6, tau=4 * DT, r=4, rest=0.3, reset=0.3)),
        dense(leaky(6, tau=2 * DT, r=1)),
        dense(current_based(6, dt=DT, reset=0.3)),
        dense(current_based(6, dt=DT), recurrent=True),
        convolutional(integrate_and_fire(3, 4, 4, r=1 / DT)),
    ],
    "norse": [
        dense(integrate_and_fire(6, r=7, reset=-0.5)),
        dense(leaky(6, tau=2 * DT, r=3, rest=0.4, reset=0.3)),
        dense(current_based(6, dt=DT, rest=0.1, reset=0.3)),
        dense(current_based(6, dt=DT), recurrent=True),
        convolutional(integrate_and_fire(3, 4, 4)),
    ],
    "sinabs": [
        dense(integrate_and_fire(6, r=7, threshold=0.5, reset=-0.5)),
        dense(leaky(6, tau=3, r=3, threshold=0.5)),
        dense(nir.LI(full(3, 6), full(1, 6), full(0, 6))),
        convolutional(integrate_and_fire(3, 4, 4)),
    ],
}


def inputs_for(graph):
    shape = graph.nodes["input"].input_type["input"]
    return torch.rand(12, 4, *shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(("library", "number"), [(k, i) for k in AGREED for i in range(len(AGREED[k]))])
def test_a_reading_equals_its_library(library, number):
    graph = AGREED[library][number]
    x = inputs_for(graph)
    expected = in_library(library, stored(graph), x)
    network = ours(graph, reading=library, dt=None if library == "sinabs" else DT)
    assert expected.std(0).max() > 0
    torch.testing.assert_close(network.step_logits(x.transpose(0, 1)), expected)


@pytest.mark.parametrize(
    ("library", "graph", "reason"),
    [
        ("snntorch", convolutional(integrate_and_fire(3, 4, 4)), "cannot run this type"),
        ("snntorch", dense(leaky(6, tau=4 * DT, rest=0.5)), "v_leak = 0"),
        ("spikingjelly", dense(integrate_and_fire(6)), "r = 1 / dt"),
        ("spikingjelly", dense(nir.IF(np.full(6, 1 / DT), np.arange(1.0, 7))), "same parameters"),
    ],
)
def test_a_reading_refuses_what_its_library_cannot_run(library, graph, reason):
    with pytest.raises(InputError, match=reason):
        ours(graph, reading=library)
    with pytest.raises((AssertionError, AttributeError, RuntimeError, TypeError, ValueError)):
        in_library(library, stored(graph), inputs_for(graph))


NEURONS = {library: graphs[0].nodes["n1"] for library, graphs in AGREED.items()}


@pytest.mark.parametrize("library", AGREED)
def test_a_library_runs_a_nested_graph_and_pads_no_sum_pool(library):
    nested = chain([5], nir.Affine(normal(4, 5, 5), normal(5, 5)), dense(NEURONS[library]))
    pool = nir.SumPool2d(TWO, TWO, TWO // 2)
    pool.output_type = {"output": np.array([2, 3, 3])}
    for graph in (nested, chain([2, 4, 4], pool)):
        x, network = inputs_for(graph), ours(graph, reading=library, dt=None if library == "sinabs" else DT)
        expected = in_library(library, stored(graph), x).flatten(2)
        torch.testing.assert_close(network.step_logits(x.transpose(0, 1)), expected)


@pytest.mark.parametrize("library", AGREED)
def test_no_library_runs_groups_stacked_matrices_or_an_edge_into_a_nested_graph(library):
    grouped = chain([4, 4, 4], nir.Conv2d((4, 4), normal(0, 4, 2, 3, 3), 1, 1, 1, 2, normal(1, 4)))
    stacked = chain([2, 5], nir.Affine(normal(0, 2, 3, 5), normal(1, 2, 3)))
    entered = chain([5], dense(NEURONS[library]))
    entered.edges = [("input", "n0.input"), ("n0.output", "output")]
    for graph in (grouped, stacked, entered):
        assert ours(graph, dt=1e-5).classes
        with pytest.raises(InputError, match="importer"):
            ours(graph, reading=library)
        with pytest.raises((KeyError, RuntimeError, ValueError)):
            in_library(library, stored(graph), inputs_for(graph))


@pytest.mark.parametrize(("library", "number"), [(k, i) for k in AGREED for i in (0, 2, -1)])
def test_a_certificate_under_a_reading_holds_in_its_library(library, number):
    graph, eps = AGREED[library][number], 0.004
    x = inputs_for(graph).flatten(0, 1).unflatten(0, (3, 16))
    network = ours(graph, reading=library, dt=None if library == "sinabs" else DT)
    y = network(x.transpose(0, 1)).argmax(1)
    proved = spikeproof.certify(network, x.transpose(0, 1), y, eps, range=(0, 1))
    signs = torch.randn(3, 32, *x.shape[1:], generator=torch.Generator().manual_seed(1)).sign()
    corners = (x[:, None] + eps * signs).clamp(0, 1).flatten(1, 2)
    kept = (in_library(library, stored(graph), corners).sum(0).argmax(1).view(32, -1) == y).all(0)
    assert proved.any() and not (proved & ~kept).any()


def test_a_node_that_an_importer_leaves_out_is_refused():
    for library in ("norse", "sinabs"):
        with pytest.raises(InputError, match="AvgPool2d node 'n2' cannot run"):
            ours(convolutional(integrate_and_fire(3, 4, 4), nir.AvgPool2d), reading=library)


def test_snntorch_sends_the_input_of_a_cycle_through_its_weights_so_the_reading_refuses():
    graph = dense(current_based(6, dt=DT), recurrent=True)
    graph.nodes["back"] = nir.Linear(np.zeros((6, 6), dtype=np.float32))
    x = inputs_for(graph)
    assert ours(graph)(x.transpose(0, 1)).any()
    assert not in_library("snntorch", stored(graph), x).any()
    with pytest.raises(InputError, match="cannot run the cycle"):
        ours(graph, reading="snntorch")


@pytest.mark.parametrize(
    ("reading", "spikes"),
    [
        ("nir", [0, 1, 0, 0, 0, 0]),
        ("subtract", [0, 1, 1, 0, 0, 0]),
        ("spikingjelly", [1, 1, 0, 0, 0, 0]),
        ("sinabs", [1, 2, 0, 0, 0, 1]),
    ],
)
def test_the_readings_of_one_neuron_differ(reading, spikes):
    assert response(chain([1], integrate_and_fire()), [1, 2, 0, 0, -5, 2], reading=reading, dt=1) == spikes
