"""python -m attnd, run as an operator would."""

import json
import os
import pty
import subprocess
import sys

import pytest
from support import Server, run, tokens

pytestmark = pytest.mark.usefixtures("leaves_no_context")

# Sets the title, clears the screen, starts a line, and reverses what follows.
HOSTILE = "\x1b]0;x\x07\x9b2J\n\u202eé\\"
SHOWN = r"\x1b]0;x\x07\x9b2J\n\u202eé\\"


@pytest.fixture
def command(server):
    def command(name, *arguments, status=0):
        done = run(sys.executable, "-m", "attnd", name, "--address", server.address, *arguments)
        assert done.returncode == status, done.stdout
        return done.stdout

    return command


def test_info_shows_each_tier_and_the_contexts(command, client, cache):
    cache.save("one")
    text, info = command("info"), client.info()
    for words in (info.version, info.devices[0].name, "spill memory", "spill disk", " 1 of "):
        assert words in text
    tiers = json.loads(command("info", "--json"))["tiers"]
    assert tiers["spill_disk_bytes"] == info.tiers.spill_disk_bytes


def test_callers_text_stays_text_and_can_be_typed_back(command, client, cache):
    cache.append(*tokens(3)[1:])
    metadata = HOSTILE.encode() + b"\xff"
    cache.save(HOSTILE, model=HOSTILE, tokens=[1, 2, 3], metadata=metadata)
    _, line = command("ls").splitlines()
    assert line.split()[:3] == [SHOWN, SHOWN, "3"]
    assert line.endswith(SHOWN + r"\xff")
    text = command("ls", "--json")
    assert text.replace("\n", "").isprintable()
    (listed,) = json.loads(text)
    assert (listed["name"], bytes.fromhex(listed["metadata"])) == (HOSTILE, metadata)
    assert command("rm", "--escaped", SHOWN) == ""
    assert client.contexts() == []
    assert command("rm", HOSTILE, status=1).rstrip("\n").isprintable()


def test_rm_goes_on_past_an_unknown_name(command, client, cache):
    for name in "abc":
        cache.save(name)
    assert "absent" in command("rm", "a", "absent", "c", status=1)
    assert [context.name for context in client.contexts()] == ["b"]


def test_a_terminal_gets_a_progress_bar(server, cache):
    for name in "ab":
        cache.save(name)
    ours, theirs = pty.openpty()
    with open(ours, "rb", buffering=0) as terminal, open(theirs, "wb") as errors:
        command = [sys.executable, "-m", "attnd", "rm", "--address", server.address, "a", "b"]
        subprocess.run(command, stderr=errors, check=True, timeout=60)
        shown = b""
        while not shown.endswith(b"1/2\r\x1b[K"):
            shown += os.read(terminal.fileno(), 4096)
    assert b"deleting [###############               ] 1/2" in shown


def test_failures_take_one_line():
    with Server("--data", "none") as server:
        done = run(sys.executable, "-m", "attnd", "info", ATTND_ADDRESS=server.address)
    assert done.returncode == 0
    assert "--data" in done.stdout.splitlines()[-1]
    done = run(sys.executable, "-m", "attnd", "ls", ATTND_ADDRESS=server.address)
    assert (done.returncode, done.stdout.count("\n")) == (1, 1)
    assert "unavailable" in done.stdout
