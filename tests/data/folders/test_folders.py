import unicodedata

import numpy as np
import pytest
import torch

from spikeproof.data.options import DataOptions
from spikeproof.data.readers import images
from spikeproof.data.sources import load
from spikeproof.errors import InputError
from tests.data.writers import (
    assert_same,
    encoded,
    everything,
    image_files,
    pixels,
    put,
    put_all,
    tarred,
    zipped,
)

CLEAN = image_files()
LITTER = {
    ".DS_Store": b"x",
    "train/cat/._0.png": b"x",
    "__MACOSX/train/cat/0.png": b"x",
    "train/.ipynb_checkpoints/0.png": b"x",
    "train/dog/Thumbs.db": b"x",
    "train/dog/notes.txt": b"x",
    "train/New folder/.DS_Store": b"x",
    "README": b"x",
    "preview.png": encoded(pixels(99)),
}


@pytest.fixture
def clean(tmp_path):
    return load(put_all(tmp_path / "clean", CLEAN))


def renamed(change):
    return {change(name): content for name, content in CLEAN.items()}


def test_class_folders_give_their_pixels_and_labels(clean):
    assert (clean.classes, clean.shape, clean.test.labels.tolist()) == (
        ["cat", "dog"],
        (3, 8, 8),
        [0, 0, 1, 1],
    )
    assert torch.equal(clean.test.take([1])[0], torch.tensor(pixels(5)).permute(2, 0, 1) / 255)


@pytest.mark.parametrize(
    "files",
    [
        image_files(("Train", "Validation")),
        image_files(("TRAINING", "val")),
        image_files(("seg_train/seg_train", "seg_test/seg_test")),
        image_files(("my test data/v 2/train", "my test data/v 2/Test")),
        image_files(("traindata", "testdata")),
        image_files(("trainimages", "datasettest")),
        renamed(lambda name: "{1}/{0}data/{2}".format(*name.split("/"))),
        image_files(("train/images", "test/images")),
        image_files(("train", "test", "valid")),
        {**image_files(("train", "val")), "test/1.png": CLEAN["test/cat/0.png"]},
        {**image_files(("train", "val")), "test/unknown/1.png": CLEAN["test/cat/0.png"]},
        {**CLEAN, **LITTER},
        renamed(lambda name: name.replace(".png", " копия.JPG")),
        renamed(lambda name: name.removesuffix(".png")),
        renamed(lambda name: "{1}/{0}/{2}".format(*name.split("/"))),
    ],
)
def test_untidy_folders_equal_the_clean_one(tmp_path, clean, files):
    assert_same(load(put_all(tmp_path / "untidy", files)), clean)


@pytest.mark.parametrize(
    "archive",
    [
        zipped({**CLEAN, **LITTER}),
        zipped(renamed(lambda name: "data\\" + name.replace("/", "\\"))),
        *(tarred(renamed("./data/{}".format), compression) for compression in ("", "gz", "xz", "bz2")),
        tarred({"inner.zip": zipped(CLEAN)}),
    ],
    ids=range(7),
)
def test_archives_equal_the_folder_whatever_they_are_called(tmp_path, clean, archive):
    assert_same(load(put(tmp_path / "download", archive)), clean)


def test_names_in_any_script_and_either_unicode_form(tmp_path):
    files = image_files(classes=("café au lait", "猫"))
    mixed = {unicodedata.normalize("NFD" if "test" in name else "NFC", name): files[name] for name in files}
    assert load(put_all(tmp_path / "données", mixed)).classes == ["café au lait", "猫"]
    latin1 = tarred(image_files(classes=("caf\udce9", "dog")))
    assert load(put(tmp_path / "old.tar", latin1)).classes == ["caf\\xe9", "dog"]
    unflagged = zipped(image_files(classes=("cat", "XYZ"))).replace(b"XYZ", "猫".encode())
    assert load(put(tmp_path / "mac.zip", unflagged)).classes == ["cat", "猫"]


def test_a_class_missing_from_the_test_split_renumbers_nothing(tmp_path):
    files = {name: content for name, content in CLEAN.items() if not name.startswith("test/cat")}
    data = load(put_all(tmp_path / "set", files))
    assert data.test.labels.tolist() == [1, 1]
    alone = load(tmp_path / "set/test", purpose="test")
    assert alone.numbered_as(data.classes).test.labels.tolist() == [1, 1]
    with pytest.raises(InputError, match="'dog', which is not among"):
        alone.numbered_as(["cat", "cow"])
    (tmp_path / "set/test/cat").mkdir()
    assert load(tmp_path / "set/test", purpose="test").test.labels.tolist() == [1, 1]


def test_without_a_split_one_is_made_and_train_may_be_a_class(tmp_path):
    data = load(put_all(tmp_path / "vehicles", image_files([""], ("bus", "train"), each=10)))
    assert (data.classes, len(data.train), data.test.labels.tolist()) == (["bus", "train"], 18, [0, 1])
    assert "stratified" in data.split_name


def test_links_are_followed_but_not_in_circles(tmp_path, clean):
    (tmp_path / "linked").mkdir()
    for split in ("train", "test"):
        (tmp_path / "linked" / split).symlink_to(tmp_path / "clean" / split)
    (tmp_path / "clean/train/cat/loop").symlink_to(tmp_path / "linked")
    assert_same(load(tmp_path / "linked"), clean)


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (image_files(("train", "training")), "both train and training"),
        (image_files(("train", "holdout")), "beside holdout"),
        (renamed(lambda name: name.replace("test/cat", "test/Cat")), "'cat' in training but 'Cat'"),
        (renamed(lambda name: name.replace("test/", "test/x")), "no test class"),
        ({**renamed("set/{}".format), "figures/a.png": b""}, "own folder"),
        (image_files([""], ("train", "test")), "no labels"),
        ({"a.png": CLEAN["test/cat/0.png"]}, "no labels"),
        ({**CLEAN, "train/cat/a.aedat": b""}, "mixes images"),
        ({"notes.txt": b"x"}, "only files such as notes.txt"),
    ],
)
def test_what_is_ambiguous_gets_a_message(tmp_path, files, cause):
    with pytest.raises(InputError, match=cause):
        load(put_all(tmp_path / "set", files))


@pytest.mark.parametrize("pack", [put_all, lambda path, files: put(path, zipped(files))])
def test_a_damaged_file_is_named_or_skipped_and_counted(tmp_path, clean, pack):
    path = pack(
        tmp_path / "set", {**CLEAN, "train/cat/cut.png": CLEAN["test/cat/0.png"][:90], "test/dog/e.jpg": b""}
    )
    for _ in ("decoded", "cached"):
        with pytest.raises(InputError, match=f"{path}/train/cat/cut.png is truncated.*skip_bad"):
            load(path)
        skipped = load(path, DataOptions(skip_bad=True))
        assert_same(skipped, clean)
        assert len(skipped.skipped) == 2


def test_mixed_sizes_are_brought_to_the_commonest(tmp_path):
    data = load(put_all(tmp_path, {**CLEAN, "test/cat/0.png": encoded(np.full((30, 17, 3), 51, np.uint8))}))
    assert data.shape == (3, 8, 8)
    assert data.test.take([0]).unique().tolist() == [pytest.approx(0.2)]
    assert load(tmp_path, DataOptions(size=5)).shape == (3, 5, 5)


def test_a_grey_set_stays_grey_unless_one_image_has_colour(tmp_path, monkeypatch):
    monkeypatch.setattr(images, "IMAGES_TO_JUDGE_BY", 2)
    files = {name: encoded(pixels(n)[..., 0]) for n, name in enumerate(CLEAN)}
    files["train/cat/0.png"] = encoded(pixels(0)[..., [0, 0, 0]])
    assert load(put_all(tmp_path, files)).shape == (1, 8, 8)
    put(tmp_path / "test/dog/1.png", CLEAN["test/dog/1.png"])
    assert torch.equal(everything(load(tmp_path).test)[3], torch.tensor(pixels(7)).permute(2, 0, 1) / 255)


def test_a_split_within_classes_beside_a_folder_that_names_none_is_refused(tmp_path):
    files = renamed(lambda name: "{1}/{0}/{2}".format(*name.replace("train", "learning").split("/")))
    with pytest.raises(InputError, match="has a split in cat but none in cat/learning"):
        load(put_all(tmp_path, files))
