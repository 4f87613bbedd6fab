import re

import pytest

from spikeproof.data.readers.recordings import read_windows
from spikeproof.data.sources import load
from spikeproof.errors import InputError
from tests.data.writers import GESTURE_TABLE, assert_same, image_files, put, put_all

IMAGES = image_files()
FLAT = {"images/" + name.replace("/", "_"): content for name, content in IMAGES.items()}
TABLE = "file,label,split\n" + "".join("{0}_{1}_{2},{1},{0}\n".format(*name.split("/")) for name in IMAGES)
NUMBERED = TABLE.replace(",cat,", ",0,").replace(",dog,", ",1,")


def with_columns(header, row):
    cells = [dict(zip(("split", "label"), name.split("/"), strict=False)) for name in IMAGES]
    rows = (row.format(name=name, n=n % 3, **cells[n]) for n, name in enumerate(FLAT))
    return "\n".join([header, *rows])


def reordered(text):
    return "".join(",".join(line.split(",")[::-1]) + "\n" for line in text.splitlines())


SAVED_AS = {
    "plain": lambda text: text,
    "bom and crlf": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "utf-16 tabs": lambda text: text.replace(",", "\t").encode("utf-16"),
    "semicolons": lambda text: "sep=;\n" + text.replace(",", " ; "),
    "spaces": lambda text: text.replace(",", "  "),
    "quoted": lambda text: '"' + text.strip().replace(",", '","').replace("\n", '"\n"') + '"',
    "title and empty rows": lambda text: "My labels,,\n\n" + text.replace("\n", ",\n,,\n"),
    "numpy's savetxt": lambda text: re.sub(r"\b\d+\b", lambda number: f"{int(number[0]):.18e}", text),
    "columns reordered": reordered,
}


@pytest.mark.parametrize("how", SAVED_AS)
def test_a_label_table_equals_class_folders(tmp_path, how):
    tabled = load(put_all(tmp_path / "flat", {**FLAT, "labels.csv": SAVED_AS[how](TABLE)}))
    assert_same(tabled, load(put_all(tmp_path / "folders", IMAGES)))


@pytest.mark.parametrize("how", SAVED_AS)
def test_a_gesture_table_however_it_was_saved(tmp_path, how):
    windows = read_windows(put(tmp_path / "a.csv", SAVED_AS[how](GESTURE_TABLE)))
    assert windows == [(1, 1000, 90000), (8, 100000, 180000), (8, 180000, 200000), (11, 210000, 299000)]


@pytest.mark.parametrize(
    "table",
    [
        with_columns("id,species,Split", "{name},{label},{split}"),
        with_columns("id,x,y,class,split", "{name},3,{n},{label},{split}"),
    ],
    ids=range(2),
)
def test_the_labels_are_the_column_so_headed_or_the_only_one_left(tmp_path, table):
    assert_same(
        load(put_all(tmp_path / "flat", {**FLAT, "labels.csv": table})), load(put_all(tmp_path / "a", IMAGES))
    )


def test_a_table_per_split_with_stems_numbers_and_no_header(tmp_path):
    image = IMAGES["train/cat/0.png"]
    files = {f"{split}/{stem}.png": image for split in ("train", "test") for stem in "ab"}
    data = load(
        put_all(tmp_path, {**files, "train.csv": "a,1.000e+01\nb,２\n", "test.csv": "id;y\na;2,0\nb;02\n"})
    )
    assert (data.train.labels.tolist(), data.test.labels.tolist(), len(data.classes)) == ([2, 10], [2, 2], 11)


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        (TABLE + "gone.png,cat,train\n", "line 10: 'gone.png' names no file"),
        (TABLE.replace("\n", "\ngone.png,cat,train\n", 1), "line 2: 'gone.png' names no file"),
        (TABLE + "train_cat_0.png,dog,train\n", "a second time"),
        (TABLE.replace(",cat,", ",,", 1), "line 2 has no label"),
        (TABLE.replace(",cat,", ",Cat,", 1), "'Cat' and 'cat'"),
        (TABLE.replace(",cat,", ",<b>cat</b>,", 1), "'<b>cat</b>' and 'cat'"),
        (TABLE.replace(",cat,", ",cat.,", 1), r"'cat' and 'cat\.'"),
        (TABLE.replace(",cat,", ",ｃａｔ,", 1), "'cat' and 'ｃａｔ'"),
        ("", "labels none of the files"),
        (with_columns("file,split", "{name},{split}"), "labels none of the files"),
        (TABLE.replace(",test", ",later", 1), "the split is 'later'"),
        (TABLE.replace("label,split", "a,b").replace(",t", ",x"), "2 columns that may be the labels"),
        (TABLE.replace(",cat,", ",?,"), r"line 2 has the label '\?'"),
        (NUMBERED.replace(",0,", ",-1,"), "line 2 has the label '-1'"),
        (NUMBERED.replace(",0,", ",0.37,"), "line 2 has the label '0.37'"),
        (NUMBERED.replace(",0,", ",unknown,", 2), r"2 row\(s\) have 'unknown'"),
        (with_columns("id,x,y,species", "{name},3,{n},{label}"), r"3 columns .* \(x, y, species\)"),
        (with_columns("id,stage,label", "{name},{split},{label}"), "column 'stage', which may be a split"),
        (with_columns("id,label,fold", "{name},{label},{n}"), "column 'fold', which may be a split"),
        (
            with_columns("id,breed,partition", "{name},{label},{n}"),
            r"2 columns .* \(breed, partition\)",
        ),
        (
            with_columns("id,label,is_valid", "{name},{label},False"),
            "column 'is_valid', which may be a split",
        ),
        (TABLE.replace(",cat,", ",#DIV/0!,", 1), "line 2 has no label"),
        (NUMBERED.replace(",0,", ",about 0,", 1), "'about 0'"),
    ],
    ids=range(23),
)
def test_a_doubtful_label_table_is_refused(tmp_path, table, cause):
    with pytest.raises(InputError, match=cause):
        load(put_all(tmp_path, {**FLAT, "labels.csv": table}))


@pytest.mark.parametrize("row", ["0,1,2", "1,5,5", "1,8.01E+07,9E+07", "1,2", "1,1,000,2,000", "wave,1,2"])
def test_a_doubtful_gesture_row_is_refused(tmp_path, row):
    with pytest.raises(InputError, match="line 6"):
        read_windows(put(tmp_path / "a.csv", GESTURE_TABLE + row))
