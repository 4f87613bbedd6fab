"""Prophesee's formats, against the bit tables of its documents. test_properties.py reads back random recordings."""

import sys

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
    "corrupt .*width": evt3(EVENTS, "% evt 3.0\n% geometry 8x128\n"),
    "limit is 4096 a side": evt3(EVENTS, "% evt 3.0\n% geometry 9000x9000\n"),
}


@pytest.mark.parametrize("cause", BAD)
def test_a_bad_recording_is_refused_with_its_cause(tmp_path, cause):
    with pytest.raises(InputError, match=cause):
        read_events(put(tmp_path / "a.raw", BAD[cause]))


def test_the_unpacked_size_has_a_limit_and_the_extra_is_named(tmp_path, monkeypatch):
    path = put(tmp_path / "a.raw", EVT3 + words("<u2", 0x8000, *[0x3000, 0x4FFF] * 100))
    monkeypatch.setattr(prophesee, "MAX_RECORDING_BYTES", 10_000)
    with pytest.raises(InputError, match="when unpacked"):
        read_events(path)
    monkeypatch.setitem(sys.modules, "faery", None)
    with pytest.raises(InputError, match=r"spikeproof\[prophesee\]"):
        read_events(path)
