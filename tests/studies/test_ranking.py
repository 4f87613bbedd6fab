from pathlib import Path

from spikeproof.records.audit import read_audit
from spikeproof.records.study import CellRecord, Measured
from spikeproof.studies.definition import read_definition
from spikeproof.studies.grid import cells
from spikeproof.studies.tables import StudyTables
from tests.reporting.audits import make_audit

STUDY = """
seeds = [0, 1, 2]
data = ["shapes"]
rows = [{ name = "A", vary.audit.eps = [0.1, 0.2] }, { name = "B", vary.audit.eps = [0.1, 0.2] }]
"""
ACCURACIES = {"A, eps = 0.1": 0.6, "B, eps = 0.1": 0.3, "A, eps = 0.2": 0.11, "B, eps = 0.2": 0.1}


def test_a_study_tests_only_the_rows_that_share_a_threat(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.toml").write_text(STUDY)
    study, outcomes = read_definition("mine.toml", "paper"), {}
    for cell in cells(study):
        robust, threat = ACCURACIES[cell.row] + cell.seed / 100, {"norm": "linf", "eps": cell.x}
        audit = read_audit(make_audit(Path(str(cell)), robust, threat=threat))
        shared = audit.model_dump(include={"clean", "trusted", "samples", "level"})
        measured = Measured(columns=[0.8], audited=audit.robust, classes=2, data="Shapes", **shared)
        outcomes[str(cell)] = CellRecord(seed=cell.seed, measured=measured, audit=str(cell))
    StudyTables(study, Path("mine.toml"), "paper", Path(), cells(study)).write(outcomes)
    text = Path("mine-paper.tex").read_text(encoding="utf-8")
    assert text.count("textbf") == text.count(r"\begin{table}") == 1 and r"\textbf{61.0}" in text
    assert "too little to tell “A, eps = 0.2” from “B, eps = 0.2”" in text and "for 2 pairs" in text
    assert "level quick on 200 samples" in text and "scale" not in text
