"""Each kind of input is drawn as what it is."""

import base64
import io
import re

import numpy as np
import pytest
from PIL import Image

from spikeproof.reporting.audits.examples import choose_rows
from spikeproof.reporting.document.plots import raster_plot
from tests.reporting.audits import make_audit, plot_titles


def pictures(page):
    found = re.findall(r'"data:image/png;base64,([^"]+)"', page)
    return [np.asarray(Image.open(io.BytesIO(base64.b64decode(data)))) for data in found]


def with_inputs(folder, clean, worst):
    """Every sample of the audit gets these two inputs."""
    arrays = dict(np.load(folder / "adversarial.npz"))
    both = {key: np.repeat(np.float32(x)[None], 8, 0) for key, x in (("x_clean", clean), ("x", worst))}
    np.savez(folder / "adversarial.npz", **arrays | both)
    return folder


def test_a_signal_shows_the_channels_that_changed_most(tmp_path, report):
    folder = make_audit(tmp_path / "a", shape=(4, 30), subject={"kind": "signal"})
    clean = np.zeros((4, 30))
    page = report(with_inputs(folder, clean, clean + np.array([[0], [0.5], [0], [0.25]])), suffix=".html")
    assert plot_titles(page) == ["Channel 2 of 4", "Channel 4 of 4"] * 3 and "up to 0.25." in page
    assert (
        "Sample 101: square. The answer is square (right) to the original, and circle (wrong) after" in page
    )


def test_spike_trains_are_rasters_and_moved_events_are_counted(tmp_path, report):
    folder = make_audit(
        tmp_path / "a", shape=(5, 3), subject={"kind": "spikes"}, threat={"norm": "shift", "eps": 1}
    )
    page = report(with_inputs(folder, np.eye(5, 3), np.eye(5, 3, -1)), suffix=".html")
    assert (
        plot_titles(page) == ["Original", "Adversarial", "Change"] * 2 and "At least 3 events moved" in page
    )


def test_a_lone_spike_shows_in_a_long_wide_raster():
    spikes = np.zeros((1000, 700))
    spikes[333, 611] = 1
    svg = base64.b64decode(raster_plot("", spikes, 1, False).source.partition(",")[2]).decode()
    (drawn,) = pictures(svg.replace("\n", ""))
    assert np.argwhere(drawn[..., 0] == 0).tolist() == [[611 // 4, 333 // 4]]


def test_an_image_outside_the_unit_range_is_not_clipped(tmp_path, report):
    image = np.array([[[-2, -1, 0, 2]]])
    page = report(with_inputs(make_audit(tmp_path / "a", shape=(1, 1, 4)), image, image), suffix=".html")
    assert pictures(page)[0][0, :, 0].tolist() == [0, 64, 128, 255]


def test_examples_show_the_stored_pixels_with_the_broken_sample_first(tmp_path, report):
    folder = make_audit(tmp_path / "a", shape=(3, 5, 4))
    arrays = dict(np.load(folder / "adversarial.npz"))
    for save, order in ((np.savez, "C"), (np.savez_compressed, "C"), (np.savez, "F")):
        save(folder / "adversarial.npz", **{key: np.asarray(a, order=order) for key, a in arrays.items()})
        page = report(folder, suffix=".html")
        assert re.search(r"Sample (\d+): (\w+)", page).groups() == ("101", "square")
        for shown, key in zip(pictures(page), ("x_clean", "x"), strict=False):
            assert np.array_equal(shown, (arrays[key][1].transpose(1, 2, 0) * 255).round())


def test_examples_cover_the_classes_before_repeating_one():
    y = np.array([0, 0, 1, 1, 2])
    assert choose_rows(y, before=np.array([0, 0, 1, 1, 0]), after=np.array([1, 1, 0, 1, 0]), count=4) == [
        0,
        2,
        1,
        3,
    ]


@pytest.mark.parametrize(
    ("shape", "count"), [((3, 2, 4, 4), 2 * 3 * 3), ((20, 2, 4, 4), 2 * 3 * 8), ((7,), 18)]
)
def test_event_frames_and_flat_inputs_are_drawn(tmp_path, report, shape, count):
    assert len(pictures(report(make_audit(tmp_path / "a", shape=shape), suffix=".html"))) == count
