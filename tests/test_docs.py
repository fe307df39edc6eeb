"""The manual names every page, command and setting, and its links lead somewhere."""

import re
from pathlib import Path

import pytest
import typer.main

from adloom.cli.main import app
from adloom.schemas.settings import Settings
from adloom.schemas.settings.load import _settings

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("examples/*/README.md"))]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), flags=re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists() and (not anchor or anchor in anchors(target)), link


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in readme] == []


def test_the_reference_lists_every_command():
    reference = (ROOT / "docs/reference.md").read_text()
    assert [name for name in typer.main.get_command(app).commands if f"`{name}`" not in reference] == []


def test_every_setting_is_described():
    manual = "".join(page.read_text() for page in PAGES)
    places = [place for place, _ in _settings(Settings)]
    assert [place for place in places if not re.search(rf"[`.\n]{place[-1]}(`|\]| =)", manual)] == []
