"""Inputs that are not images, and the ways in which PyTorch, SpikingJelly and tonic hold them."""

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset

import spikeproof
from spikeproof.data.options import DataOptions
from spikeproof.data.sources import load
from spikeproof.errors import InputError
from tests.data.writers import everything, image_files, npy, npz, put_all, random_events

DRAWS = np.random.default_rng(0)
SIGNALS, Y = torch.tensor(DRAWS.uniform(-2, 2, (6, 3, 20)), dtype=torch.float32), torch.arange(6) % 2
FRAMES = DRAWS.poisson(0.3, (6, 4, 2, 5, 5)).astype(float)


def read(source, **options):
    return load(source, DataOptions(**options), purpose="test")


@pytest.mark.parametrize(
    ("x", "kind"),
    [
        (SIGNALS, "signal"),
        (SIGNALS.transpose(1, 2), "signal"),
        (SIGNALS[:, 0], "features"),
        (SIGNALS.abs().round(), "spikes"),
        (SIGNALS.abs().round().transpose(1, 2)[:, :, None], "spikes"),
        (SIGNALS.reshape(6, 5, 4, 3), "image"),
    ],
)
def test_with_a_range_values_and_axes_stay_as_they_are(x, kind):
    data = read((x, Y), range="-2,2")
    assert torch.equal(everything(data.test), x) and (data.spec.kind, data.spec.range) == (kind, (-2, 2))


@pytest.mark.parametrize(
    ("bounds", "cause"),
    [
        (None, "give their range"),
        ((0, 2), "outside the range 0,2"),
        ("2,-2", "LOW below HIGH"),
        ("nan,1", "LOW below"),
        ("1", "range"),
    ],
)
def test_a_missing_or_wrong_range_is_refused(bounds, cause):
    with pytest.raises(InputError, match=cause):
        spikeproof.load_data((SIGNALS, Y), range=bounds)


def test_image_files_have_a_range_of_their_own(tmp_path):
    with pytest.raises(InputError, match="Leave the range out"):
        read(put_all(tmp_path, image_files()), range="-1,1")


def time_first(items):
    return pad_sequence([x * 0.5 for x, _ in items]), torch.stack([y for _, y in items])


@pytest.mark.parametrize(
    ("settings", "rows", "factor"),
    [
        ({"batch_size": 4, "shuffle": True, "drop_last": True}, range(6), 1),
        ({"sampler": SubsetRandomSampler([5, 0, 2])}, [0, 2, 5], 1),
        ({"batch_sampler": [[3, 1], [4]]}, [1, 3, 4], 1),
        ({"batch_size": 3, "collate_fn": time_first}, range(6), 0.5),
    ],
)
def test_a_loader_gives_each_of_its_samples_once_and_in_order(settings, rows, factor):
    state = torch.get_rng_state()
    data = read(DataLoader(TensorDataset(SIGNALS, Y), **settings), range=(-2, 2))
    assert torch.equal(everything(data.test), SIGNALS[rows] * factor) and torch.equal(
        data.test.labels, Y[rows]
    )
    assert torch.equal(torch.get_rng_state(), state)


def cached_frames(folder="frames_number_4_split_by_number"):
    return {
        f"{folder}/{split}/{n % 2}/{n}.npz": npz(frames=x)
        for split in ("train", "test")
        for n, x in enumerate(FRAMES)
    }


def test_frames_as_spikingjelly_caches_them(tmp_path):
    data = read(put_all(tmp_path, cached_frames()))
    assert np.array_equal(everything(data.test), FRAMES[[0, 2, 4, 1, 3, 5]]) and data.form.kind == "frames"
    with pytest.raises(InputError, match="frames in several forms"):
        read(put_all(tmp_path, cached_frames("frames_number_8_split_by_time")))


@pytest.mark.parametrize(
    ("sample", "cause"),
    [
        (FRAMES[0, :3], "same shape"),
        (FRAMES[0] - 1, "from -1 to"),
        (FRAMES[0] / 3, "whole counts"),
        (FRAMES[0] * np.nan, "nan"),
    ],
)
def test_a_frame_file_unlike_the_others_is_named(tmp_path, sample, cause):
    with pytest.raises(InputError, match=f"9.npy.*{cause}"):
        read(put_all(tmp_path, {**cached_frames("a"), "a/test/1/9.npy": npy(sample)}))


def test_class_folders_of_signals_need_their_range(tmp_path):
    put_all(tmp_path, {f"{n // 3}/{n}.npy": npy(x.numpy()) for n, x in enumerate(SIGNALS)})
    with pytest.raises(InputError, match="give its range"):
        read(tmp_path)
    assert torch.equal(everything(read(tmp_path, range="-2,2").test), SIGNALS)


def test_tonics_gestures_are_labelled_by_their_file_names(tmp_path):
    events = random_events(0, side=30)
    columns = npy(np.stack([events.x, events.y, events.p, events.t / 1000], 1))
    files = {
        f"ibmGesture{split}/user01_led/{label}.npy": columns
        for split in ("Train", "Test")
        for label in (2, 10)
    }
    put_all(tmp_path / "DVSGesture", files)
    for data in (read("dvs-gesture", root=str(tmp_path)), read(tmp_path / "DVSGesture/ibmGestureTest")):
        assert (data.test.labels.tolist(), len(data.classes), data.shape) == ([10, 2], 11, (4, 2, 128, 128))
        assert data.test.take([0])[0, :, 1].sum() == events.p.sum()


class Sounds(list):
    sensor_size = (7, 1, 1)


def test_tonics_sounds_become_spike_trains():
    sound = np.array([(0, 1, 1), (10, 1, 1), (90, 5, 1)], [("t", int), ("x", int), ("p", int)])
    data = read(Sounds([(sound, 0), (sound, 1), (sound, 1)]), frames=2, binning="time")
    assert data.test.take([0]).tolist() == [[[0, 2, 0, 0, 0, 0, 0], [0, 0, 0, 0, 0, 1, 0]]]
    assert (data.form.kind, data.form.range) == ("spikes", (0, np.inf))
