"""AEDAT 2.0 and 3.1 against the bit tables of iniVation's specification."""

import json
import struct

import numpy as np
import pytest

import spikeproof
from spikeproof.data.formats.recordings import read_events
from spikeproof.data.options import DataOptions
from spikeproof.data.sources import load
from spikeproof.errors import InputError
from tests.data.writers import aedat2, aedat2_records, aedat3, aedat3_packet, put, put_all, random_events

ON_AT_5_2, TRIGGER = 2 << 8 | 5 << 1 | 1, 1 << 15
DAVIS_ON_AT_5_2, DAVIS_OFF_AT_345_259 = 2 << 22 | 5 << 12 | 1 << 11, 259 << 22 | 345 << 12
DAVIS_OTHERS = [1 << 10, 3 << 10, 1 << 31 | 2 << 22 | 777, 1 << 31 | 6 << 28 | 3 << 10]


def cells(tmp_path, addresses, options, chip=None, name="a.aedat"):
    """The sensor's size and the (polarity, row, column) of each event, as a model gets them."""
    content = aedat2_records(((address, t) for t, address in enumerate(addresses)), chip)
    if not (tmp_path / "0" / name).exists():
        put_all(tmp_path, {f"{label}/{name}": content for label in "01"})
    data = load(tmp_path, options, purpose="test")
    return data.shape[2:], data.test.take([0])[0].sum(0).nonzero().tolist()


@pytest.mark.parametrize("chip", [None, "ch.unizh.ini.jaer.chip.retina.DVS128"])
def test_a_dvs128_comes_out_upright_and_without_its_triggers(tmp_path, chip):
    assert cells(tmp_path, [TRIGGER, ON_AT_5_2], DataOptions(), chip) == ((128, 128), [[1, 125, 5]])


def test_only_cifar10_dvs_is_turned_and_no_reading_gets_anothers_cache(tmp_path):
    addresses, turned = [TRIGGER, ON_AT_5_2], [0, 122, 125]
    assert cells(tmp_path / "a", addresses, DataOptions(), name="cifar10_cat_7.aedat")[1] == [turned]
    assert cells(tmp_path / "b", addresses, DataOptions().as_read_before(1, None))[1] == [
        turned,
        [1, 127, 127],
    ]
    assert cells(tmp_path / "b", addresses, DataOptions())[1] == [[1, 125, 5]]
    assert cells(tmp_path / "b", addresses, DataOptions(orientation="cifar10-dvs"))[1] == [turned]


@pytest.mark.parametrize("chip", [None, "eu.seebetter.ini.chips.davis.Davis346red"])
def test_a_davis_is_read_without_its_frames_triggers_and_inertial_samples(tmp_path, chip):
    addresses = [DAVIS_ON_AT_5_2, *DAVIS_OTHERS, DAVIS_OFF_AT_345_259]
    assert cells(tmp_path, addresses, DataOptions(), chip) == ((260, 346), [[0, 0, 345], [1, 257, 5]])


def test_a_davis_without_a_name_is_turned_over_on_the_sensor_of_the_whole_set(tmp_path):
    put(tmp_path / "2/a.aedat", aedat2_records([(DAVIS_OFF_AT_345_259, 0)]))
    assert cells(tmp_path, [DAVIS_ON_AT_5_2], DataOptions()) == ((260, 346), [[1, 257, 5]])


@pytest.mark.parametrize(
    ("address", "chip", "cause"),
    [
        (1 << 20 | 1, None, "neither a DVS128 nor a DAVIS"),
        (DAVIS_ON_AT_5_2, "DVS128", "a DVS128 does not write"),
        (ON_AT_5_2, "DVS128StereoPair", "only from one DVS128"),
        (ON_AT_5_2, "CochleaAMS1c", "from the camera CochleaAMS1c"),
        (DAVIS_OFF_AT_345_259, "DAVIS240C", "outside the 240×180 sensor"),
    ],
)
def test_other_addresses_are_refused(tmp_path, address, chip, cause):
    with pytest.raises(InputError, match=cause):
        read_events(put(tmp_path / "a.aedat", aedat2_records([(address, 0)], chip)))


def test_two_cameras_are_not_merged_but_another_sensor_may_share_the_file(tmp_path):
    one, event = aedat3(random_events(0, 3)), struct.pack("<II", 3, 9)
    assert len(read_events(put(tmp_path / "a.aedat", one + aedat3_packet(event, kind=0, source=2)))) == 3
    two = put(tmp_path / "b.aedat", one + aedat3_packet(event, source=2))
    with pytest.raises(InputError, match="events of 2 cameras"):
        read_events(two)
    assert len(read_events(two, "first")) == 4


def test_a_stored_run_keeps_the_orientation_that_it_was_trained_on(tmp_path, cli):
    files = {f"{n % 2}/{n}.aedat": aedat2(random_events(n, side=30)) for n in range(12)}
    recipe = {"data": put_all(tmp_path / "set", files), "model": "convnet", "width": 0.125, "epochs": 0}
    options = {"size": 8, "frames": 1}
    turned = load(recipe["data"], DataOptions(orientation="cifar10-dvs", **options))
    run = spikeproof.train("old", dataset={"orientation": "cifar10-dvs", **options}, **recipe)
    predicted = cli("predict", "old", tmp_path / "set/0/0.aedat", "--json").json

    # The first release wrote neither of these keys, and turned every recording.
    facts, stored = run.folder / "run.json", run.folder / "recipe.toml"
    kept = {
        key: value
        for key, value in json.loads(facts.read_text()).items()
        if key not in ("readers", "orientation")
    }
    facts.write_text(json.dumps(kept))
    stored.write_text(stored.read_text().replace('orientation = "cifar10-dvs"\n', ""))

    resumed = spikeproof.train("old", dataset=options, **recipe)
    assert resumed.dataset().content_hash == turned.content_hash
    assert cli("predict", "old", tmp_path / "set/0/0.aedat", "--json").json == predicted
    assert (
        spikeproof.train("tuned", dataset=options, init="old", **recipe).dataset().content_hash
        == turned.content_hash
    )
    assert spikeproof.train("new", dataset=options, **recipe).dataset().content_hash != turned.content_hash


def test_version_2_goes_on_past_the_wrap_of_its_32_bits(tmp_path):
    times = [2**32 - 400 + 100 * step for step in range(8)]
    body = np.array([(4 << 8 | 3 << 1, t % 2**32) for t in times], ">u4").tobytes()
    assert read_events(put(tmp_path / "a.aedat", b"#!AER-DAT2.0\r\n" + body)).t.tolist() == times


@pytest.mark.parametrize("chip", [b"", b"# AEChip: eu.seebetter.ini.chips.davis.Davis346B\r\n"])
def test_the_triggers_of_a_davis_are_left_out(tmp_path, chip):
    """jAER's DavisChip gives 1024 + 2, 3 and 4 for a falling edge, a rising one and a pulse."""
    pixel = 4 << 22 | 3 << 12 | 1 << 11
    body = np.array([(pixel, 10), (1027, 11), (pixel, 12), (1026, 13), (1028, 14)], ">u4").tobytes()
    assert read_events(put(tmp_path / "a.aedat", b"#!AER-DAT2.0\r\n" + chip + body)).t.tolist() == [10, 12]
