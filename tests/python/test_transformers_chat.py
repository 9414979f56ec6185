"""The chat application of client/examples, run twice as a user would."""

import re
import sys
from pydoc_data.topics import topics

from drop_in_support import download, import_transformers
from manual import example
from support import ROOT, run, server_binary

QUESTIONS = ["What is a block?", "What is a name?"]


def test_workers_answer_from_a_document_that_is_read_once(tmp_path):
    download(import_transformers().AutoConfig, "HuggingFaceTB/SmolLM2-135M-Instruct")
    (document := tmp_path / "document.txt").write_text(topics["execmodel"][:1200])

    def chat(*flags):
        command = sys.executable, ROOT / "client/examples/chat.py", "--server", server_binary()
        brief = "--document", document, "--answer-tokens", "8", *QUESTIONS
        done = run(*command, *flags, *brief, timeout=300, XDG_DATA_HOME=str(tmp_path))
        assert done.returncode == 0, done.stdout
        return done.stdout, re.findall(r"\? -> (.*)", done.stdout)

    first, answers = chat()
    assert "Reading the document" in first
    assert answers[:2] == answers[2:]
    assert len(set(answers)) == 2
    shared, local = map(int, re.findall(r"(\d+) MB of cache", first))
    assert 0 < shared < local
    for line in example("tutorial.md", "first tokens within").splitlines():
        assert re.search(re.sub(r"[\d.]+", r"[\\d.]+", line), first)

    second, again = chat("--no-local")
    assert "already saved" in second
    assert again == answers[:2]
