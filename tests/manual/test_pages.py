"""The manual's links lead somewhere, and each of its examples has a test."""

import re

import pytest
from manual import BLOCK, PAGES, ROOT, blocks, example

# Formulas, a diagram and a list of files.
NOT_CODE = [
    ("architecture.md", "flowchart"),
    ("attention.md", "lse = log("),
    ("context-format.md", "blobs/OWNER-ID"),
    ("gated-delta.md", "S^T q"),
    ("softmax.md", "exp(s)"),
]

needs_sources = pytest.mark.skipif(
    not (ROOT / "CMakeLists.txt").exists(), reason="a bundle has no sources"
)


def prose(page):
    return BLOCK.sub("", page.read_text())


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.fixture(scope="module")
def named_by_tests():
    tests = "".join(path.read_text() for path in ROOT.glob("tests/*/*.py"))
    return re.findall(r'\bexample\("([^"]+)", "([^"]+)"\)', tests)


@pytest.mark.parametrize("page", sorted(PAGES))
def test_every_example_has_a_test(page, named_by_tests):
    covered = {example(page, word) for name, word in named_by_tests + NOT_CODE if name == page}
    # manual_test.cc counts the examples in C++ that docs/ has.
    counted = "cpp" if PAGES[page].parent.name == "docs" else None
    assert {code for language, code in blocks(page) if language != counted} - covered == set()
    # An indented block would escape that.
    assert not re.search(r"\n\n {4,}\S", prose(PAGES[page]))


@needs_sources
def test_ci_is_the_readmes_commands():
    assert re.findall(r"^\S+ \S+", example("README.md", "./run demo"), re.MULTILINE) == [
        "./run demo",
        "./run test",
    ]
    assert (ROOT / ".ci/run").read_text().endswith('/run" test\n')
    stages = (ROOT / "tools/test.sh").read_text()
    assert re.search(r"^stages=\(.*\bdemo\b(?s:.*)^stage_demo.*\./run demo;", stages, re.MULTILINE)


@needs_sources
@pytest.mark.parametrize("page", sorted(PAGES))
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose(PAGES[page])):
        target = PAGES[page].parent / path if path else PAGES[page]
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
