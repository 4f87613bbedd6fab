"""Rounding keeps a network's answers on inputs of any range, and an export says what it has cost."""

import pytest
import torch
from torch import nn

from spikeproof.errors import InputError
from spikeproof.graph import layers
from spikeproof.graph.integer.network import integer_network
from spikeproof.graph.integer.rounding import InputRange
from spikeproof.graph.nir.network import load_nir
from spikeproof.nn import LIF
from spikeproof.records.input import InputSpec
from tests.devices.stand_in import stand_in
from tests.graph.exchange import built
from tests.graph.exchange.graphs import nir
from tests.graph.exchange.networks import exported


class Sensor(nn.Module):
    """Signals [N, 2, 32], normalized by channel, through weights far below the threshold."""

    def __init__(self, low, high, padding):
        super().__init__()
        torch.manual_seed(0)
        self.register_buffer("mean", (low + high) / 2)
        self.register_buffer("std", (high - low) / 8)
        self.conv, self.neurons = nn.Conv1d(2, 8, 31, padding=padding), LIF(tau=None, threshold=2.0)
        self.pool, self.head = nn.AvgPool1d(2, 1), nn.Linear(8 * (1 + 2 * padding), 4, bias=False)

    def forward(self, x):
        currents = self.pool(self.conv((x - self.mean) / self.std)).flatten(1)
        return self.head(self.neurons(currents.expand(8, -1, -1))).mean(0)


@pytest.mark.parametrize("padding", [0, 1])
@pytest.mark.parametrize(
    "ranges", [[(0, 0.001)] * 2, [(-3000, 3000)] * 2, [(1000, 1001)] * 2, [(0, 0.01), (-900, -100)]]
)
def test_inputs_of_any_range_keep_their_answers(tmp_path, ranges, padding):
    low, high = torch.tensor(ranges).float().T[..., None]
    model, x = Sensor(low, high, padding), low + (high - low) * torch.rand(200, 2, 32)
    hull = float(low.min()), float(high.max())
    spec = InputSpec(
        shape=(2, 32), axes="CL", given="CL", taken="CL", range=hull, channel_ranges=ranges, units="values"
    )
    whole = integer_network(model, (2, 32), 8, InputRange.of(spec))
    done = exported(whole, x, tmp_path / "net.nir", original=model, accept_loss=True)
    assert len(model(x).argmax(1).unique()) > 2 and done.cost.accuracy > 0.9
    torch.testing.assert_close(load_nir(tmp_path / "net.nir")(x), whole(x))


def test_values_without_a_range_cannot_be_rounded():
    with pytest.raises(InputError, match="Give --range"):
        integer_network(built.network("soft", False), built.IMAGE, 8, InputRange(0, float("inf")))


@pytest.mark.parametrize("name", ["reshape", "two convolutions", "two matrices"])
def test_weights_in_a_row_keep_their_answers_on_images(name):
    model, x = built.network(name, frames=False), built.samples(False, 200)
    for bits in (8, 16):
        assert (integer_network(model, built.IMAGE, bits)(x) - model(x)).abs().mean() < 0.2 * model(x).std(
            0
        ).mean()


def test_weights_of_many_thresholds_fit_the_files_width(tmp_path):
    add = built.Builder(frames=True)
    add.conv(3)
    add(layers.Affine(40.0))
    add.fire()
    add.dense(built.CLASSES)
    model, x = add.done(), built.samples(True)
    whole = integer_network(model, x.shape[1:], 8)
    exported(whole, x[:4], tmp_path / "net.nir")
    weights = [
        node.weight for node in nir.read(tmp_path / "net.nir").nodes.values() if hasattr(node, "weight")
    ]
    assert [abs(weight).max() for weight in weights] == [127, 127] and not any((w % 1).any() for w in weights)
    assert load_nir(tmp_path / "net.nir").usage.gains


@pytest.mark.parametrize("file", ["net.nir", "net.c"])
def test_a_large_loss_is_written_only_on_request(tmp_path, file):
    model, x = built.network("soft", frames=False), built.samples(False, 64)
    whole, out = integer_network(model, built.IMAGE, 2), tmp_path / file
    with pytest.raises(InputError, match=r"accuracy of 100\.0% and the file \d\d\.\d%.*--accept-loss"):
        exported(whole, x, out, original=model)
    assert not list(tmp_path.iterdir())
    cost = exported(whole, x, out, original=model, accept_loss=True).cost
    assert out.exists() and cost.other_predictions == (whole(x).argmax(1) != model(x).argmax(1)).sum()


def test_a_file_whose_weights_were_edited_is_no_longer_taken_for_exact(tmp_path):
    whole = integer_network(built.network("soft", False), built.IMAGE, 8)
    exported(whole, built.samples(False, 2), tmp_path / "net.nir")
    graph = nir.read(tmp_path / "net.nir")
    next(node for node in graph.nodes.values() if hasattr(node, "weight")).weight.flat[0] += 0.25
    nir.write(tmp_path / "edited.nir", graph)
    assert [load_nir(tmp_path / name).graph().whole_numbers for name in ("net.nir", "edited.nir")] == [
        True,
        False,
    ]


@pytest.mark.parametrize("kind", ["cuda", "mps"])
def test_integer_networks_and_their_files_run_on_any_device(tmp_path, kind):
    x, whole = built.samples(False, 4), integer_network(built.network("hard", False), built.IMAGE, 8)
    exported(whole, x, tmp_path / "net.nir")
    networks = [whole, *(load_nir(tmp_path / "net.nir", reading=name) for name in ("nir", "norse"))]
    expected = [network(x).float() for network in networks]
    with stand_in(kind):
        for network, on_cpu in zip(networks, expected, strict=True):
            there = x.to(kind).requires_grad_()
            logits = network.to(kind)(there)
            assert torch.autograd.grad(logits[:, 0].sum(), there)[0].any()
            torch.testing.assert_close(logits.float().cpu(), on_cpu)
