import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import IterableDataset, TensorDataset

from spikeproof.data.arrays import as_labels
from spikeproof.data.options import DataOptions
from spikeproof.data.sources import load
from spikeproof.errors import InputError
from tests.data.writers import assert_same, everything, npz, put, put_all, random_events, structured

X = np.random.default_rng(0).integers(0, 256, (20, 3, 8, 6), np.uint8)
Y = np.arange(20) % 2
SCALED = torch.tensor(X) / 255


def as_inputs(x):
    return load({"x": x, "y": np.zeros(max(len(x), 1))}, purpose="test").test.take(slice(None))


def test_fashion_mini_is_balanced_and_named():
    data = load("fashion-mini")
    assert data.train.labels.bincount().tolist() == [600] * 10
    assert data.test.labels.bincount().tolist() == [100] * 10
    assert (data.shape, data.default_eps, data.events) == ((1, 28, 28), 0.1, False)
    assert data.classes[data.train.labels[0]] == "Ankle boot"


@pytest.mark.parametrize(
    "x",
    [X, X.transpose(0, 2, 3, 1), X / 255, X.astype(">i4"), X.tolist(), SCALED, list(SCALED), X.astype("u2")],
)
def test_every_layout_and_type_gives_the_same_inputs(x):
    torch.testing.assert_close(as_inputs(x), SCALED, atol=1e-7, rtol=0)


def test_grey_images_get_a_channel_and_counts_are_not_scaled():
    assert as_inputs(X[:, 0]).shape == (20, 1, 8, 6)
    frames = np.full((2, 4, 8, 8, 2), 300)
    assert as_inputs(frames).shape == (2, 4, 2, 8, 8)
    assert as_inputs(frames).unique().tolist() == [300]
    assert as_inputs(np.full((2, 4, 2, 8, 8), 3, np.uint8)).unique().tolist() == [3]


def test_rounding_excursions_are_clamped_without_touching_the_original():
    x = torch.tensor([-3e-8, 1 + 2e-7]).reshape(1, 1, 1, 2)
    assert as_inputs(x).flatten().tolist() == [0, 1]
    assert x.min() < 0


@pytest.mark.parametrize(
    ("x", "cause"),
    [
        ((X / 255 - 0.5) / 0.25, "normalized"),
        (X / 255 - 1e-3, "normalized"),
        (X.astype(float), "divide by 255"),
        (X.astype(int) * 257, "65535"),
        (np.full((1, 1, 2, 2), np.nan), "NaN"),
        (np.full((1, 2, 2, 5, 5), -1), "polarity"),
        (X[:0], "empty"),
        (X.ravel(), "shape"),
        ([[1], [1, 2]], "regular array"),
    ],
)
def test_bad_inputs_are_refused_with_their_cause(x, cause):
    with pytest.raises(InputError, match=cause):
        as_inputs(x)


@pytest.mark.parametrize(
    "y", [Y, Y[:, None], Y[None], Y.astype(float), np.eye(2)[Y], Y.astype(bool), Y.tolist()]
)
def test_every_form_of_labels_gives_the_same(y):
    assert as_labels(y).tolist() == Y.tolist()


@pytest.mark.parametrize("y", [[0, -1], [0.5], [np.nan], [10**9], [[0.3, 0.7], [1, 0]], np.zeros((2, 2, 2))])
def test_bad_labels_are_refused(y):
    with pytest.raises(InputError):
        as_labels(y)


def test_unsplit_data_is_split_for_training_and_whole_for_testing(tmp_path):
    path = put(tmp_path / "a.npz", npz(x=X, y=Y))
    split, whole = load(path), load(path, purpose="test")
    assert split.test.labels.tolist().count(0) == split.test.labels.tolist().count(1) == 1
    assert sorted([*split.train.rows.tolist(), *split.test.rows.tolist()]) == list(range(20))
    assert "stratified" in split.notes[0]
    assert (whole.train, len(whole.test), whole.content_hash) == (None, 20, split.content_hash)
    assert split.split_hash == load(path).split_hash != load(path, DataOptions(split_seed=1)).split_hash


def test_npz_keys_as_people_spell_them(tmp_path):
    clean = load({"x_train": X, "y_train": Y, "x_test": X[:1], "y_test": Y[:1]})
    assert clean.classes == ["0", "1"]
    for keys in ("X_train Y_train X_val y_val", "train_images train_labels test_images test_labels"):
        arrays = dict(zip(keys.split(), (X, Y, X[:1], Y[:1]), strict=True))
        assert_same(load(put(tmp_path / "no suffix", npz(**arrays))), clean)
    assert_same(load(((X, Y), (X[:1], Y[:1]))), clean)
    files = {"train.npz": npz(x=X, y=Y), "test.npz": npz(x=X[:1], y=Y[:1]), "README.md": "Two splits."}
    assert_same(load(put_all(tmp_path / "folder", files)), clean)


def test_text_labels_become_classes():
    data = load((X, np.array(["dog", "cat"])[Y]), purpose="test")
    assert (data.classes, data.test.labels[:2].tolist()) == (["cat", "dog"], [1, 0])


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"x": X, "y": Y[:5]}, "20 samples but y has 5 labels"),
        ({"arr_0": X}, "holds arr_0"),
        ({"x_train": X, "y_train": Y, "x_test": X[..., :5], "y_test": Y}, "must be alike"),
        ({"x": np.array([X, None], object), "y": Y}, "pickled"),
        ({"x": X, "y": Y, "classes": np.array(["one"])}, "only 1 class names"),
    ],
)
def test_bad_npz_is_refused(tmp_path, arrays, cause):
    with pytest.raises(InputError, match=cause):
        load(put(tmp_path / "a.npz", npz(**arrays)))


class Pictures(IterableDataset):
    def __iter__(self):
        return (
            {"image": Image.fromarray(x.transpose(1, 2, 0)), "label": y} for x, y in zip(X, Y, strict=True)
        )


@pytest.mark.parametrize(
    "source", [TensorDataset(SCALED, torch.tensor(Y)), Pictures(), list(zip(X, Y, strict=True))]
)
def test_any_torch_dataset_is_read(source):
    data = load(source, purpose="test")
    assert torch.equal(everything(data.test), SCALED)
    assert data.test.labels.tolist() == Y.tolist()


def test_a_pair_of_datasets_is_train_and_test_and_leaves_no_file():
    data = load((Pictures(), TensorDataset(SCALED[:3], torch.tensor(Y[:3]))))
    assert (len(data.train), len(data.test)) == (20, 3)
    path = data.train.store.path
    del data
    assert not path.parent.exists()


def test_event_arrays_become_frames():
    recordings = [structured(random_events(seed, 100 + seed, side=12)) for seed in range(4)]
    data = load((recordings, [0, 1, 0, 1]), DataOptions(frames=3), purpose="test")
    assert data.shape == (3, 2, 12, 12)
    assert everything(data.test).sum((1, 2, 3, 4)).tolist() == [100, 101, 102, 103]


COUNTS = np.random.default_rng(0).poisson(1, (20, 2, 8, 8))
HOT = (COUNTS * (np.arange(8) % 2)).astype("u1")
HOT[:, 0, 0, 0] = 255


@pytest.mark.parametrize(
    "x",
    [
        COUNTS,
        COUNTS.astype("u1"),
        COUNTS[:, 0].astype("u1"),
        COUNTS.reshape(20, -1),
        X[:, 0, :2],
        X[:, 0, 0],
        X[:, 0] // 8,
        HOT,
        HOT[:, :1],
    ],
    ids=[
        "counts",
        "bytes of counts",
        "spike trains",
        "features",
        "signals",
        "flat bytes",
        "dense spike trains",
        "counts with a hot pixel",
        "one polarity with a hot pixel",
    ],
)
def test_whole_numbers_that_are_no_pixels_are_never_scaled(x):
    for source in ((x, Y), list(zip(x, Y, strict=True))):
        with pytest.raises(InputError, match=r"do not look like 8-bit pictures.*--range"):
            load(source)
        data = load(source, DataOptions(range="0,inf"), purpose="test")
        assert np.array_equal(everything(data.test), x) and not data.form.scaled
        assert everything(
            load(source, DataOptions().as_read_before(1, None), purpose="test").test
        ).max() == pytest.approx(x.max() / 255)


@pytest.mark.parametrize("dtype", ["u1", "i8", "?"])
def test_zeros_and_ones_stay_zeros_and_ones(dtype):
    x = (COUNTS > 0).astype(dtype)
    for source in ((x, Y), list(zip(x, Y, strict=True))):
        data = load(source, purpose="test")
        assert np.array_equal(everything(data.test), x) and not data.form.scaled


def test_pixels_are_judged_over_the_whole_set_and_a_guess_gets_a_note():
    data = load(((X, Y), (np.ones_like(X), Y)))
    assert (everything(data.test).unique().item(), data.form.scaled, data.notes) == (
        pytest.approx(1 / 255),
        True,
        (),
    )
    assert "divided by 255" in load((X.astype(int), Y), purpose="test").notes[0]
