"""An exported file gives the network's spikes, here and in the libraries that are said to read it."""

import pytest
import torch

from spikeproof.errors import InputError
from spikeproof.graph import layers
from spikeproof.graph.integer.network import integer_network
from spikeproof.graph.integer.rounding import InputRange
from spikeproof.graph.nir import writing
from spikeproof.graph.nir.network import load_nir
from tests.graph.exchange.built import STEPS, Builder
from tests.graph.exchange.graphs import as_fed, in_library, nir
from tests.graph.exchange.networks import HARD, SOFT, exported, images, lively

FRAMES = (3, 2, 8, 8)


@pytest.mark.parametrize(
    ("settings", "bits", "libraries"),
    [
        ({"neuron": SOFT}, None, []),
        ({"neuron": SOFT}, 8, []),
        ({"neuron": {"tau": 3, "initial": 0.3}}, None, []),
        ({"neuron": {"tau": 3, "initial": 0.3, "reset": "hard"}}, None, []),
        ({"neuron": {"tau": 3, "reset": "hard"}}, None, ["snntorch", "spikingjelly"]),
        ({"neuron": HARD}, 4, ["spikingjelly", "norse"]),
        ({"neuron": HARD, "shape": FRAMES}, 8, ["spikingjelly", "norse"]),
        ({"neuron": SOFT, "steps": 1}, 8, ["spikingjelly", "norse"]),
        ({"name": "sew-resnet18", "steps": 2, "width": 1 / 32}, 8, ["spikingjelly"]),
    ],
)
def test_the_file_gives_the_networks_logits(tmp_path, settings, bits, libraries):
    model, out = lively(**settings), tmp_path / "net.nir"
    x = images(8, model.shape)
    model = integer_network(model, model.shape, bits) if bits else model
    export = exported(model, x[:4], out)
    assert export.comparison.spikes > 0 and export.comparison.other_spikes == 0
    assert [name for name, objection in export.libraries.items() if objection is None] == libraries
    network, expected = load_nir(out), model(x).detach().float()
    assert expected.std(0).min() > 0
    torch.testing.assert_close(network(x).float(), expected, rtol=1e-4, atol=1e-4)
    for library in libraries:
        logits = in_library(library, out, as_fed(network, x)).mean(0) * network.usage.output_scale
        torch.testing.assert_close(logits, expected, rtol=1e-4, atol=1e-4)


def test_an_integer_file_holds_whole_weights(tmp_path):
    exported(integer_network(lively(neuron=HARD), (1, 8, 8), 8), images(2), tmp_path / "net.nir")
    weighted = [node for node in nir.read(tmp_path / "net.nir").nodes.values() if hasattr(node, "weight")]
    assert sorted(abs(node.weight).max() for node in weighted) == [1, 127, 127, 127, 127]
    assert not any((node.weight % 1).any() or (node.bias % 1).any() for node in weighted)


def test_a_graph_that_differs_is_not_written(tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "_simplest", lambda layer: layer.neuron._replace(hard_reset=True))
    with pytest.raises(InputError, match="nothing was written"):
        exported(lively(neuron=SOFT), images(4), tmp_path / "net.nir")
    assert not list(tmp_path.iterdir())


def test_a_network_whose_saturation_changes_its_class_is_not_written(tmp_path):
    """The second neuron sinks far below 16 bits, and only a membrane that stopped there comes back to fire."""
    add = Builder(frames=True, shape=(2,))
    add(layers.Linear(torch.tensor([[0.0, 0.0], [-1.0, 1.0]]), None))
    add.fire()
    whole = integer_network(add.done(), (STEPS, 2), 8, InputRange(0, 1000, counts=True))
    x = torch.tensor([[[1000.0, 0]] + [[0, 100]] * (STEPS - 1)])
    assert whole(x).argmax() == 1
    with pytest.raises(InputError, match="do not saturate"):
        exported(whole, x, tmp_path / "net.nir")


def test_a_truncated_leak_names_the_key_that_avoids_it(tmp_path):
    with pytest.raises(InputError, match=r'neuron\.tau = "none"'):
        exported(integer_network(lively(), (1, 8, 8), 8), images(4), tmp_path / "net.nir")


def test_no_file_is_replaced_unasked(tmp_path):
    model, out = lively(), tmp_path / "net.nir"
    out.write_text("my notes on spikeproof")
    for target, message in [
        (out, "--overwrite"),
        (tmp_path, "is a folder"),
        (tmp_path / "a.toml", "end in .nir"),
    ]:
        with pytest.raises(InputError, match=message):
            exported(model, images(2), target)
    exported(model, images(2), out, overwrite=True)
    exported(model, images(2), out, overwrite=True)
    assert load_nir(out).classes == 4
    assert [kept.read_text() for kept in tmp_path.glob("*.bak")] == ["my notes on spikeproof"]


def test_a_file_refuses_another_number_of_frames_than_it_was_trained_on(tmp_path):
    exported(lively(shape=FRAMES), images(2, FRAMES), tmp_path / "net.nir")
    with pytest.raises(InputError, match=r"dataset\.frames=3"):
        load_nir(tmp_path / "net.nir")(images(2, (4, *FRAMES[1:])))
