"""Certificates, classes, notes, time limits and integer networks, in every format."""

import csv
import io
import json
from pathlib import Path

import pytest

from spikeproof.errors import InputError
from spikeproof.reporting.audits import curves
from spikeproof.reporting.audits.finding import gather
from tests.reporting.audits import accuracy, make_audit, point

READABLE = (".html", ".md", ".tex")


def rows(text):
    return list(csv.DictReader(io.StringIO(text)))


def by_class(label, robust):
    return {"label": label, "samples": 100, "clean": 0.8, "robust": robust, "certified": robust / 2}


def test_the_bracket_stands_in_every_format(tmp_path, report):
    proved, plain = make_audit(tmp_path / "a", certified=accuracy(0.215)), make_audit(tmp_path / "b", 0.5)
    assert "the truth on these samples between 21.5% and 25.0%" in report(proved)
    assert "“b” leads “a”" in (both := report(proved, plain))
    assert "highest certified accuracy is 21.5%, for “a”." in both and "50.0 (43.1–56.9) | – |" in both
    assert r"25.0\,{\scriptsize (19.5--31.4)} & 21.5" in report(proved, suffix=".tex")
    assert '<div class="bar certified">' in report(proved, suffix=".html")
    assert [row["certified"] for row in rows(report(proved, plain, suffix=".csv"))] == ["0.215", ""]
    assert "ertified" not in report(plain)


def test_a_closed_bracket_and_an_empty_proof_are_told_apart(tmp_path, report):
    assert "no attack can lower that" in report(make_audit(tmp_path / "a", certified=accuracy(0.25)))
    nothing = report(make_audit(tmp_path / "b", 0.0, certified=accuracy(0.0)))
    assert "no attack can lower" not in nothing and "| Certified |" in nothing


def test_a_record_that_certifies_more_than_survived_is_refused(tmp_path, report):
    with pytest.raises(InputError, match="certifies more"):
        report(make_audit(tmp_path / "a", certified=accuracy(0.3)))


def test_a_curves_band_runs_from_the_certified_to_the_audited_accuracy(tmp_path, report, monkeypatch):
    points = [
        point(0.1, 0.5) | {"certified": accuracy(0.25)},
        point(0.2, 0.25) | {"certified": accuracy(0.0)},
    ]
    folder = make_audit(tmp_path / "a", curve=points)
    assert [row["certified"] for row in rows(report(folder, suffix=".csv"))] == ["0.25", "0.0"]
    assert "| 0.1 | 80.0 | 70.0 | **50.0** (43.1–56.9) | **25.0** (19.5–31.4) |" in report(folder)
    monkeypatch.setattr(curves, "line_plot", lambda title, series, *_, **__: series)
    bands = [line.band for line in curves.eps_plot(gather([folder])[0][0]) if line.band]
    assert bands == [([80, 25, 0], [80, 50, 25])]


def test_in_any_order_the_clean_accuracy_is_no_certificate(tmp_path, monkeypatch):
    points = [point(eps, 0.5) | {"certified": accuracy(0.25)} for eps in (1, 2)]
    folder = make_audit(
        tmp_path / "a", curve=points, threat={"norm": "shift", "eps": 2, "asynchronous": True}
    )
    monkeypatch.setattr(curves, "line_plot", lambda title, series, axis, *_, **__: (series[1], axis))
    certified, axis = curves.eps_plot(gather([folder])[0][0])
    assert (certified.x, certified.y, axis) == ([1, 2], [25, 25], "ε (shift in frames, any order)")


def test_classes_come_weakest_first(tmp_path, report):
    folder = make_audit(tmp_path / "a", per_class=[by_class(0, 0.4), by_class(1, 0.1)])
    assert "| square | 100 | 80.0 | **10.0** (5.5–17.4) | 5.0 |\n| circle |" in report(folder)
    assert rows(report(folder, suffix=".csv"))[0]["class_1_robust"] == "0.1"


def test_of_many_classes_only_the_weakest_are_printed(tmp_path, report):
    text = report(make_audit(tmp_path / "a", per_class=[by_class(n, 1 - n / 100) for n in range(100)]))
    assert "| class 80 |" in text and "| class 79 |" not in text and "The other 80 classes" in text


def test_an_audit_that_was_cut_short_says_so_and_is_not_ranked(tmp_path, report):
    short = make_audit(tmp_path / "a", 0.7, complete=False, trusted=False)
    assert all("cut short" in report(short, suffix=suffix) for suffix in READABLE)
    assert "--minutes" in report(short) and "self-check left doubt" not in report(short)
    assert "“b” keeps 25.0%" in report(short, make_audit(tmp_path / "b"))
    assert rows(report(short, suffix=".csv"))[0]["complete"] == "false"


@pytest.mark.parametrize("suffix", [".md", ".tex", ".csv"])
def test_no_note_is_lost(tmp_path, report, suffix):
    first = make_audit(tmp_path / "a", notes=["Bytes were scaled.", "The run is unfinished."])
    text = report(first, make_audit(tmp_path / "b", notes=["Bytes were scaled."]), suffix=suffix)
    if suffix == ".csv":
        assert [row["notes"] for row in rows(text)] == [
            "Bytes were scaled. The run is unfinished.",
            "Bytes were scaled.",
        ]
    else:
        assert text.count("Bytes were scaled.") == 1 and "“a”: The run is unfinished." in text


def test_a_shift_is_explained_in_frames(tmp_path, report):
    text = report(make_audit(tmp_path / "a", threat={"norm": "shift", "eps": 1}))
    assert "ε = 1 (shift in frames)" in text and "move each event by at most ε frames" in text


@pytest.mark.parametrize(
    ("difference", "paired"),
    [({}, True), ({"weights_hash": "other"}, False), ({"settings": {"bits": "8", "steps": "2"}}, False)],
)
def test_an_integer_network_stands_beside_its_own_float_one(tmp_path, report, difference, paired):
    shared = {"model": "net", "weights_hash": "same"}
    original = make_audit(tmp_path / "a", certified=accuracy(0.2), subject=shared)
    subject = shared | {"bits": 8, "settings": {"bits": "8"}} | difference
    text = report(original, make_audit(tmp_path / "b", 0.26, certified=accuracy(0.195), subject=subject))
    assert "| net, 8 bits |" in text
    assert ("| Change in points | +0.0 | +1.0 | −0.5 |" in text) == paired


@pytest.mark.parametrize("suffix", [*READABLE, ".csv"])
def test_the_releases_records_render(report, suffix):
    folder = Path(__file__).parents[1] / "released/694bbad/audits/randomized"
    robust = json.loads((folder / "audit.json").read_text())["robust"]["accuracy"]
    assert (str(robust) if suffix == ".csv" else f"{100 * robust:.1f}") in report(folder, suffix=suffix)


def test_a_tie_has_no_winner(tmp_path, report):
    text = report(*(make_audit(tmp_path / name, certified=accuracy(0.2)) for name in "ab"))
    assert "too little to tell “a” from “b”" in text and "20.0%, for “a” and “b”." in text
