import gzip
import hashlib
import os
import pickle
import struct
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from spikeproof.data.formats.cifar import read_batch
from spikeproof.data.named.catalog import PUBLISHED
from spikeproof.data.options import DataOptions
from spikeproof.data.sources import load
from spikeproof.data.storage.cache import cache_folder
from spikeproof.errors import InputError
from tests.data import writers
from tests.data.writers import assert_same, everything, put, put_all, random_events, tarred, zipped

X = np.random.default_rng(0).integers(0, 256, (6, 3, 32, 32), np.uint8)
Y = np.array([0, 1, 2, 9, 1, 2], np.uint8)
IDX = writers.idx_files(X[:, 0], Y)
PNGS = [writers.encoded(x.transpose(1, 2, 0)) for x in X]


def cifar_files(classes, is_binary):
    labels = [f"name{n}" for n in range(classes)]
    folder = (
        f"cifar-10-batches-{'bin' if is_binary else 'py'}"
        if classes == 10
        else f"cifar-100-{'binary' if is_binary else 'python'}"
    )
    train, test = ("data_batch_1", "test_batch") if classes == 10 else ("train", "test")
    write, suffix = (writers.cifar_binary, ".bin") if is_binary else (writers.cifar_pickle, "")
    files = {train + suffix: write(X[:4], Y[:4], classes), test + suffix: write(X[4:], Y[4:], classes)}
    if is_binary:
        files["batches.meta.txt" if classes == 10 else "fine_label_names.txt"] = "\n".join(labels).encode()
    else:
        key, meta = ("label_names", "batches.meta") if classes == 10 else ("fine_label_names", "meta")
        files[meta] = pickle.dumps({key: labels})
    return {f"{folder}/{name}": content for name, content in files.items()}


def assert_holds_the_samples(data, channels=3):
    assert torch.equal(everything(data.test), torch.tensor(X[4:, :channels]) / 255)
    assert (data.train.labels.tolist(), data.test.labels.tolist()) == ([0, 1, 2, 9], [1, 2])


@pytest.mark.parametrize("is_binary", [True, False])
@pytest.mark.parametrize("classes", [10, 100])
def test_cifar_in_torchvisions_folder_or_as_an_archive(tmp_path, classes, is_binary):
    files = cifar_files(classes, is_binary)
    put_all(Path("data"), files)
    for data in (load(f"cifar{classes}"), load(put(tmp_path / "archive", tarred(files, "gz")))):
        assert_holds_the_samples(data)
        assert data.classes[-1] == f"name{classes - 1}"


def test_a_pickle_as_python_2_wrote_it(tmp_path):
    def text(value):
        return b"T" + struct.pack("<I", len(value)) + value

    dtype = b"cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb"
    array = (
        b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R(K\x01K\x01M\x00\x0c\x86"
    )
    content = b"\x80\x02}(" + text(b"data") + array + dtype + b"\x89" + text(X[0].tobytes()) + b"tb"
    images, labels = read_batch(put(tmp_path / "test_batch", content + text(b"labels") + b"]K\x07au."), 10)
    assert np.array_equal(images, X[:1]) and labels.tolist() == [7]


def test_a_pickle_cannot_run_code_or_hold_objects(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(InputError, match=r"asks to run \w+\.mkdir"):
        read_batch(put(tmp_path / "test_batch", pickle.dumps({"data": MakesFolder()})), 10)
    assert not (tmp_path / "ran").exists()
    with pytest.raises(InputError, match="corrupt"):
        read_batch(put(tmp_path / "test_batch", writers.cifar_pickle(X.astype(object), Y)), 10)


@pytest.mark.parametrize(
    ("name", "folder"), [("mnist", "data/MNIST/raw"), ("fashion-mnist", "debian/fashion-mnist")]
)
def test_idx_in_torchvisions_and_debians_layouts(name, folder):
    put_all(Path(folder), {**IDX, **{file[:-3]: gzip.decompress(IDX[file]) for file in IDX}})
    data = load(name)
    assert_holds_the_samples(data, channels=1)
    assert (data.name, data.default_eps) == (PUBLISHED[name].title, 0.1)
    assert "has 6 samples" in data.notes[0]
    assert len(load(f"{folder}/t10k-images-idx3-ubyte.gz", purpose="test").test) == 2


def test_fashion_mini_is_cut_from_the_real_fashion_mnist_which_is_not_mnist():
    folder = "/usr/share/datasets/fashion-mnist"
    if not Path(folder).is_dir():
        pytest.skip("Debian's dataset-fashion-mnist is not installed")
    whole, mini = load(folder), load("fashion-mini")
    assert (whole.name, whole.classes, len(whole.train)) == ("Fashion-MNIST", mini.classes, 60_000)
    assert torch.equal(whole.test.take(slice(500)), mini.test.take(slice(500)))
    with pytest.raises(InputError, match="is not MNIST"):
        load("mnist", DataOptions(root=folder))


def test_an_idx_header_that_lies_is_refused(tmp_path):
    for count, cause in ((2**32 - 1, "the limit is"), (5, "declares 5,120 bytes and 4,096 follow")):
        content = bytearray(writers.idx(X[:4, 0]))
        content[4:8] = count.to_bytes(4, "big")
        with pytest.raises(InputError, match=cause):
            load(put_all(tmp_path, {**IDX, "train-images-idx3-ubyte.gz": gzip.compress(content)}))


def test_parquet_shards_with_an_unlabelled_test_split(tmp_path):
    pytest.importorskip("pyarrow")
    classes, labels = [f"name{n}" for n in range(10)], Y.tolist()
    shards = {
        "train-00000-of-00002": (PNGS[:1], labels[:1]),
        "train-00001-of-00002": (PNGS[1:4], labels[1:4]),
        "validation-00000-of-00001": (PNGS[4:], labels[4:]),
        "test-00000-of-00001": (PNGS, [-1] * 6),
    }
    put_all(
        tmp_path / "imagenet-1k/data", {f"{n}.parquet": writers.parquet(*shards[n], classes) for n in shards}
    )
    data = load("imagenet", DataOptions(root=str(tmp_path)))
    assert_holds_the_samples(data)
    assert data.classes == classes


def test_one_parquet_file_with_text_labels_and_a_bad_row(tmp_path):
    pytest.importorskip("pyarrow")
    path = put(
        tmp_path / "a",
        writers.parquet([*PNGS[:2], b"x"], ["dog", "cat", "cat"], columns=("img", "fine_label")),
    )
    with pytest.raises(InputError, match=f"{path}, row 2 is truncated"):
        load(path)
    data = load(path, DataOptions(skip_bad=True), purpose="test")
    assert (data.classes, data.test.labels.tolist()) == (["cat", "dog"], [1, 0])


def test_cifar10_dvs_is_split_900_to_100_in_text_order():
    content = writers.aedat2(random_events(0, 4))
    files = {
        f"{label}/cifar10_{label}_{n}.aedat": content for label in ("airplane", "cat") for n in range(1000)
    }
    put_all(Path("data/CIFAR10DVS/extract"), files)
    data = load("cifar10-dvs", DataOptions(size=2, workers=0))
    assert (data.train.labels.bincount().tolist(), data.test.labels.bincount().tolist()) == (
        [900, 900],
        [100, 100],
    )
    assert not set(data.train.rows.tolist()) & set(data.test.rows.tolist())
    held = {int(Path(data.test.store.sources[row]).stem.rpartition("_")[2]) for row in data.test.rows}
    assert held == {*range(91, 100), *range(909, 1000)}
    assert "first 90%" in data.split_name


def test_dvs_gesture_from_ibms_archive_or_spikingjellys_events(tmp_path):
    put(tmp_path / "a/DVS128Gesture/download/DvsGesture.tar.gz", tarred(writers.gesture_files(), "gz"))
    windows = [[int(cell) for cell in line.split(",")] for line in writers.GESTURE_TABLE.splitlines()[1:]]
    for seed, split in enumerate(("train", "test")):
        for n, (label, start, end) in enumerate(windows):
            content = writers.RECORDINGS["a.npz"](random_events(seed, side=128).between(start, end))
            put(tmp_path / f"b/events_np/{split}/{label - 1}/user01_led_{n}.npz", content)
    archive, events = (load("dvs-gesture", DataOptions(root=str(tmp_path / root))) for root in "ab")
    assert archive.test.labels.tolist() == [0, 7, 7, 10]
    assert_same(archive, events)


@pytest.mark.parametrize("name", PUBLISHED)
def test_offline_a_missing_set_says_what_to_fetch_and_asks_no_server(cli, mirror, monkeypatch, name):
    monkeypatch.setenv("SPIKEPROOF_OFFLINE", "1")
    outcome = cli("data", name)
    assert outcome.status == 2
    assert str(cache_folder() / "downloads" / name) in outcome.err
    assert ("SPIKEPROOF_OFFLINE" in outcome.err) != ("manual download" in outcome.err)
    assert not mirror.asked


def publish(monkeypatch, mirror, name, files):
    """Serve `files` from the loopback mirror, and expect their checksums."""
    remotes = [remote for remote in PUBLISHED[name].remotes if remote.name in files]
    remotes = tuple(remote._replace(md5=hashlib.md5(files[remote.name]).hexdigest()) for remote in remotes)
    monkeypatch.setitem(PUBLISHED, name, replace(PUBLISHED[name], remotes=remotes))
    mirror.replies = {file: (200, content, len(content)) for file, content in files.items()}


def downloadable(name):
    bins = {f"{digit}/1.bin": writers.nmnist(random_events(digit)) for digit in (0, 1)}
    aedats = {f"{n}.aedat": writers.aedat2(random_events(n)) for n in (0, 1)}
    return {
        "mnist": IDX,
        "cifar10": {"cifar-10-binary.tar.gz": tarred(cifar_files(10, True), "gz")},
        "n-mnist": {
            f"{s.lower()}.zip": zipped({f"{s}/{n}": bins[n] for n in bins}) for s in ("Train", "Test")
        },
        "cifar10-dvs": {
            f"{c}.zip": zipped({f"{c}/{n}": aedats[n] for n in aedats}) for c in ("airplane", "cat")
        },
    }[name]


@pytest.mark.parametrize("name", ["mnist", "cifar10", "n-mnist", "cifar10-dvs"])
def test_a_download_happens_once(cli, mirror, monkeypatch, name):
    files = downloadable(name)
    publish(monkeypatch, mirror, name, files)
    first = cli("data", name, "--json").json
    assert (first["name"], first["test"]) == (PUBLISHED[name].title, 2)
    assert cli("data", name, "--json").json == first
    assert sorted(mirror.asked) == sorted(files)


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        ((202, b"", 0), "MD5 hash"),
        ((200, b"\n<!DOCTYPE html>", 16), "MD5 hash"),
        ((200, b"\x1f\x8b", 999), "Connection broken"),
        ((200, b"other", 5), "MD5 hash"),
        ((404, b"", 0), "404"),
    ],
)
def test_a_failed_download_leaves_no_file_and_can_be_finished(cli, mirror, monkeypatch, reply, cause):
    publish(monkeypatch, mirror, "mnist", IDX)
    file = "t10k-images-idx3-ubyte.gz"
    good, mirror.replies[file] = mirror.replies[file], reply
    outcome = cli("data", "mnist")
    folder = cache_folder() / "downloads/mnist"
    assert outcome.status == 2 and cause in outcome.err and f"save it as {folder / file}" in outcome.err
    assert not [path for path in folder.iterdir() if "t10k" in path.name]
    with pytest.raises(InputError, match="Found no copy"):
        load("mnist", download=False)
    mirror.replies[file] = good
    assert_holds_the_samples(load("mnist"), channels=1)
    assert len(mirror.asked) == 5


def test_idx_files_that_name_no_split_beside_others_are_refused(tmp_path):
    files = {file.removeprefix("t10k-"): content for file, content in IDX.items()}
    with pytest.raises(InputError, match="gz names no split, though others do"):
        load(put_all(tmp_path, files))
