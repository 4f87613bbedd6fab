import importlib.util
import struct
import sys
from pathlib import Path
from unittest.mock import MagicMock

import numpy as np
import pytest

from spikeproof.data.events import Events, Framing, frame_by_time
from spikeproof.data.formats.recordings import as_events, read_events
from spikeproof.data.simulation.saccades import simulate
from spikeproof.errors import InputError
from tests.data.writers import (
    RECORDINGS,
    aedat2,
    aedat2_records,
    aedat3,
    aedat3_packet,
    each_event,
    nmnist,
    put,
    random_events,
)

SAMPLES = Path(__file__).parents[3] / "../shared/data"


@pytest.fixture(scope="module")
def jelly():
    """SpikingJelly's readers and integrators. Its package imports torchvision, which they do not use."""
    folder = Path(pytest.importorskip("spikingjelly").__file__).parent / "datasets"
    modules = {}
    with pytest.MonkeyPatch.context() as patch:
        for name in (
            "torchvision",
            "torchvision.datasets.utils",
            "spikingjelly.datasets",
            "spikingjelly.datasets.base",
        ):
            patch.setitem(sys.modules, name, MagicMock(NeuromorphicDatasetFolder=object))
        for name in ("utils", "cifar10_dvs"):
            spec = importlib.util.spec_from_file_location(
                f"spikingjelly.datasets.{name}", folder / f"{name}.py"
            )
            modules[name] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(modules[name])
    return modules


def sample(name):
    if not (SAMPLES / name).exists():
        pytest.skip("the real recordings are not part of the repository")
    return SAMPLES / name


def assert_frames_equal_jellys(jelly, ours, theirs, sensor):
    for binning, split_by in (("count", "number"), ("time", "time")):
        for frames in (1, 4, 7):
            expected = jelly["utils"].integrate_events_by_fixed_frames_number(
                theirs, split_by, frames, *sensor
            )
            assert np.array_equal(Framing(sensor, frames, binning)(ours), expected)


@pytest.mark.parametrize(
    ("name", "module", "reader"),
    [
        ("a.bin", "utils", "load_ATIS_bin"),
        ("v2.aedat", "cifar10_dvs", "_load_origin_data"),
        ("v3.aedat", "utils", "load_aedat_v3"),
    ],
)
def test_files_give_spikingjellys_frames(tmp_path, jelly, name, module, reader):
    path = put(tmp_path / name, RECORDINGS[name](random_events(0, 1003, side=128)))
    ours = read_events(path, "cifar10-dvs")
    assert_frames_equal_jellys(jelly, ours, getattr(jelly[module], reader)(path), (128, 128))


def test_a_real_nmnist_recording(jelly):
    path = sample("sample_nmnist.bin")
    events = read_events(path)
    assert (len(events), events.p.sum(), each_event(events)[0], events.t[-1]) == (
        4325,
        2145,
        (654, 7, 15, True),
        311175,
    )
    assert_frames_equal_jellys(jelly, events, jelly["utils"].load_ATIS_bin(path), (34, 34))


def test_a_real_aedat4_recording_whole_and_cut(tmp_path, jelly):
    path = sample("sample.aedat4")
    events = read_events(path)
    assert (len(events), events.sensor) == (111_954, (240, 320))
    assert_frames_equal_jellys(jelly, events, vars(events), (240, 320))
    with pytest.raises(InputError, match="truncated"):
        read_events(put(tmp_path / "cut.aedat4", path.read_bytes()[:500_000]))


@pytest.mark.parametrize("binning", ["count", "time"])
@pytest.mark.parametrize("count", [0, 1, 9, 10, 4321])
def test_no_event_is_dropped(binning, count):
    events = random_events(count, count)
    for size in (None, 5):
        frames = Framing((34, 34), 10, binning, size=size)(events)
        assert (frames[:, 1].sum(), frames[:, 0].sum()) == (events.p.sum(), count - events.p.sum())


def test_time_bins_lie_on_a_fixed_grid_and_may_be_empty():
    assert frame_by_time(np.array([100, 124, 125, 199, 203]), 4).tolist() == [0, 0, 1, 3, 3]
    assert frame_by_time(np.array([0.1, 0.124, 0.126, 0.2]), 4).tolist() == [0, 0, 1, 3]
    frames = Framing((34, 34), 1000, "time")(random_events(0, 3))
    assert np.count_nonzero(frames.sum((1, 2, 3))) == 3


def test_counts_and_binary_frames_keep_the_polarities_apart():
    events = Events(
        np.arange(4), np.array([2, 2, 2, 0]), np.array([1, 1, 1, 0]), np.array([1, 1, 1, 0], bool)
    )
    assert Framing((2, 3), 1)(events).tolist() == [[[[1, 0, 0], [0, 0, 0]], [[0, 0, 0], [0, 0, 3]]]]
    assert Framing((2, 3), 1, binary=True)(events)[0, 1, 1, 2] == 1


def test_aedat2_whose_first_event_starts_like_a_header_line(tmp_path):
    for x in (0, 160):  # On a DAVIS, row 140 begins with "#", and this column with a line feed.
        events = read_events(
            put(tmp_path / "a.aedat", aedat2_records([(140 << 22 | x << 12, 7), (1 << 22, 8)]))
        )
        assert each_event(events) == [(7, x, 140, False), (8, 0, 1, False)]


def test_aedat3_overflow_spare_capacity_and_invalid_events(tmp_path):
    valid, invalid = struct.pack("<II", 5 << 17 | 6 << 2 | 3, 7), struct.pack("<II", 2, 8)
    packets = aedat3_packet(valid * 3, overflow=2, number=1) + aedat3_packet(
        invalid + valid, overflow=3, valid=1
    )
    events = read_events(put(tmp_path / "a.aedat", aedat3(random_events(0, 0)) + packets))
    assert each_event(events) == [(2 * 2**31 + 7, 5, 6, True), (3 * 2**31 + 7, 5, 6, True)]


def test_nmnist_overflow_marker_delays_later_events(tmp_path):
    events = read_events(put(tmp_path / "a.bin", bytes([1, 2, 0, 0, 9, 0, 240, 0, 0, 0, 3, 4, 128, 0, 1])))
    assert each_event(events) == [(9, 1, 2, False), (8193, 3, 4, True)]


BAD = {
    "truncated": nmnist(random_events(0))[:-1],
    "run backwards": np.random.default_rng(0).bytes(500),
    "more events than follow": aedat3(random_events(0))
    + struct.pack("<HHIIIIII", 1, 1, 8, 4, 0, *[2**32 - 1] * 3),
    "outside the 128×128": aedat3(random_events(0, side=300)),
    "DAVIS240C": aedat2(random_events(0)).replace(b"# Time", b"# AEChip: chips.DAVIS240C\r\n# Time"),
    "version '1.0'": b"#!AER-DAT1.0\r\n",
}


@pytest.mark.parametrize("cause", BAD)
def test_bad_recordings_are_refused_with_their_cause(tmp_path, cause):
    with pytest.raises(InputError, match=cause):
        read_events(put(tmp_path / "recording", BAD[cause]))


def test_event_arrays_are_sorted_and_checked():
    fields = {"t": [5.0, 1.0], "x": [1, 2], "y": [3.0, 4.0], "P": [-1, 1]}
    assert each_event(as_events(fields, "a")) == [(1, 2, 4, True), (5, 1, 3, False)]
    for change in (
        {"x": [1]},
        {"x": [-1, 0]},
        {"y": [0.5, 0]},
        {"x": [10**9, 0]},
        {"P": [7, 1]},
        {"t": [np.nan, 0]},
    ):
        with pytest.raises(InputError):
            as_events({**fields, **change}, "a")
    with pytest.raises(InputError, match="unnamed columns"):
        as_events(np.zeros((5, 4)), "a")


def test_the_simulated_sensor_fires_at_edges_only_and_in_balance():
    assert len(simulate(np.full((3, 9, 9), 0.5))) == 0
    image = np.zeros((1, 9, 12))
    image[..., 6:] = 1
    events = simulate(image)
    assert (set(events.x.tolist()), events.sensor) == ({5, 6}, (9, 12))
    # Across the edge, log brightness moves by ln(1.1 / 0.1) = 5.99 thresholds, there and back.
    assert events.p[(events.x == 5) & (events.y == 4)].tolist() == [True] * 5 + [False] * 5
    assert (np.diff(events.t) >= 0).all() and events.t[-1] <= 300_000
