"""Every link in the manual, and every path to it from the code, leads somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
SOURCES = ("ska", "ska_kit", "bench", "entropy", "tests", "deploy", "kms-config", "scripts", ".ci")


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text())


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    for path, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", prose(page)):
        yield (page.parent / path).resolve() if path else page, anchor


def resolves(target, anchor):
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_each_link_resolves(page):
    assert [link for link in links(page) if not resolves(*link)] == []


def test_the_readme_leads_to_every_page():
    reached, waiting = set(), [ROOT / "README.md"]
    while waiting:
        reached.add(page := waiting.pop())
        waiting += {target for target, _ in links(page) if target in PAGES} - reached
    assert set(ROOT.glob("docs/**/*.md")) - reached == set()


def test_each_page_that_the_code_names_exists():
    files = (path for folder in SOURCES for path in (ROOT / folder).rglob("*") if path.is_file())
    named = [
        (file, path.decode(), anchor.decode())
        for file in files
        if "__pycache__" not in file.parts
        for path, anchor in re.findall(rb"\b(docs/[\w/-]+\.\w+)#?([\w-]*)", file.read_bytes())
    ]
    assert named
    assert [each for each in named if not resolves(ROOT / each[1], each[2])] == []
