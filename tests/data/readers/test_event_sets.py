import numpy as np
import pytest
import torch

from spikeproof.data.events import Framing
from spikeproof.data.named import sets
from spikeproof.data.options import DataOptions
from spikeproof.data.simulation.saccades import simulate
from spikeproof.data.sources import load
from spikeproof.data.storage import listing
from spikeproof.data.storage.cache import cache_folder
from spikeproof.errors import InputError
from tests.data.writers import (
    RECORDINGS,
    assert_same,
    everything,
    gesture_files,
    nmnist,
    npz,
    put,
    put_all,
    random_events,
)


def recordings(name="a.bin", side=34):
    folders = ("Train/0", "Train/1", "Test/0", "Test/1")
    return {
        f"{folder}/{name}": RECORDINGS[name](random_events(n, side=side)) for n, folder in enumerate(folders)
    }


@pytest.mark.parametrize(
    ("name", "side"), [("a.bin", 34), ("v2.aedat", 128), ("a.npz", 34), ("a.aedat4", 128)]
)
def test_class_folders_of_recordings(tmp_path, name, side):
    data = load(put_all(tmp_path, recordings(name)), DataOptions(frames=3, binning="time", workers=1))
    assert (data.shape, data.events) == ((3, 2, side, side), True)
    assert np.array_equal(data.test.take([1])[0], Framing((side, side), 3, "time")(random_events(3)))


def test_the_sensor_grows_to_hold_every_recording(tmp_path):
    files = {**recordings("a.npy", side=10), "Test/1/a.npy": RECORDINGS["a.npy"](random_events(0, side=20))}
    assert load(put_all(tmp_path, files)).shape == (4, 2, 20, 20)


def test_the_second_load_opens_no_recording_even_for_another_split(tmp_path, monkeypatch):
    put_all(tmp_path, {f"{n % 2}/{n}.bin": nmnist(random_events(n)) for n in range(20)})
    first = load(tmp_path)
    monkeypatch.setattr(listing, "decode_chunks", None)
    assert_same(load(tmp_path), first)
    assert load(tmp_path, DataOptions(split_seed=3)).split_hash != first.split_hash


def test_a_truncated_cache_entry_is_rebuilt_and_a_changed_file_is_seen(tmp_path):
    data = load(put_all(tmp_path, recordings()))
    expected = everything(data.test)
    for damaged in (data.test.store.path, data.test.store.path.with_suffix(".json")):
        damaged.write_bytes(damaged.read_bytes()[:20])
        assert torch.equal(everything(load(tmp_path).test), expected)
    put(tmp_path / "Test/1/a.bin", nmnist(random_events(9, count=7)))
    assert load(tmp_path).test.take([1]).sum() == 7
    assert load(tmp_path, DataOptions(binary=True, size=2)).test.take([0]).unique().tolist() == [1]


def test_a_workers_error_reaches_the_user_and_leaves_no_entry(tmp_path):
    put_all(tmp_path, {**recordings(), "Test/1/cut.bin": b"123"})
    with pytest.raises(InputError, match=r"cut\.bin is truncated"):
        load(tmp_path, DataOptions(workers=2))
    assert [path.suffix for path in (cache_folder() / "samples").iterdir()] == [".lock"]


def test_gesture_windows_are_half_open_and_a_class_may_repeat(tmp_path):
    events = random_events(1, side=128)
    start, end = events.t[[10, 30]]
    data = load(
        put_all(tmp_path, gesture_files(f"class,startTime_usec,endTime_usec\n8,{start},{end}\n8,0,300000\n"))
    )
    assert (len(data.classes), data.train.labels.tolist(), data.shape) == (11, [7, 7], (4, 2, 128, 128))
    assert everything(data.test).sum((1, 2, 3, 4)).tolist() == [20, 200]


def test_fashion_mini_events_are_the_frames_of_its_simulated_recordings(tmp_path, monkeypatch):
    with np.load(sets.FASHION_MINI) as mini:
        first = {key: array[:10] for key, array in mini.items()}
    monkeypatch.setattr(sets, "FASHION_MINI", put(tmp_path / "mini.npz", npz(**first)))
    data = load("fashion-mini-events", DataOptions(frames=3))
    assert (data.name, data.test.labels.tolist()) == (
        "fashion-mini (simulated events)",
        first["y_test"].tolist(),
    )
    assert np.array_equal(data.test.take([7])[0], Framing((28, 28), 3)(simulate(first["x_test"][7] / 255)))
