"""Prophesee's formats, against the bit tables of its documents. test_properties.py reads back random recordings."""

import numpy as np
import pytest

from spikeproof.data.formats import prophesee
from spikeproof.data.formats.recordings import read_events
from spikeproof.data.options import DataOptions
from spikeproof.data.sources import load
from spikeproof.errors import InputError
from tests.data.writers import dat, each_event, everything, evt2, evt3, put, put_all, random_events

EVENTS = random_events(0, 20)
EVT3 = b"% evt 3.0\n% geometry 640x480\n% end\n"


def words(kind, *values):
    return np.array(values, kind).tobytes()


def test_vectors_of_events_count_and_triggers_do_not(tmp_path):
    time, row, base, twelve, eight, trigger = 0x8001, 0x0007, 0x3800 | 100, 0x4801, 0x5002, 0xA001
    events = read_events(put(tmp_path / "a", EVT3 + words("<u2", time, row, base, twelve, trigger, eight)))
    assert (each_event(events), events.sensor) == ([(4096, x, 7, True) for x in (100, 111, 113)], (480, 640))


def test_events_before_the_first_time_stamp_are_left_out_and_data_is_no_header(tmp_path):
    like_a_line = 8 << 28 | int.from_bytes(b"% \n", "little")
    content = b"% evt 2.0\n% end\n" + words("<u4", like_a_line, 1 << 28 | 5 << 11 | 6)
    early = b"% evt 2.0\n" + words("<u4", 1 << 28, like_a_line, 1 << 28 | 5 << 11 | 6)
    for name, written in {"a": content, "b": early}.items():
        assert each_event(read_events(put(tmp_path / name, written))) == [(0x0A2025 << 6, 5, 6, True)]


def test_class_folders_whose_headers_give_no_size_and_one_file_that_is_cut(tmp_path):
    files = {f"{n % 2}/{n}.dat": dat(random_events(n, side=9 + n), "% Version 2\n") for n in range(4)}
    put_all(tmp_path, {**files, "1/cut.dat": b""})
    with pytest.raises(InputError, match=r"cut\.dat is truncated"):
        load(tmp_path)
    data = load(tmp_path, DataOptions(skip_bad=True), purpose="test")
    assert (data.shape, everything(data.test).sum().item()) == ((4, 2, 12, 12), 800)


BAD = {
    "ends within an event": evt2(EVENTS)[:-1],
    "within its header or within an event": dat(EVENTS)[:-4],
    "no time stamp": EVT3,
    "of no type": EVT3 + np.random.default_rng(0).bytes(400),
    "such as triggers": dat(EVENTS).replace(b"\x0c\x08", b"\x0e\x08", 1),
    "encoding 2.1": evt2(EVENTS, "% evt 2.1\n"),
    "encoding 21": evt2(EVENTS, "% format EVT21;endianness=legacy\n"),
    "outside the 8×128 sensor": evt3(EVENTS, "% evt 3.0\n% geometry 8x128\n"),
    "neither its encoding nor a known camera": evt2(EVENTS, "% system_ID 99\n"),
    "limit is 4096 a side": evt3(EVENTS, "% evt 3.0\n% geometry 9000x9000\n"),
}


@pytest.mark.parametrize("cause", BAD)
def test_a_bad_recording_is_refused_with_its_cause(tmp_path, cause):
    with pytest.raises(InputError, match=cause):
        read_events(put(tmp_path / "a.raw", BAD[cause]))


def test_the_unpacked_size_has_a_limit(tmp_path, monkeypatch):
    path = put(tmp_path / "a.raw", EVT3 + words("<u2", 0x8000, *[0x3000, 0x4FFF] * 100))
    monkeypatch.setattr(prophesee, "MAX_RECORDING_BYTES", 10_000)
    with pytest.raises(InputError, match="when unpacked"):
        read_events(path)


@pytest.mark.parametrize(
    "highs", [[4090, 4094, 4097, 4099], [4094, 4095, 4096, 4097], [3000, 4500, 6400, 8200]]
)
def test_evt3_times_go_on_past_each_wrap(tmp_path, highs):
    body = words("<u2", *(word for high in highs for word in (0x8000 | high % 4096, 0x6005, 7, 0x2009)))
    assert read_events(put(tmp_path / "a", EVT3 + body)).t.tolist() == [4096 * high + 5 for high in highs]


def test_only_a_new_high_time_clears_the_low_one_and_grey_levels_are_no_events(tmp_path):
    body = words("<u2", 0x8001, 0x2001, 0x6005, 7, 0x8001, 0x2002, 0x8002, 0x2003, 0x1007, 0x2004)
    assert each_event(read_events(put(tmp_path / "a", EVT3 + body))) == [
        (4101, 2, 7, False),
        (8192, 3, 7, False),
    ]


@pytest.mark.parametrize("highs", [[100, 101, 103, 102, 104], [2**28 - 2, 2**28, 2**28 - 1, 2**28 + 1]])
def test_in_evt2_a_small_step_back_is_no_wrap(tmp_path, highs):
    body = words("<u4", *(word for high in highs for word in (8 << 28 | high % 2**28, 1 << 28 | 3 << 11 | 4)))
    assert read_events(put(tmp_path / "a", b"% evt 2.0\n% end\n" + body)).t.tolist() == sorted(
        64 * h for h in highs
    )


@pytest.mark.parametrize(
    ("write", "header", "sensor"),
    [
        (evt2, "% integrator_name Müller\n% evt 2.0\n% geometry 128x130\n% end\n", (130, 128)),
        (evt3, "% format EVT3;width=130;height=128\r\n% end\r\n", (128, 130)),
        (evt2, "% Date 2019-03-01 10:00:00\n% system_ID 21\n", (480, 640)),
        (evt3, "% system_ID 48\n", (720, 1280)),
        (evt3, "% evt 3.0\n% system_ID 26\n", None),
        (dat, "% Data file containing CD events\n% Version 2\n% format EVT3\n% system_ID 49\n", None),
    ],
)
def test_headers_as_cameras_write_them(tmp_path, write, header, sensor):
    events = read_events(put(tmp_path / "a.raw", header.encode("latin1") + write(EVENTS, "")))
    assert (each_event(events), events.sensor) == (each_event(EVENTS), sensor)


def test_a_dat_file_is_put_in_time_order_and_goes_on_past_its_wrap(tmp_path):
    times, header = [2**32 - 30, 2**32 - 50, 2**32 + 9, 2**32 + 4], b"% Version 2\n\x0c\x08"
    body = words("<u4", *(word for x, t in enumerate(times) for word in (t % 2**32, x)))
    events = read_events(put(tmp_path / "a.dat", header + body))
    assert (events.t.tolist(), events.x.tolist()) == (sorted(times), [1, 0, 3, 2])


def test_the_first_version_of_dat_has_narrower_fields(tmp_path):
    content = b"% Version 1\n\x00\x08" + words("<u4", 5, 1 << 17 | 200 << 9 | 300)
    assert each_event(read_events(put(tmp_path / "a.dat", content))) == [(5, 300, 200, True)]


@pytest.mark.parametrize("encoding", ["evt2", "evt3"])
def test_what_another_library_encodes_is_read_back(tmp_path, encoding):
    """Forty seconds, with rows dense enough to become vectors."""
    faery, draws = pytest.importorskip("faery"), np.random.default_rng(0)
    moment, y, x = (draws.random((80, 4, 64)) < draws.random((80, 4, 1))).nonzero()
    events = np.zeros(len(x), faery.EVENTS_DTYPE)
    events["t"], events["x"], events["y"], events["on"] = moment * 500_001, x, y, y % 2
    with faery.evt.Encoder(tmp_path / "a.raw", encoding, False, (64, 64), True) as encoder:
        encoder.write({"events": events})
    assert each_event(read_events(tmp_path / "a.raw")) == events.tolist()
