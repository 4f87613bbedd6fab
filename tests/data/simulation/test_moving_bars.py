import numpy as np
import pytest

from spikeproof.data.events import Framing
from spikeproof.data.options import DataOptions
from spikeproof.data.simulation import moving_bars
from spikeproof.data.simulation.moving_bars import DIRECTIONS, SENSOR, record_bar
from spikeproof.data.sources import load
from tests.data.writers import assert_same, everything


@pytest.mark.parametrize("scene", range(5))
def test_the_sum_over_time_is_the_same_in_every_direction(scene):
    frames = [Framing(SENSOR, 10, "time")(record_bar(scene, direction)) for direction in range(4)]
    assert len({one.sum(0).tobytes() for one in frames}) == 1
    assert len({one.tobytes() for one in frames}) == 4


def test_the_events_move_as_the_class_says_and_the_recordings_equal_the_named_set(cli, monkeypatch):
    monkeypatch.setattr(moving_bars, "SCENES", {"train": range(8), "test": range(8, 48)})
    options = DataOptions(frames=10, binning="time")
    data = load("moving-bars", options)
    counts, late, far = everything(data.test).sum(2).numpy(), np.arange(10) - 4.5, np.arange(16) - 7.5
    down, right = (np.einsum(f"ntyx,t,{axis}->n", counts, late, far) for axis in "yx")
    told = np.stack([down, -right, right, -down], 1).argmax(1)
    assert data.classes == DIRECTIONS == ["down", "left", "right", "up"]
    assert told.tolist() == data.test.labels.tolist()

    summary = cli("data", "moving-bars", "--recordings", "bars", "--json").json
    assert (summary["name"], summary["test"]) == ("bars (simulated events)", 40)
    assert_same(load("bars", options), data)
    assert "not empty" in cli("data", "moving-bars", "--recordings", "bars").err
