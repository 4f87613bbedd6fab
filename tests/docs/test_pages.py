"""What holds for every page: it can be found, its links and commands are valid, and its tables are fresh."""

import re

import pytest
import typer.main

from docs.generate.pages import ROOT, all_pages, filled
from spikeproof.cli.app import app
from tests.docs.examples import commands

every_page = pytest.mark.parametrize("page", all_pages(), ids=lambda page: str(page.relative_to(ROOT)))


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def links(page):
    found = re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", re.sub(r"`[^`\n]*`", "", prose(page)))
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in found]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@every_page
def test_generated_parts_are_fresh(page):
    text = page.read_text(encoding="utf-8")
    assert text.count("<!-- generated") == text.count("<!-- end -->")
    assert filled(text) == text, "Run `make docs`."


@every_page
def test_links_lead_somewhere(page):
    for target, anchor in links(page):
        assert target.exists(), target
        assert not anchor or anchor in anchors(target), f"{target}#{anchor}"


@every_page
def test_commands_are_valid(page):
    known = typer.main.get_command(app).commands
    for words in commands(page):
        if "spikeproof" in words:
            name, *arguments = words[words.index("spikeproof") + 1 :]
            known[name].make_context(name, arguments)
    for module in re.findall(r"python -m (benchmarks[\w.]*)", page.read_text(encoding="utf-8")):
        assert (ROOT / f"{module.replace('.', '/')}.py").is_file(), module


def test_the_index_lists_every_page():
    index = ROOT / "docs/index.md"
    assert set(all_pages()) - {target for target, _ in links(index)} == {ROOT / "README.md", index}


def test_pages_that_the_source_names_exist():
    files = [path for pattern in ("*.py", "*.toml") for path in (ROOT / "src").rglob(pattern)]
    named = {page for path in files for page in re.findall(r"docs/[\w/-]+\.md", path.read_text("utf-8"))}
    assert [page for page in named if not (ROOT / page).is_file()] == []
