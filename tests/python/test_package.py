"""The package as editors, type checkers and its maintainers see it."""

import ast
import graphlib
import inspect
import subprocess
import sys
from pathlib import Path

import pytest

import attnd

PACKAGE = Path(attnd.__file__).parent
# Each may import only those before it.
LAYERS = ["v1", "_errors", "_tensors", "_transport", "_operations", "_caches"]

TYPED = """
from typing import Any, assert_type

import attnd
from attnd import Report

class X: ...

def blocking(client: attnd.Client, x: X, flag: bool) -> None:
    cache, sharded = client.cache(), attnd.ShardedCache([client])
    assert_type(client.attention(x, x, x, causal=True), X)
    assert_type(client.attention([x], caches=[cache]), list[X])
    assert_type(sharded.attention(x, return_lse=True), tuple[X, X])
    assert_type(cache.attention(x, return_report=True), tuple[X, Report])
    assert_type(cache.attention(x, return_lse=True, return_report=True), tuple[X, X, Report])
    assert_type(cache.attention(x, return_lse=flag), Any)
    assert_type(client.softmax(x, return_report=True), tuple[X, Report])
    assert_type(client.gated_delta(x, x, x, x, x), tuple[X, Any])
    assert_type(client.gated_delta(x, x, x, x, x, caches=[cache]), X)
    assert_type(cache.gated_delta(x, x, x, x, x), X)
    assert_type(cache.append(x, x), None)
    assert_type(attnd.merge([(x, x)]), tuple[X, X])
    assert_type(cache.save("a").metadata, bytes)
    assert_type(client.open_prefix([1], model="m"), tuple[attnd.Cache, int])
    # --strict reports each of these comments that silences nothing.
    client.attention(x, x, x, casual=True)  # type: ignore[call-overload]
    cache.attention(x, layout="bhdl")  # type: ignore[call-overload]
    cache.attention(x, caches=[cache])  # type: ignore[call-overload]

async def awaited(client: attnd.aio.Client, x: X) -> None:
    async with client.cache() as cache:
        assert_type(await cache.attention(x, return_lse=True), tuple[X, X])
        assert_type(await cache.gated_delta(x, x, x, x, x), X)
        assert_type(await cache.truncate(0), None)
    assert_type(await client.softmax(x), X)
    assert_type(await client.open("a"), attnd.aio.Cache)
"""


def imports():
    """For each module, the modules that it imports, anywhere in its text."""
    files = {
        ".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts): file
        for file in PACKAGE.rglob("*.py")
    }
    graph = {module: set() for module in files}
    for module, file in files.items():
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                graph[module] |= {name.name for name in node.names}
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{module} has a relative import"
                names = (f"{node.module}.{name.name}" for name in node.names)
                graph[module] |= {name if name in files else node.module for name in names}
    return {
        module.removesuffix(".__init__"): {x for x in names if x.split(".")[0] == "attnd"}
        for module, names in graph.items()
    }


def test_imports_point_one_way():
    graph = imports()
    graphlib.TopologicalSorter(graph).prepare()
    for module, imported in graph.items():
        if (layer := module.partition(".")[2].split(".")[0]) in LAYERS:
            allowed = LAYERS[: LAYERS.index(layer) + 1]
            assert all(name.partition(".")[2].split(".")[0] in allowed for name in imported), module


@pytest.mark.parametrize(
    ("call", "options"),
    [
        (attnd.Client.attention, "_Attention"),
        (attnd.Cache.attention, "_Attention"),
        (attnd.Client.softmax, "_Softmax"),
        (attnd.Client.gated_delta, "_Stateless"),
        (attnd.Cache.gated_delta, "_GatedDelta"),
    ],
)
def test_the_overloads_have_every_keyword_of_the_call(call, options):
    stub = {}
    exec((PACKAGE / "_signatures.pyi").read_text(), stub)
    parameters = inspect.signature(call).parameters.values()
    keywords = {each.name for each in parameters if each.kind == each.KEYWORD_ONLY}
    decide_the_result = {"caches", "return_lse", "return_report"}
    assert keywords - decide_the_result == stub[options].__annotations__.keys() - decide_the_result


def test_a_type_checker_knows_options_and_results(tmp_path):
    pytest.importorskip("mypy")
    (tmp_path / "typed.py").write_text(TYPED)
    # attnd.torch and attnd.transformers are not imported, so this reads neither library.
    command = sys.executable, "-m", "mypy", "--strict", "typed.py"
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout
