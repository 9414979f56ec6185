"""The examples of the drop-ins and of attnd.serve() run as the manual prints them."""

import os
import re
from pathlib import Path

from drop_in_support import answered, download, import_transformers
from support import ROOT, server_binary

DROP_INS = "docs/drop-ins.md"


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


def run_example(page, word, capsys):
    """Runs the one example that has `word`. A comment after a print says what it prints."""
    (code,) = (example for example in examples(page) if word in example)
    exec(compile(code, page, "exec"), {})
    printed = capsys.readouterr().out.splitlines()
    for promised in re.findall(r"print\(.*  # (.*)", code):
        assert promised in printed
    return printed


def test_every_example_has_a_test():
    assert len(examples(DROP_INS)) == 3


def test_pytorch(server, monkeypatch, capsys):
    monkeypatch.setenv("ATTND_ADDRESS", server.address)
    with answered() as calls:
        run_example(DROP_INS, "attnd.torch", capsys)
    assert len(calls) == 1


def test_transformers(server, monkeypatch, capsys, leaves_no_cache):
    download(import_transformers().AutoConfig, "openai-community/gpt2")
    monkeypatch.setenv("ATTND_ADDRESS", server.address)
    with answered() as calls:
        run_example(DROP_INS, "gpt2", capsys)
    assert len(calls) == 3 * 12


def test_gated_delta_layers(server, monkeypatch, capsys, leaves_no_cache):
    import_transformers()
    monkeypatch.setenv("ATTND_ADDRESS", server.address)
    with answered() as attention, answered("gated_delta") as delta:
        run_example(DROP_INS, "patch(model)", capsys)
    assert (len(attention), len(delta)) == (1, 3)


def test_a_private_server(monkeypatch, capsys):
    monkeypatch.setenv("PATH", str(Path(server_binary()).parent), prepend=os.pathsep)
    printed = run_example("docs/python.md", "attnd.serve(", capsys)
    assert any(re.fullmatch(r"127\.0\.0\.1:\d+ cpu", line) for line in printed)
