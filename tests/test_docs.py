"""The manual's links, and the files that it names, exist."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (path or page.name)
        assert target.exists(), path
        assert not anchor or anchor in anchors_of(target), f"{path}#{anchor}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_named_source_files_exist(page):
    named = re.findall(r"[` ]([a-z_0-9]+/[a-z_0-9/]+\.py)\b", page.read_text())
    missing = {name for name in named if not (ROOT / name).exists() and not (ROOT / "src/diffloom" / name).exists()}
    assert not missing - {"training/objectives/toy.py"}  # The reader writes that one.


def test_the_source_names_pages_that_exist():
    files = [*ROOT.glob("src/**/*.py"), *ROOT.glob("deploy/*"), *ROOT.glob("examples/*.yaml")]
    named = {name for file in files for name in re.findall(r"docs/[\w-]+\.md", file.read_text())}
    assert named
    assert [name for name in named if not (ROOT / name).exists()] == []
