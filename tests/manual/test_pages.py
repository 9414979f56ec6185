"""The manual's links lead somewhere, and each of its examples has a test."""

import re

import pytest
from manual import PAGES, ROOT, blocks, example

NOT_RUN_HERE = [
    # CI is ./run test, which has ./run demo as a stage.
    ("README.md", "./run demo"),
    # It needs Docker's engine.
    ("deploy.md", "docker build"),
]


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


# The commands of performance.md need a GPU and its peers.
@pytest.mark.parametrize("page", sorted(PAGES.keys() - {"performance.md"}))
def test_every_example_has_a_test(page):
    tests = "".join(path.read_text() for path in ROOT.glob("tests/*/*.py"))
    named = re.findall(r'\bexample\("([^"]+)", "([^"]+)"\)', tests) + NOT_RUN_HERE
    tested = {example(page, word) for name, word in named if name == page}
    # manual_test.cc counts those in C++.
    examples = {code for language, code in blocks(page) if language not in ("cpp", "mermaid")}
    assert examples - tested == set()


@pytest.mark.skipif(not (ROOT / "CMakeLists.txt").exists(), reason="a bundle has no sources")
@pytest.mark.parametrize("page", [*PAGES.values(), ROOT / "CHANGELOG.md"], ids=lambda x: x.name)
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
