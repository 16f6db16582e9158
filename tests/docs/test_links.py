"""Every link between pages resolves, and the README links to every page."""

import re

import pytest
from markdown_it import MarkdownIt

from docs.examples import PAGES, ROOT


def find_local_links(page):
    tokens = (
        child for token in MarkdownIt().enable("table").parse(page.read_text("utf-8")) for child in token.children or ()
    )
    urls = (token.attrs.get("href") or token.attrs.get("src") for token in tokens)
    return [link for link in urls if link and "://" not in link]


def get_anchors(page):
    """Return the heading anchors that GitHub generates for `page`."""
    headings = re.findall(r"^#+ (.+)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve_to_file_and_heading(page):
    for link in find_local_links(page):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        assert not anchor or anchor in get_anchors(target), link


def test_readme_links_to_every_page():
    assert set(PAGES[1:]) <= {ROOT / link for link in find_local_links(ROOT / "README.md")}
