"""The documentation refers only to files and headings that exist."""

import re

import pytest

from tools import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md")), *ROOT.glob("ddit_core/*/*.md")]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)


def get_anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@each_page
def test_relative_links_resolve(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        path = page.parent / target if target else page
        assert path.is_file() and (not anchor or anchor in get_anchors(path)), f"{target}#{anchor}"


@each_page
def test_source_paths_exist(page):
    for path in re.findall(r"\b(?:[a-z_0-9]+/)+[a-z_0-9]+\.py\b", page.read_text("utf-8")):
        assert path.startswith(("comfy/", "custom_nodes/")) or any(
            (ROOT / base / path).is_file() for base in ("", "ddit_core")
        )
