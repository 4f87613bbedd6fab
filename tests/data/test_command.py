from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.data.writers import image_files, nmnist, npz, put, put_all, random_events

FILES = image_files(classes=("$cat$ [red]", "猫"))


def test_the_summary_of_a_folder(cli):
    summary = cli("data", put_all(Path("set"), FILES), "--json").json
    expected = {"train": 4, "test": 4, "shape": [3, 8, 8], "classes": ["$cat$ [red]", "猫"], "range": [0, 1]}
    assert {key: summary[key] for key in expected} == expected
    assert (summary["counts"], summary["leaked"], summary["warnings"]) == (
        {"train": [2, 2], "test": [2, 2]},
        0,
        [],
    )
    assert "$cat$ [red]  2" in cli("data", "set").out


def test_an_image_in_both_splits_is_reported_by_name(cli):
    outcome = cli(
        "data", put_all(Path("set"), {**FILES, "test/猫/copy.png": FILES["train/猫/1.png"]}), "--json"
    )
    assert outcome.json["leaked"] == 1
    assert "(猫/copy.png) is training sample 3 (猫/1.png)" in outcome.err


def test_a_made_split_and_lopsided_classes_are_mentioned(cli):
    x = np.random.default_rng(0).random((43, 4, 5))
    outcome = cli("data", put(Path("a.npz"), npz(x=x, y=[1] * 40 + [2] * 3)))
    assert all(words in outcome.err for words in ("stratified", "unbalanced", "no samples of 1 class"))


def test_a_damaged_file_is_exit_2_or_counted(cli):
    put_all(Path("set"), {**FILES, "test/猫/bad.png": b"x"})
    outcome = cli("data", "set")
    assert outcome.status == 2 and "set/test/猫/bad.png" in outcome.err
    assert cli("data", "set", "--set", "dataset.skip_bad=true", "--json").json["skipped"] == 1


def test_one_recording_and_its_frames(cli):
    path = put(Path("a.bin"), nmnist(random_events(0)))
    summary = cli("data", path, "--set", "frames=6", "--out", "pictures", "--json").json
    assert (summary["events"], summary["shape"]) == (200, [6, 2, 34, 34])
    red, _, blue = np.asarray(Image.open("pictures/contact-sheet.png").convert("RGB"), int).transpose(2, 0, 1)
    assert (red - blue > 200).any() and (blue - red > 180).any()


def test_the_contact_sheet_shows_the_images_and_overwrites_nothing(cli):
    put_all(Path("set"), FILES)
    assert cli("data", "set", "--out", "sheet.png").status == 0
    drawn = {colour for _, colour in Image.open("sheet.png").convert("RGB").getcolors(10**6)}
    assert {colour for _, colour in Image.open("set/train/猫/0.png").getcolors()} <= drawn
    assert "--overwrite" in cli("data", "set", "--out", "sheet.png").err


@pytest.mark.parametrize(("shape", "kind"), [((2, 40), "signal"), ((30, 9), "features")])
def test_inputs_that_are_no_images_are_described_and_drawn(cli, shape, kind):
    put(Path("a.npz"), npz(x=np.random.default_rng(0).uniform(-2, 2, (4, *shape)), y=[0, 0, 1, 1]))
    assert "--range" in cli("data", "a.npz").err
    axes = ["--axes", "TF"] * (kind == "features")
    summary = cli("data", "a.npz", "--range", "-2,2", *axes, "--out", "sheet.png", "--json").json
    assert (summary["kind"], summary["shape"], summary["scaled"]) == (kind, list(shape), False)
    red, _, blue = np.asarray(Image.open("sheet.png").convert("RGB"), int).transpose(2, 0, 1)
    assert (red != blue).any() == (kind == "signal")  # Traces have colours, and a raster has none.


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["cifar-10"], "Did you mean 'cifar10'"),
        (["absent/a.npz"], "does not exist"),
        (["fashion-mini", "--set", "frame=3"], "Did you mean 'frames'"),
        (["fashion-mini", "--out", "a.txt"], "Cannot draw"),
    ],
)
def test_bad_arguments(cli, arguments, cause):
    outcome = cli("data", *arguments)
    assert outcome.status == 2 and cause in outcome.err
