"""The generated settings page is current, and the documentation's relative links resolve."""

import re
import runpy
from pathlib import Path

import pytest

from retrodream.config.loader import flatten_config
from retrodream.config.schema import Config

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SETTINGS_PAGE = ROOT / "docs" / "settings.md"


def read_prose(page: Path) -> str:
    """Return the text of `page` without its fenced code blocks."""
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text(encoding="utf-8"))


def list_anchors(page: Path) -> list[str]:
    """Return the anchors that GitHub generates for the headings of `page`."""
    headings = re.findall(r"(?m)^#+ (.+)$", read_prose(page))
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_settings_page_is_up_to_date():
    expected = runpy.run_path(str(ROOT / "scripts" / "generate_settings_table.py"))["format_settings_page"]()
    assert SETTINGS_PAGE.read_text(encoding="utf-8") == expected, "Run python scripts/generate_settings_table.py."


def test_settings_page_lists_every_setting_once():
    names = re.findall(r"(?m)^\| `([\w.]+)` \|", SETTINGS_PAGE.read_text(encoding="utf-8"))
    assert sorted(names) == sorted(flatten_config(Config(task="")))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    broken_links = []
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", read_prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in list_anchors(target)):
            broken_links.append(link)
    assert broken_links == []
