"""The generator notices what is stale, and the code and the records give it all that the manual needs."""

import re
from importlib import import_module
from importlib.metadata import version

import pytest

from benchmarks import results
from docs.generate.markdown import prose, table
from docs.generate.pages import ROOT, all_pages, filled
from docs.generate.reference import catalogs, files, interface
from spikeproof.records.checks import CHECKS
from spikeproof.studies.definition import STUDIES


def test_a_changed_record_changes_its_table_and_nothing_else(tmp_path, monkeypatch):
    monkeypatch.setattr(results, "FOLDER", tmp_path)
    results.write("reports/error-rate", {"trials": 1})
    page = "Before\n<!-- generated: measured.about.version reports/error-rate -->\n{}\n<!-- end -->\nAfter\n"
    fresh = f"Measured with version {version('spikeproof')}."
    assert filled(page.format("An old figure.")) == page.format(fresh)


def test_a_record_is_as_old_as_its_oldest_part(tmp_path, monkeypatch):
    monkeypatch.setattr(results, "FOLDER", tmp_path)
    results.write("a/b", {"version": "0.0.1", "x": 1, "y": 1})
    results.update("a/b", {"x": 2})
    assert (results.version("a/b"), results.read("a/b")) == ("0.0.1", {"x": 2, "y": 1})
    results.update("a/b", {"x": 3, "y": 3})
    assert results.version("a/b") == version("spikeproof")


def test_symbols_stay_symbols():
    assert table(["a", "b"], [["|d|", "1.5"]]) == "| a | b |\n|---|--:|\n| \\|d\\| | 1.5 |"
    assert prose("u* < `a*b`") == r"u\* \< `a*b`"


def test_whatever_a_user_can_set_is_described():
    parts = [interface.commands(), files.recipe_keys(), files.study_keys(), catalogs.recipes()]
    text = "\n".join([*parts, catalogs.defense_keys()])
    assert (
        re.findall(r"^\| \[?(`.*?`).*\| (?:One of [^.]*\.|Default: `[^`]*`\.|Required\.)? \|$", text, re.M)
        == []
    )


def test_each_check_in_the_source_has_its_meaning():
    source = "".join(path.read_text("utf-8") for path in (ROOT / "src/spikeproof").rglob("*.py"))
    made = set(re.findall(r'(?:Check\(\s*name=|make_check\(\s*|\nNAME = )"([\w-]+)"', source))
    assert "state" in made and made <= CHECKS.keys()


def test_each_study_with_a_record_has_its_table():
    text = "".join(page.read_text(encoding="utf-8") for page in all_pages())
    shown = {f"{name}-{scale}" for name, scale in re.findall(r"studies\.study (\S+) (\w+) -->", text)}
    recorded = {path.stem for name in STUDIES for path in results.FOLDER.glob(f"studies/{name}-*.json")}
    assert shown == recorded


def test_the_data_page_names_every_data_set(cli):
    page = (ROOT / "docs/guides/data.md").read_text(encoding="utf-8")
    assert [name for name in cli("list", "--json").json["data"] if f"`{name}`" not in page] == []


def test_every_benchmark_imports():
    """Benchmarks use internal modules and seldom run, so a renamed function would go unnoticed."""
    for library in ("pyautoattack", "spikingjelly", "snntorch", "norse"):
        pytest.importorskip(library)
    for path in (ROOT / "benchmarks").glob("*/*.py"):
        import_module(f"benchmarks.{path.parent.name}.{path.stem}")
