"""Files as other libraries write them give what the network gave in that library."""

import numpy as np
import pytest
import torch
from torch import nn

from spikeproof.errors import InputError
from tests.graph.exchange.graphs import chain, full, in_library, nir, normal, ours, stored

X = torch.rand(10, 8, 6, generator=torch.Generator().manual_seed(0))


def linear(seed, outputs, inputs, scale):
    layer = nn.Linear(inputs, outputs)
    layer.weight.data, layer.bias.data = (
        torch.tensor(normal(seed, outputs, inputs, scale=scale)),
        torch.zeros(outputs),
    )
    return layer


def stepped(model):
    state, outputs = None, []
    for step in X:
        output, state = model(step, state)
        outputs.append(output)
    return torch.stack(outputs).detach()


@pytest.mark.filterwarnings("ignore")
def test_norses_export_runs_as_its_cells_did():
    norse, ones = pytest.importorskip("norse.torch"), torch.ones(5)
    model = norse.SequentialState(
        linear(0, 5, 6, 2.0),
        norse.LIFBoxCell(norse.LIFBoxParameters(300 * ones, 0.1 * ones, 0.5 * ones, 0 * ones)),
        linear(1, 5, 5, 2.0),
        norse.LIFCell(norse.LIFParameters(200 * ones, 100 * ones, 0.1 * ones, 0.5 * ones, 0 * ones)),
        linear(2, 5, 5, 1.0),
        norse.LIBoxCell(norse.LIBoxParameters(100 * ones, 0.2 * ones)),
    )
    expected, graph = stepped(model), norse.to_nir(model, X[0, 0])
    network = ours(graph, reading="norse")
    assert network.reading == "norse-export" and expected.std(1).max() > 0.01
    torch.testing.assert_close(network.step_logits(X.transpose(0, 1)), expected)
    with pytest.raises(InputError, match="--reading norse"):
        ours(graph)


@pytest.mark.filterwarnings("ignore")
def test_a_decay_that_snntorch_learnt_past_its_limits_is_clamped():
    snntorch, beta = pytest.importorskip("snntorch"), torch.tensor([1.02, 1.0, -0.02, 0.9, 0.0])
    from snntorch.export_nir import export_to_nir

    neurons = snntorch.Leaky(beta, threshold=torch.ones(5), init_hidden=True)
    graph = export_to_nir(nn.Sequential(linear(3, 5, 6, 1.0), neurons), X[0, :1], ignore_dims=[0])
    expected = in_library("snntorch", stored(graph), X)
    assert ours(graph, reading="snntorch").step_logits(X.transpose(0, 1)).equal(expected) and expected.any()
    with pytest.raises(InputError, match="--reading snntorch"):
        ours(graph)


@pytest.mark.parametrize("dt", [1e-3, 2.5e-4])
def test_rockpools_export_is_known_by_its_r_and_runs_as_rockpool_does(dt):
    """The equations are those of LIFTorch and ExpSynTorch in Rockpool 3.1."""
    weight, tau, tau_syn = normal(0, 5, 6, scale=0.6), np.linspace(4, 20, 5, dtype=np.float32) * dt, 5 * dt
    r = tau / dt * np.exp(-dt / tau)
    neurons = nir.CubaLIF(full(tau_syn, 5), tau, r, full(0, 5), full(1, 5))
    graph = chain([1, 6], nir.Linear(weight), neurons, nir.LI(tau, r, full(0, 5)))
    current, membrane, trace, expected = 0, 0, 0, []
    for step in X.numpy() @ weight.T:
        current = (current + step) * np.exp(-dt / tau_syn)
        membrane = membrane * np.exp(-dt / tau) + current
        spikes = np.floor(membrane).clip(0)
        membrane, trace = membrane - spikes, (trace + spikes) * np.exp(-dt / tau)
        expected.append(trace)
    network = ours(graph)
    assert (network.reading, network.dt) == ("rockpool", dt) and spikes.max() > 1
    torch.testing.assert_close(
        network.step_logits(X.transpose(0, 1)), torch.tensor(np.stack(expected)).float()
    )
    assert ours(graph, reading="nir").reading == "nir"
    with pytest.raises(InputError, match=f"as Rockpool writes it.*{dt:g}"):
        ours(graph, dt=2 * dt)
