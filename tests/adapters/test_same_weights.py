"""The same weights get the same audit around each library's neuron."""

import pytest
import torch

import spikeproof
from spikeproof.data.sources import load
from tests.adapters.kit import library
from tests.adapters.ports import NEURON, PORTS, with_detached_reset

EPS = 0.03


def small(split, count):
    return torch.nn.functional.avg_pool2d(split.take(slice(0, count)), 3)[..., :8, :8], split.labels[:count]


def audited(model, **options):
    x, y = small(load("fashion-mini").test, 100)
    return spikeproof.audit(
        model, x, y, EPS, attacks="sa-pgd(steps=12,gradient=assg:0.93)", batch_size=100, **options
    )


@pytest.fixture(scope="module")
def ours(tmp_path_factory):
    folder, data = tmp_path_factory.mktemp("ours") / "run", small(load("fashion-mini").train, 1500)
    recipe = {"defense": "at", "eps": EPS, "width": 0.25, "epochs": 2, "neuron": NEURON}
    model = spikeproof.train(folder, data=data, model="spiking-convnet", **recipe).load()
    return model, audited(model)


@pytest.mark.parametrize("name", PORTS)
def test_the_same_weights_score_within_a_point(name, ours):
    if name in ("spikingjelly", "snntorch", "norse"):
        library(name)
    model, options = PORTS[name](ours[0])
    theirs, expected = audited(model, **options), ours[1]
    if name == "snntorch":  # It always detaches the reset, and one short attack shows the difference.
        expected = audited(with_detached_reset(ours[0]))
    assert 0 < expected.robust.accuracy < expected.clean.accuracy
    assert theirs.spiking_layers == expected.spiking_layers
    assert theirs.clean.accuracy == pytest.approx(expected.clean.accuracy, abs=0.0101)
    assert theirs.robust.accuracy == pytest.approx(expected.robust.accuracy, abs=0.0101)
