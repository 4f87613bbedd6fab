"""Each reader gives back what was written, and on mutated files refuses or returns the right shapes.

Set FUZZ_ROUNDS for a longer run.
"""

import gzip
import os
import random
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest

from spikeproof.data.events import Framing
from spikeproof.data.folders.label_tables import from_label_tables
from spikeproof.data.folders.tree import Tree
from spikeproof.data.formats.archives import Unpacker
from spikeproof.data.formats.cifar import read_batch
from spikeproof.data.formats.idx import read_idx
from spikeproof.data.formats.images import fit, open_image
from spikeproof.data.formats.npy import read_npz
from spikeproof.data.formats.recordings import read_events
from spikeproof.data.options import DataOptions
from spikeproof.data.readers.recordings import read_windows
from spikeproof.data.sources import load
from spikeproof.data.storage.workers import ordered_map
from spikeproof.errors import InputError
from tests.data import writers
from tests.data.mutants import frames_or_refusal, mutate
from tests.data.writers import RECORDINGS, each_event, put, random_events

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 60))
SEEDS = range(12)


def random_array(seed, dtype="u1"):
    draws = np.random.default_rng(seed)
    return draws.integers(0, 256, draws.integers(1, 6, draws.integers(1, 5))).astype(dtype)


def random_batch(seed, classes=10):
    draws = np.random.default_rng(seed)
    count = draws.integers(1, 3)
    return draws.integers(0, 256, (count, 3, 32, 32), np.uint8), draws.integers(0, classes, count)


def unpacked(path):
    folder = Path(tempfile.mkdtemp(dir=path.parent))
    try:
        Unpacker(folder, path.stat().st_size, lambda _: None).unpack(path)
        return {
            str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()
        }
    finally:
        shutil.rmtree(folder)


@pytest.mark.parametrize("name", RECORDINGS)
def test_recordings_come_back_as_written(tmp_path, name):
    written = [random_events(seed, 1 + seed**2 * 3, side=11 * seed + 1, span=2**23) for seed in SEEDS]
    paths = [put(tmp_path / str(n) / name, RECORDINGS[name](events)) for n, events in enumerate(written)]
    read = ordered_map(read_events, paths, workers=int(name == "a.aedat4"))
    assert list(map(each_event, read)) == list(map(each_event, written))


@pytest.mark.parametrize("seed", SEEDS)
def test_arrays_and_archives_come_back_as_written(tmp_path, seed):
    array = random_array(seed, ("u1", "i4", "f4")[seed % 3])
    pack = gzip.compress if seed % 2 else bytes
    assert np.array_equal(read_idx(put(tmp_path / "idx", pack(writers.idx(array)))), array)
    assert np.array_equal(read_npz(put(tmp_path / "npz", writers.npz(a=array.T)))["a"], array.T)
    classes = (10, 100)[seed % 2]
    x, y = random_batch(seed, classes)
    batches = {
        "b.bin": writers.cifar_binary(x, y, classes),
        "b": writers.cifar_pickle(x, y, classes, 2 + seed % 4),
    }
    for name, content in batches.items():
        images, labels = read_batch(put(tmp_path / name, content), classes)
        assert np.array_equal(images, x) and np.array_equal(labels, y)
    files = {"é/" * n + "x" * 20 * seed + ".f": random_array(seed + n).tobytes() for n in range(3)}
    for content in (writers.zipped(files), writers.tarred(files, ("", "gz", "bz2")[seed % 3])):
        assert unpacked(put(tmp_path / "archive", content)) == files


@pytest.mark.parametrize("seed", SEEDS)
def test_images_and_tables_come_back_as_written(tmp_path, seed):
    draws = random.Random(seed)
    image = writers.pixels(seed, draws.randint(1, 40), draws.randint(1, 40))
    path = put(tmp_path / "image", writers.encoded(image, draws.choice(["PNG", "BMP", "TIFF"])))
    assert np.array_equal(fit(open_image(str(path)), (3, *image.shape[:2])), image.transpose(2, 0, 1))
    rows = [
        (draws.randint(1, 11), *sorted(draws.sample(range(2**32), 2))) for _ in range(draws.randint(1, 9))
    ]
    separator, end = draws.choice(",;\t| "), draws.choice(["\n", "\r\n", "\r"])
    assert (
        read_windows(put(tmp_path / "table", end.join(separator.join(map(str, row)) for row in rows))) == rows
    )


def check_batch(path):
    images, labels = read_batch(path, 10)
    assert images.shape == (len(labels), 3, 32, 32) and 0 <= labels.min() <= labels.max() < 10


def check_idx(path):
    array = read_idx(path)
    assert 4 + 4 * array.ndim + array.nbytes in (path.stat().st_size, len(writers.idx(IMAGES)))


def check_image(path):
    assert fit(open_image(str(path)), (3, 5, 5)).shape == (3, 5, 5)


def check_set(path):
    data = load(path, DataOptions(size=8), purpose="test")
    assert data.test.take(slice(None)).shape == (len(data.test.labels), *data.shape)
    assert data.test.labels.max() < len(data.classes)


def check_archive(path):
    assert all(".." not in Path(name).parts for name in unpacked(path))


def check_windows(path):
    assert all(label >= 1 and start < end for label, start, end in read_windows(path))


def check_labels(path):
    named, classes = from_label_tables(Tree(path.parent, "", {path.name: 1}, ""), ["a.png", "b.png"], []) or (
        {},
        [],
    )
    assert all(set(part) <= set(classes) for part in named.values())


IMAGES = np.arange(50, dtype=np.uint8).reshape(2, 5, 5)
FILES = {"a/b.png": bytes(range(99)), "c.txt": b"text"}
FUZZED = {
    "idx": (lambda: writers.idx(IMAGES), check_idx),
    "idx.gz": (lambda: gzip.compress(writers.idx(IMAGES), mtime=0), check_idx),
    "batch.bin": (lambda: writers.cifar_binary(*random_batch(0)), check_batch),
    "batch": (lambda: writers.cifar_pickle(*random_batch(0)), check_batch),
    "set.npz": (lambda: writers.npz(x=IMAGES, y=[0, 1]), check_set),
    "a.parquet": (lambda: writers.parquet([writers.encoded(IMAGES[0])] * 2, [0, 1], ["a", "b"]), check_set),
    "a.zip": (lambda: writers.zipped(FILES), check_archive),
    "a.tar": (lambda: writers.tarred(FILES)[:3072], check_archive),
    "a.tar.bz2": (lambda: writers.tarred(FILES, "bz2"), check_archive),
    "windows.csv": (writers.GESTURE_TABLE.encode, check_windows),
    "labels.csv": (lambda: b"file,label,split\na.png,cat,train\nb.png,dog,test\n", check_labels),
    **{
        kind: (lambda kind=kind: writers.encoded(writers.pixels(0), kind), check_image)
        for kind in ("PNG", "JPEG", "BMP", "TIFF", "WEBP")
    },
}


@pytest.mark.filterwarnings("ignore:invalid escape sequence")
@pytest.mark.parametrize("name", FUZZED)
def test_a_mutated_file_is_refused_or_has_the_right_shape(tmp_path, name):
    write, check = FUZZED[name]
    content, refused = write(), 0
    check(put(tmp_path / name, content))
    for seed in range(ROUNDS):
        try:
            check(put(tmp_path / name, mutate(content, seed)))
        except InputError:
            refused += 1
    assert refused


@pytest.mark.parametrize("name", RECORDINGS)
def test_a_mutated_recording_is_refused_or_has_the_right_shape(tmp_path, name):
    content, framing = RECORDINGS[name](random_events(0, 20)), Framing((128, 128), 3, "time")
    paths = [put(tmp_path / str(seed) / name, mutate(content, seed)) for seed in range(ROUNDS)]
    # In a worker, as for a data set, so that the AEDAT 4 decoder is not started once for each file.
    outcomes = list(
        ordered_map(frames_or_refusal, [(path, framing) for path in paths], int(name == "a.aedat4"))
    )
    crashed = [path for path, outcome in zip(paths, outcomes, strict=True) if not isinstance(outcome, str)]
    assert {frames_or_refusal((path, framing)) for path in crashed[:2]} <= {"refused"}
    assert "refused" in outcomes
