"""Which layer of a recipe wins over which."""

import numpy as np
import pytest

from spikeproof.runs.resolve import resolve
from tests.training import tiny

NEURON = {"tau": 3.0, "threshold": 0.5}


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    folder = tmp_path_factory.mktemp("start")
    np.savez(folder / "data.npz", **tiny.images())
    return tiny.train(folder / "run", data=folder / "data.npz", epochs=0, neuron=NEURON, validation=0.25)


@pytest.mark.parametrize(
    ("written", "flags", "tau"),
    [
        ("", {}, 3),  # The run that it starts from.
        ('defense = "hosnn"', {}, 5),  # The defense's authors.
        ('defense = "hosnn"\nneuron.tau = 7', {}, 7),
        ('defense = "hosnn"\nneuron.tau = 7', {"neuron.tau": 9}, 9),
        ('defense = "hosnn"\nhosnn.rate = 0.1', {"defense": "none"}, 3),
    ],
)
def test_each_layer_wins_over_those_before_it_key_by_key(start, tmp_path, written, flags, tau):
    (tmp_path / "recipe.toml").write_text(f"epochs = 1\n{written}")
    recipe = resolve(tmp_path / "recipe.toml", {"data": start.recipe.data, "init": start, **flags}).recipe
    assert (recipe.neuron.tau, recipe.neuron.threshold, recipe.validation) == (tau, 0.5, 0.25)


def test_other_data_does_not_take_over_the_holdout(start, tmp_path):
    np.savez(tmp_path / "data.npz", **tiny.images(count=30))
    assert resolve(None, {"data": tmp_path / "data.npz", "init": start}).recipe.validation == 0.1
