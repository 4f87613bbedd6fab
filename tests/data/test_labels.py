"""Labels reach the model's own outputs, or the user hears why they cannot."""

import numpy as np
import pytest

import spikeproof
from spikeproof.data.options import DataOptions
from spikeproof.data.preview.summary import summarize
from spikeproof.data.sources import load
from spikeproof.errors import InputError
from spikeproof.runs.resolve import resolve
from spikeproof.training.api import training_splits
from tests.data.writers import image_files, put_all

X = np.random.default_rng(0).random((6, 1, 5, 5))


def folder(tmp_path, names, **options):
    files = image_files([""], names.split(), each=1)
    return load(put_all(tmp_path / "set", files), DataOptions(**options), purpose="test")


@pytest.mark.parametrize(
    ("names", "outputs", "labels"),
    [
        ("ant bee cat", 3, [0, 1, 2]),
        ("3 5 8", 3, [0, 1, 2]),
        ("0 1 2", 4, [0, 1, 2]),
        ("0 1 3", 4, [0, 1, 3]),
        ("00 02 11", 12, [0, 2, 11]),
    ],
)
def test_class_folders_for_a_model_without_names(tmp_path, names, outputs, labels):
    assert folder(tmp_path, names).for_outputs(outputs).test.labels.tolist() == labels


@pytest.mark.parametrize(
    ("names", "outputs"), [("ant cat", 3), ("ant bee cat", 2), ("0 2 11", 12), ("1 2", 3)]
)
def test_classes_that_could_be_other_outputs_are_refused_with_both_counts(tmp_path, names, outputs):
    data, counts = folder(tmp_path, names), f"has {len(names.split())} classes .* has {outputs} outputs"
    with pytest.raises(InputError, match=counts):
        data.for_outputs(outputs)
    if "ant" in names:
        with pytest.raises(InputError, match=counts):
            data.numbered_as([str(number) for number in range(outputs)])


def test_the_user_may_name_the_models_classes(tmp_path):
    data = folder(tmp_path, "ant cat", classes="cat,bee,ant").for_outputs(3)
    assert (data.classes, data.test.labels.tolist()) == (["cat", "bee", "ant"], [2, 0])


def test_numbered_folders_meet_a_run_with_named_classes(tmp_path):
    assert folder(tmp_path, "0 2").numbered_as(["ant", "bee", "cat"]).test.labels.tolist() == [0, 2]


def test_numbers_that_are_matched_to_folders_in_text_order_say_so():
    data = load((X, [0, 1, 2] * 2), purpose="test").numbered_as(sorted(map(str, range(11))))
    assert data.test.labels[:3].tolist() == [0, 1, 3] and "label 2 is its output 3" in data.notes[-1]


def test_labels_that_count_from_1_in_one_split_are_refused():
    with pytest.raises(InputError, match="training labels 0 to 2 but the test labels 1 to 3"):
        load(((X, [0, 1, 2] * 2), (X, [1, 2, 3] * 2)))


@pytest.mark.parametrize(
    ("arrays", "doubt"),
    [
        ({"x": X, "y": [1] * 6}, "Every sample of arrays has the label '1'"),
        ({"x": X, "y": [0, 1, 2] * 2, "classes": ["ant", "ant", "cat"]}, "'ant' is given to more than one"),
        (
            {"x_train": X, "y_train": [0, 1] * 3, "x_test": X, "y_test": [0, 1, 5] * 2},
            "no training samples: '5'",
        ),
    ],
)
def test_doubtful_labels_get_a_note(arrays, doubt):
    assert doubt in " ".join(load(arrays, purpose="test").notes)
    assert doubt in " ".join(summarize(load(arrays))["warnings"])


def test_a_repeated_name_merges_no_classes():
    data = load({"x": X, "y": [0, 1, 2] * 2, "classes": ["ant", "ant", "cat"]}, purpose="test")
    assert data.numbered_as(["ant", "ant", "cat"]).test.labels[:3].tolist() == [0, 1, 2]
    with pytest.raises(InputError, match="'ant' names two classes"):
        data.numbered_as(["cat", "ant"])


def test_training_on_one_label_is_refused_and_on_a_repeated_name_warns():
    with pytest.warns(UserWarning, match="more than one class"):
        training_splits(resolve(None, {"data": {"x": X, "y": [0, 1] * 3, "classes": ["ant", "ant"]}}))
    with pytest.raises(InputError, match="two classes"):
        spikeproof.train("run", data=(X, [1] * 6), model="convnet", epochs=1)
