import csv
import io
import os
import re
import subprocess
import sys

import matplotlib
import pytest

from spikeproof.records.intervals import wilson
from spikeproof.reporting.audits.names import eps_text
from spikeproof.reporting.audits.page import write_report
from tests.reporting.audits import DOUBT, PROTOCOLS, attack, make_audit, make_run, plot_titles, point


def test_wilson_interval_matches_a_published_example():
    # Newcombe (1998): 81 of 263.
    interval = wilson(81 / 263, 263)
    assert (interval.low, interval.high) == pytest.approx((0.2553, 0.3662), abs=5e-5)


@pytest.mark.parametrize(("eps", "text"), [(8 / 255, "8/255"), (0.2, "0.2"), (0.031, "0.031"), (50.0, "50")])
def test_eps_is_written_as_it_was_meant(eps, text):
    assert eps_text(eps) == text


def test_the_verdict_sets_audited_against_claimed(tmp_path, report):
    assert (
        "“net” keeps 25.0% accuracy (95% interval 19.5–31.4%) at ε = 8/255 (L∞), from 80.0% on clean inputs; "
        "PGD-7 alone would report 55.0%."
    ) in report(make_audit(tmp_path / "net"))


def test_a_full_page_is_self_contained_and_leaves_matplotlib_alone(tmp_path, report):
    make_run(tmp_path / "run")
    folder = make_audit(
        tmp_path / "audit",
        subject={"run": "../run", "model": "<b>$x^</b>"},
        curve=[point(8 / 255, 0.25), point(2 / 255, 0.6)],
        unbounded=[attack("deepfool", median_l2=0.41)],
        randomized=True,
        protocols=PROTOCOLS,
    )
    with matplotlib.rc_context({"text.usetex": True, "font.size": 77}):
        before = matplotlib.rcParams.copy()
        page = report(folder, suffix=".html")
        assert dict.items(matplotlib.rcParams) == dict.items(before)
    assert plot_titles(page) == [
        "Claimed and audited",
        "Accuracy against draws",
        "Accuracy against resubmissions",
        "Training loss",
        "Validation accuracy",
        "Gradient temporal collinearity",
    ]
    assert all(link.startswith(("data:", "#")) for link in re.findall(r'(?:src|href)="([^"]*)"', page))
    assert "<b>$x" not in page and "&lt;b&gt;$x" in page and str(tmp_path) not in page
    for expected in ("Draw known", "Redraw", "Fresh draw per step", "10 resubmissions", "numba", "5eed5eed"):
        assert expected in page
    assert page.index("deepfool") > page.rindex("Attacks without a bound")


def test_an_untrusted_audit_says_why_and_what_to_do_and_is_not_ranked(tmp_path, report):
    doubtful = make_audit(tmp_path / "masked", 0.7, trusted=False, checks=[DOUBT])
    alone = report(doubtful)
    assert "cannot be trusted" in alone and "keeps" not in alone
    assert "93% of the gradients were zero. What to do: Name the spike function." in alone
    assert "“honest” keeps 25.0%" in report(doubtful, make_audit(tmp_path / "honest"))
    assert r"masked $\dagger$" in report(doubtful, suffix=".tex")


@pytest.mark.parametrize(
    ("change", "warning"),
    [
        ({"samples": 100}, "numbers of samples differ: 200; 100"),
        ({"sample_ids": list(range(1, 201))}, "Different samples"),
        ({"threat": {"norm": "l2", "eps": 0.5}}, "threats differ"),
        ({"level": None}, "levels differ"),
        ({"subject": {"data": "Other"}}, "data differ: Shapes; Other"),
        ({"subject": {"split_hash": "0"}}, "splits differ"),
        ({"subject": {"data_hash": "0"}}, "content or preprocessing"),
    ],
)
def test_audits_under_different_conditions_carry_a_warning(tmp_path, report, change, warning):
    folders = make_audit(tmp_path / "a", subject={"data_hash": "1"}), make_audit(tmp_path / "b", **change)
    assert "not ranked" in report(*folders) and warning in report(*folders)
    assert warning in report(*folders, suffix=".tex")


def test_audits_by_different_named_attacks_are_not_ranked(tmp_path, report):
    folders = [
        make_audit(tmp_path / n, level=None, attacks=[attack(n, role="named")]) for n in ("fgsm", "square")
    ]
    assert "levels differ: only fgsm; only square" in report(*folders)


def test_csv_has_a_row_for_each_audit_and_eps(tmp_path, report):
    curve = make_audit(tmp_path / "a", curve=[point(0.01, 0.5), point(0.02, 0.25)])
    named = make_audit(tmp_path / "=b", attacks=[attack("square", role="named", accuracy=0.4)])
    rows = list(csv.DictReader(io.StringIO(report(curve, named, suffix=".csv"))))
    assert [(row["model"], row["robust"], row["attack_square"]) for row in rows] == [
        ("a", "0.5", ""),
        ("a", "0.25", ""),
        ("'=b", "0.25", "0.4"),
    ]


def test_rows_of_one_model_are_told_apart_or_named_by_the_user(tmp_path, report):
    folders = [make_audit(tmp_path / seed / "audit", subject={"model": "net"}) for seed in ("s0", "s1")]
    assert "| net (s1/audit) |" in report(*folders)
    assert "| second |" in report(*folders, labels=["first", "second"])


@pytest.mark.parametrize("damaged", [False, True])
def test_an_audit_is_reported_without_its_run_and_its_examples(tmp_path, report, damaged):
    folder = make_audit(tmp_path / "a", subject={"run": "../run"})
    (folder / "adversarial.npz").unlink()
    if damaged:
        (make_run(tmp_path / "run") / "metrics.jsonl").write_text("{")
        (folder / "adversarial.npz").write_bytes(b"PK\x03\x04")
    page = report(folder, suffix=".html")
    assert "No training history" in page and "No examples are shown" in page and "25.0%" in page


def test_a_run_brings_its_own_audits_but_not_those_of_earlier_weights(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = make_run(tmp_path / "run")
    (run / "model.safetensors").touch()
    make_audit(run / "inside", subject={"run": ".."})
    for name, named in (("default", "../../run"), ("stale", "../../run"), ("other", "../../elsewhere")):
        make_audit(tmp_path / "audits" / name, subject={"run": named})
    os.utime(tmp_path / "audits/stale/audit.json", (0, 0))
    assert [entry.label for entry in write_report([run], tmp_path / "r.md").entries] == ["inside", "default"]
    assert len(write_report([tmp_path / "audits"], tmp_path / "r.md").entries) == 3


def test_a_run_without_an_audit_claims_nothing(tmp_path, report):
    text = report(make_run(tmp_path / "run", spiking=False))
    assert "says nothing about robustness" in text and "| run | 3 | 0.333 | 60.0 | 6.00 |" in text


@pytest.mark.parametrize("suffix", [".html", ".md", ".tex", ".csv"])
def test_only_an_earlier_report_is_replaced_without_asking(tmp_path, cli, suffix):
    first, second, out = (
        make_audit(tmp_path / "one"),
        make_audit(tmp_path / "two"),
        tmp_path / f"paper{suffix}",
    )
    out.write_text("model,data\nmy thesis")
    refused = cli("report", first, "--out", out)
    assert (refused.status, out.read_text()) == (2, "model,data\nmy thesis") and "--overwrite" in refused.err
    assert cli("report", first, "--out", out, "--overwrite").status == 0
    assert cli("report", second, "--out", out, "--json").json["audits"][0]["label"] == "two"
    assert "two" in out.read_text(encoding="utf-8")
    out.write_bytes(edited := out.read_bytes() + b"My remark.")
    assert "is kept as" in cli("report", first, "--out", out).err
    assert [kept.read_bytes() for kept in sorted(tmp_path.glob("*.bak"))] == [
        b"model,data\nmy thesis",
        edited,
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("a --out r.docx", "ends in .html"),
        ("a --out a", "is a folder"),
        ("missing --out r.md", "does not exist"),
        ("a/audit.json --out r.md", "Give its folder"),
        ("empty --out r.md", "neither an audit"),
        ("run --out r.tex", "spikeproof audit run"),
        ("a --label x --label y --out r.md", "2 labels for 1 audits"),
        ("newer --out r.md", "upgrade spikeproof"),
        ("impossible --out r.html", "damaged"),
    ],
)
def test_bad_input_is_explained_and_writes_nothing(tmp_path, cli, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    make_audit(tmp_path / "a")
    make_audit(tmp_path / "newer", format=99)
    make_audit(tmp_path / "impossible", literature={"pgd7": 55})
    make_run(tmp_path / "run")
    (tmp_path / "empty").mkdir()
    outcome = cli("report", *arguments.split())
    assert outcome.status == 2 and message in outcome.err
    assert not list(tmp_path.glob("r.*"))


def test_a_table_needs_neither_torch_nor_matplotlib(tmp_path):
    script = (
        "import sys; from pathlib import Path; from spikeproof.reporting.audits.page import write_report;"
        "write_report([Path('a')], Path('r.md')); print(sorted({'torch', 'matplotlib'} & set(sys.modules)))"
    )
    make_audit(tmp_path / "a")
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True).strip() == "[]"
