"""The examples in the README and the manual, for the tests that run them."""

import re
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PAGES = {page.name: page for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}


def blocks(page):
    """The language and the code of each block that names a language."""
    found = re.findall(r"^```(\w*)\n(.*?)^```", PAGES[page].read_text(), re.DOTALL | re.MULTILINE)
    return [(language, code) for language, code in found if language]


def example(page, word):
    """That page's one example with `word`. test_pages.py looks for calls with two literals."""
    (found,) = (code for _, code in blocks(page) if word in code)
    return found
