"""A run that starts from another must not validate on what that one trained on."""

import numpy as np
import pytest
import torch

from spikeproof.data import sources
from spikeproof.runs.recipe import Recipe
from spikeproof.runs.resolve import resolve
from spikeproof.training.api import training_splits
from tests.training import tiny


def given(arrays, path):
    if not path.suffix:
        return arrays
    np.savez(path, **arrays)
    return path


@pytest.mark.parametrize(
    ("first", "second"),
    [("one.npz", "one.npz"), ("one.npz", "two.npz"), ("memory", "memory"), ("one.npz", "memory")],
)
def test_the_same_data_keep_their_holdout_under_any_name(first, second, tmp_path):
    start = tiny.train(tmp_path / "a", data=given(tiny.images(), tmp_path / first), validation=0.4, epochs=0)
    request = resolve(None, {"data": given(tiny.images(), tmp_path / second), "init": start.folder})
    held = start.validation(tiny.images()).test
    assert torch.equal(training_splits(request)[1].take(slice(None)), held.take(slice(None)))


@pytest.mark.parametrize("name", ["two.npz", "memory"])
def test_other_data_get_the_usual_holdout(name, tmp_path):
    start = tiny.train(tmp_path / "a", validation=0.4, epochs=0)
    request = resolve(None, {"data": given(tiny.images(count=30), tmp_path / name), "init": start.folder})
    assert request.recipe.validation == Recipe.model_fields["validation"].default


def test_data_without_a_split_keep_their_test_set_under_another_name(tmp_path):
    arrays = {"x": tiny.images()["x_train"], "y": tiny.images()["y_train"]}
    first, second = (given(arrays, tmp_path / name) for name in ("one.npz", "two.npz"))
    start = tiny.train(tmp_path / "a", data=first, dataset={"split_seed": 5}, epochs=0)
    assert resolve(None, {"data": second}).dataset.hashes != start.facts.hashes
    assert resolve(None, {"data": second, "init": start.folder}).dataset.hashes == start.facts.hashes


def test_data_under_another_name_are_read_once(tmp_path):
    start, reads = tiny.train(tmp_path / "a", data=given(tiny.images(), tmp_path / "one.npz"), epochs=0), []
    flags = {"data": given(tiny.images(), tmp_path / "two.npz"), "init": start.folder}
    resolve(None, flags, lambda *asked: reads.append(asked) or sources.load(*asked))
    assert len(reads) == 1
