"""Files in the layout that the makers of SHD describe."""

import gzip

import numpy as np
import pytest

from spikeproof.data.options import DataOptions
from spikeproof.data.sources import load
from spikeproof.errors import InputError
from tests.data.writers import put, zipped

h5py = pytest.importorskip("h5py")

BY_TIME = DataOptions(frames=4, binning="time")
TIMES, UNITS = [0, 0.125, 0.5, 0.5, 1], [3, 3, 650, 650, 0]


def write(path, labels, times=TIMES, keys=(b"zero", b"null")):
    path.parent.mkdir(exist_ok=True)
    with h5py.File(path, "w") as file:
        for key, kind, values in (("times", "f2", times), ("units", "u2", UNITS)):
            lists = file.create_dataset(f"spikes/{key}", (len(labels),), h5py.vlen_dtype(np.dtype(kind)))
            for row in range(len(labels)):
                lists[row] = np.array(values, kind)
        file["labels"] = np.array(labels, "u2")
        if keys:
            file["extra/keys"] = np.array(keys)
    return path


def test_a_folder_gives_both_splits_as_spike_trains_of_700_channels(tmp_path):
    write(tmp_path / "shd_train.h5", [0, 1, 1])
    write(tmp_path / "shd_test.h5", [1, 0])
    data = load(tmp_path, BY_TIME)
    assert (data.classes, data.train.labels.tolist(), data.test.labels.tolist()) == (
        ["zero", "null"],
        [0, 1, 1],
        [1, 0],
    )
    assert (data.spec.axes, data.spec.units, data.spec.binning.by, data.shape) == (
        "TF",
        "events",
        "time",
        (4, 700),
    )
    sample = data.test.take([0])[0]
    assert {tuple(at): int(sample[tuple(at)]) for at in sample.nonzero().tolist()} == {
        (0, 3): 2,
        (2, 650): 2,
        (3, 0): 1,
    }


def test_a_file_is_read_as_it_is_downloaded(tmp_path):
    content = write(tmp_path / "plain/shd_test.h5", [1, 0]).read_bytes()
    plain = load(tmp_path / "plain/shd_test.h5", BY_TIME, purpose="test")
    packed = put(tmp_path / "plain/shd_test.h5.gz", gzip.compress(content))
    for path in (packed, packed.parent, put(tmp_path / "shd_test.h5.zip", zipped({"shd_test.h5": content}))):
        assert load(path, BY_TIME, purpose="test").test.take([0, 1]).equal(plain.test.take([0, 1]))


def test_ones_own_file_has_the_channels_that_it_uses(tmp_path):
    assert load(write(tmp_path / "mine.h5", [0, 1], keys=()), BY_TIME, purpose="test").shape == (4, 651)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:900]), "truncated or corrupt"),
        (lambda path: h5py.File(path, "w").close(), "has no spikes/times"),
        (lambda path: write(path, [0, 1], TIMES[1:]), "sample 0: x, y, t and p must be .* as many"),
        (lambda path: write(path.with_name("ssc_test.h5"), [0, 1]), "are the same split"),
        (
            lambda path: write(path.with_name("ssc_train.h5"), [0, 1], keys=(b"a", b"b")),
            "classes differently",
        ),
    ],
    ids=range(5),
)
def test_what_is_wrong_is_named(tmp_path, spoil, cause):
    spoil(write(tmp_path / "shd_test.h5", [0, 1]))
    with pytest.raises(InputError, match=cause):
        load(tmp_path, purpose="test")
