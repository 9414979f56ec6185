"""The server's includes point one way."""

import graphlib
import re
from collections import defaultdict
from pathlib import Path

import pytest
from support import ROOT

MAY_INCLUDE = {
    "base": set(),
    "device": set(),
    "store": {"base", "device"},
    "contexts": {"base", "device", "store"},
    "engine": {"base", "device"},
    "ops": {"base", "device", "engine", "store"},
    "rpc": {"base", "contexts", "device", "engine", "ops", "store"},
}


@pytest.fixture(scope="module")
def includes():
    """From each source file to the server's headers that it includes, all relative to server/."""
    server = ROOT / "server"
    if not server.is_dir():
        pytest.skip("a bundle has no sources")
    files = [path for path in server.rglob("*") if path.suffix in {".h", ".cc"}]
    return {
        path.relative_to(server): [
            Path(name) for name in re.findall(r'#include "server/(.*\.h)"', path.read_text())
        ]
        for path in files
    }


def test_each_folder_includes_only_those_below_it(includes):
    found = defaultdict(set)
    for file, headers in includes.items():
        if len(file.parts) > 1:
            found[file.parts[0]] |= {header.parts[0] for header in headers} - {file.parts[0]}
    assert set(found) == set(MAY_INCLUDE)
    for folder, allowed in MAY_INCLUDE.items():
        assert found[folder] <= allowed, folder


@pytest.mark.parametrize("unit", [lambda path: path.parent, lambda path: path.with_suffix("")])
def test_no_folders_and_no_files_include_each_other(includes, unit):
    graph = defaultdict(set)
    for file, headers in includes.items():
        graph[unit(file)] |= set(map(unit, headers)) - {unit(file)}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) >= len(MAY_INCLUDE)
