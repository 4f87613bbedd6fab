"""Sinabs is the oracle: for what it runs, for how it rounds a network for the chip, and for what fits there."""

import sys
from unittest.mock import MagicMock

import pytest
import torch
from torch import nn

import spikeproof
from spikeproof.adapters.driving import drive
from spikeproof.graph import walk
from spikeproof.graph.chip import limits
from spikeproof.graph.chip.reading import cores_of, in_whole_numbers
from tests.training import tiny

sinabs = pytest.importorskip("sinabs")


@pytest.fixture(scope="module")
def dynapcnn():
    """Sinabs' backend for the chip, with a stand-in for the driver that it imports."""
    names = [
        "samna",
        "samnagui",
        *(f"samna.{chip}{part}" for chip in ("speck2e", "speck2f") for part in ("", ".configuration")),
    ]
    with pytest.MonkeyPatch.context() as patch:
        for name in names:
            patch.setitem(sys.modules, name, MagicMock())
        from sinabs.backend import dynapcnn

        yield dynapcnn


def outputs(network, x):
    """x: [N, T, ...]"""
    sinabs.reset_states(network)
    return network(x.flatten(0, 1)).view(*x.shape[:2], -1).sum(1)


def ranks_alike(sums, logits):
    scale = logits.abs().sum() / sums.abs().sum()
    return sums.std() > 0 and torch.allclose(sums.double() * scale, logits.double(), rtol=1e-6)


@pytest.mark.parametrize("side", [16, 64])
def test_dynapcnn_takes_a_speck_run_unchanged(side, tmp_path, dynapcnn):
    speck = spikeproof.train(tmp_path, "speck", data=tiny.frames(side), epochs=2, width=0.25, validation=0.25)
    network, x = spikeproof.to_sinabs(speck), torch.as_tensor(tiny.frames(side)["x_test"][:4]).float()
    assert ranks_alike(outputs(network, x), spikeproof.load(speck)(x))
    sinabs.reset_states(network)
    loaded = dynapcnn.DynapcnnNetwork(
        network, input_shape=x.shape[2:], batch_size=x.shape[1], dvs_input=side > 36
    )
    cores = cores_of(spikeproof.load(speck).graph())
    assert cores[0].pool == {16: 1, 64: 2}[side] and cores[-1].weight.min() == 0
    for core, layer in zip(cores, loaded.dynapcnn_layers.values(), strict=True):
        assert layer.conv_layer.weight.equal(core.weight) and layer.conv_layer.bias is None
        assert (layer.spk_layer.spike_threshold, layer.spk_layer.min_v_mem) == (core.threshold, core.floor)
        assert core.weight.abs().max() <= min(127, core.threshold) and in_whole_numbers(core).weight.equal(
            core.weight
        )


@pytest.mark.parametrize("kind", ["images", "frames"])
def test_a_certified_run_gives_the_same_logits_in_sinabs(tmp_path, kind):
    threat = {"norm": "shift", "eps": 1} if kind == "frames" else {}
    run = spikeproof.train(
        tmp_path, "certified", data=getattr(tiny, kind)(), epochs=2, width=0.25, validation=0.25, **threat
    )
    x = torch.as_tensor(getattr(tiny, kind)()["x_test"]).float()
    given = x if kind == "frames" else (255 * x).round()[:, None].expand(-1, run.recipe.steps, -1, -1, -1)
    assert ranks_alike(outputs(spikeproof.to_sinabs(run), given), spikeproof.load(run, bits=8)(x))


def test_a_leak_is_refused_by_name(tmp_path):
    with pytest.raises(spikeproof.InputError, match=r"cannot run the neurons of layers\.stem"):
        spikeproof.to_sinabs(tiny.train(tmp_path, epochs=0))


def users_network(floor=-1.0):
    def neurons():
        return sinabs.layers.IAFSqueeze(num_timesteps=4, min_v_mem=floor)

    with torch.random.fork_rng():
        torch.manual_seed(0)
        first, pool = nn.Conv2d(2, 5, 3, padding=1, bias=False), nn.AvgPool2d(2)
        return nn.Sequential(first, neurons(), pool, nn.Flatten(), nn.Linear(5 * 9, 3, bias=False), neurons())


def users_cores(network):
    x = torch.poisson(torch.ones(3, 4, 2, 6, 6), torch.Generator().manual_seed(0))
    return cores_of(walk(drive(network, x, layout="N*T").module(), x, frames=True))


def test_a_users_network_is_rounded_and_measured_as_dynapcnn_does(dynapcnn):
    loaded = dynapcnn.DynapcnnNetwork(users_network(), input_shape=(2, 6, 6), batch_size=4)
    for core, layer in zip(
        map(in_whole_numbers, users_cores(users_network())), loaded.dynapcnn_layers.values(), strict=True
    ):
        assert layer.conv_layer.weight.equal(core.weight)
        assert (layer.spk_layer.spike_threshold, layer.spk_layer.min_v_mem) == (core.threshold, core.floor)
        assert limits.memory(core) == tuple(layer.memory_summary()[part] for part in ("kernel", "neuron"))


def test_a_network_that_dynapcnn_would_round_to_nothing_is_refused():
    with pytest.raises(spikeproof.InputError, match="min_v_mem"):
        in_whole_numbers(users_cores(users_network(floor=None))[0])


def test_the_cores_have_the_memory_that_sinabs_lists(dynapcnn):
    from sinabs.backend.dynapcnn.chips.dynapcnn import DynapcnnConfigBuilder

    listed = [
        (core.kernel_memory / 1024, core.neuron_memory / 1024)
        for core in DynapcnnConfigBuilder.get_constraints()
    ]
    assert listed == list(zip(limits.WEIGHT_MEMORY, limits.NEURON_MEMORY, strict=True))
