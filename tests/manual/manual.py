"""The examples in the README and the manual, for the tests that run them."""

import re
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PAGES = {
    str(page.relative_to(ROOT)).removeprefix("docs/"): page
    for pattern in ("*.md", "docs/*.md", "demo/*.md")
    for page in ROOT.glob(pattern)
}
BLOCK = re.compile(r"^ *(```|~~~)(.*)\n(?s:(.*?))^ *\1", re.MULTILINE)


def blocks(page):
    """The language and the text of each fenced block."""
    return [(language, code) for _, language, code in BLOCK.findall(PAGES[page].read_text())]


def example(page, word):
    """That page's one example with `word`. test_pages.py looks for calls with two literals."""
    (found,) = (code for _, code in blocks(page) if word in code)
    return found
