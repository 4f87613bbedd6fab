"""Seeds of methods, and what goes into a paper."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import spikeproof
from spikeproof.reporting.audits.figure import eps_panel
from spikeproof.reporting.audits.finding import gather
from tests.auditing.toys import linear
from tests.reporting.audits import DOUBT, make_audit, point


def seeds(tmp_path, **methods):
    """The folders and labels of audits with these accuracies."""
    audits = [(label, n, robust) for label, figures in methods.items() for n, robust in enumerate(figures)]
    folders = [make_audit(tmp_path / f"{label}{n}", robust) for label, n, robust in audits]
    return folders, [label for label, _, _ in audits]


def test_a_clear_lead_is_the_only_bold_figure_of_one_table(tmp_path, report):
    folders, labels = seeds(tmp_path, A=[0.2, 0.21, 0.22], B=[0.5, 0.51, 0.52], C=[0.3, 0.3, 0.3])
    text = report(*folders, labels=labels, suffix=".tex")
    assert text.count(r"\begin{table}") == 1 and r"\label{tab:out}" in text
    assert re.findall(r"\\textbf.*", text) == [r"\textbf{51.0}\,{\scriptsize $\pm$1.0} \\"]
    assert re.search(r"\\caption.*200 samples.*level: quick; 3 seeds each", text)
    assert "Bonferroni-corrected for 3 pairs" in text
    assert "“B” beats every other method, and leads “C” by +21.0 points" in report(*folders, labels=labels)


def test_a_lucky_seed_wins_nothing(tmp_path, report):
    folders, labels = seeds(tmp_path, A=[0.3, 0.35, 0.7], B=[0.4, 0.41, 0.42])
    assert "too little to tell “A” from “B”: they differ by +4.0 points" in report(*folders, labels=labels)
    assert "textbf" not in report(*folders, labels=labels, suffix=".tex")


def test_one_seed_compares_only_checkpoints(tmp_path, report):
    folders, labels = seeds(tmp_path, A=[0.2], B=[0.6, 0.6])
    assert "One seed of “A” compares checkpoints" in report(*folders, labels=labels)
    assert "textbf" not in report(*folders, labels=labels, suffix=".tex")


def test_a_model_is_one_seed_however_often_it_was_audited(tmp_path, report):
    folders = [
        make_audit(tmp_path / str(r), r, subject={"model_hash": "same", "settings": {"code": str(r)}})
        for r in (0.3, 0.25)
    ]
    text = report(*folders, labels=["A", "A"])
    assert "“A” keeps 25.0% accuracy (95%" in text and "is not counted" in text and "±" not in text


def test_seeds_on_other_samples_are_not_averaged(tmp_path, report):
    folders = [make_audit(tmp_path / "a"), make_audit(tmp_path / "b", sample_ids=list(range(1, 201)))]
    text = report(*folders, labels=["A", "A"])
    assert "Different samples" in text and "| A (a) |" in text and "±" not in text


def test_audits_within_other_ranges_are_not_ranked():
    model, x = torch.nn.Linear(4, 2), torch.rand(6, 4)
    audits = [
        spikeproof.audit(model, x, model(x).argmax(1), 0.1, attacks="fgsm", range=(low, 1)) for low in (0, -1)
    ]
    assert "ranges differ" in spikeproof.report(audits).warnings[0]


def test_one_untrusted_seed_takes_its_method_out_of_the_ranking(tmp_path, report):
    folders, labels = seeds(tmp_path, A=[0.2, 0.2], B=[0.6, 0.6])
    make_audit(folders[-1], 0.6, trusted=False, checks=[DOUBT])
    text = report(*folders, labels=labels)
    assert "| B † |" in text and "“B” beats" not in text and "Do not quote the figure for “B (B1)”" in text


def test_samples_are_paired_by_their_place_in_the_test_set(tmp_path):
    first = make_audit(tmp_path / "a")
    backwards = {
        key: json.loads((first / "audit.json").read_text())[key][::-1] for key in ("correct", "sample_ids")
    }
    (same,) = spikeproof.report([first, make_audit(tmp_path / "b", **backwards)]).ranking.differences
    assert same.high < 0.015


def test_a_label_may_name_a_folder_of_seeds(tmp_path):
    for name, robust in (("at", 0.5), ("plain", 0.1)):
        seeds(tmp_path / name, seed=[robust] * 3)
    assert (
        spikeproof.report([tmp_path / "at", tmp_path / "plain"], labels=["AT", "Plain"]).ranking.winner
        == "AT"
    )


def test_stored_audits_are_tested_from_their_saved_predictions(tmp_path):
    stored = Path(__file__).parents[1] / "released/c2630bb/audits/certified"
    copy = shutil.copytree(stored, tmp_path / "copy")
    assert spikeproof.report([stored, copy]).ranking.differences[0].difference == 0
    (copy / "adversarial.npz").unlink()
    assert "needs each sample's result" in spikeproof.report([stored, spikeproof.load_audit(copy)]).verdict


@pytest.mark.parametrize(
    ("middle", "last", "median"), [(0.5, 0.2, "0.1"), (0.6, 0.2, "0.2"), (0.7, 0.6, r"\> 0.2")]
)
def test_the_median_breaking_eps_is_where_half_have_fallen(tmp_path, report, middle, last, median):
    folder = make_audit(tmp_path / "a", last, curve=[point(0.1, middle), point(0.2, last)])
    assert f") | {median} |" in report(folder)


def test_a_curve_joins_the_audits_of_one_label(tmp_path):
    folders = [
        make_audit(
            tmp_path / f"{n}-{eps}",
            robust + n / 10,
            threat={"norm": "linf", "eps": eps},
            subject={"model_hash": str(n)},
        )
        for n in range(3)
        for eps, robust in ((0.1, 0.4), (0.2, 0.1))
    ]
    (line,) = eps_panel(gather(folders, ["A"] * 6)[0]).series
    assert np.allclose(
        [line.x, line.y, *line.band], [[0, 0.1, 0.2], [80, 50, 20], [80, 40, 10], [80, 60, 30]]
    )
    with pytest.raises(spikeproof.InputError, match="different values of ε"):
        spikeproof.report(folders[:5], tmp_path / "f.svg", labels=["A"] * 5)


@pytest.mark.parametrize(("suffix", "start"), [(".pdf", b"%PDF"), (".svg", b"<?xml")])
def test_a_figure_replaces_only_an_earlier_one(tmp_path, cli, suffix, start):
    folder, out = make_audit(tmp_path / "_$x^$ <b>"), tmp_path / f"curves{suffix}"
    out.write_text("my paper")
    assert cli("report", folder, "--out", out).status == 2
    out.unlink()
    for _ in range(2):
        assert cli("report", folder, "--out", out).status == 0
    assert out.read_bytes().startswith(start) and b"Type3" not in out.read_bytes()
    assert suffix == ".pdf" or "_$x^$ &lt;b&gt;" in out.read_text(encoding="utf-8")
    assert not list(tmp_path.glob("*.bak"))


def test_checks_and_the_curve_come_before_the_classes(tmp_path, report):
    classes = [{"label": 0, "samples": 200, "clean": 0.8, "robust": 0.25}]
    folder = make_audit(tmp_path / "a", curve=[point(0.1, 0.5), point(0.2, 0.25)], per_class=classes)
    assert re.findall("^## (.*)", report(folder), re.M)[1:4] == [
        "Self-checks",
        "Accuracy against ε",
        "Classes",
    ]


def test_a_result_in_a_notebook(tmp_path):
    result = spikeproof.audit(*linear(2), eps=0.03, attacks="fgsm")
    assert {"robust", "breaking_eps", "adversarial"} <= set(dir(result))
    assert "<table>" in (shown := result._repr_html_()) and f"{100 * result.robust.accuracy:.1f}" in shown
    spikeproof.report([result], tmp_path / "page.html", labels=["<i>"])
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert "Sample " in page and "&lt;i&gt;" in page
    result.save(tmp_path / "saved")
    again = spikeproof.load_audit(str(tmp_path / "saved"))
    assert again.record == result.record and again._repr_html_() == shown
