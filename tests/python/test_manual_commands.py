"""The manual's shell commands run as they are printed, but briefly and on free ports."""

import contextlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import certificates
import oracle
import pytest
from manual import example
from support import DEVICE, ROOT, Server, assert_close, normal, run, server_binary, tokens

import attnd

X = normal(3, 5)


@pytest.fixture(autouse=True)
def terminal(monkeypatch, tmp_path):
    """An empty folder, with the programs and this Python on the path."""
    monkeypatch.chdir(tmp_path)
    for program in (server_binary(), sys.executable):
        monkeypatch.setenv("PATH", str(Path(program).parent), prepend=os.pathsep)


def shell(code, **variables):
    done = run("bash", "-ec", code, **variables)
    assert done.returncode == 0, done.stdout
    return done.stdout


@contextlib.contextmanager
def started(code, **variables):
    """Runs commands that end by starting a server, and gives its address."""
    usual = {"ATTND_LISTEN": "127.0.0.1:0", "ATTND_DEVICE": DEVICE, "ATTND_CACHE_MEMORY": "64MiB"}
    with subprocess.Popen(
        ["bash", "-ec", code.replace(":50051", ":0")],
        env=os.environ | usual | variables,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            yield re.fullmatch(r"listening on (\S+)\n", process.stdout.readline())[1]
        finally:
            os.killpg(process.pid, signal.SIGKILL)


def assert_it_answers(address, **options):
    with attnd.Client(address, **options) as client:
        assert_close(client.softmax(X), oracle.softmax(X))


def test_starting_a_server():
    with started(example("server.md", "--listen")) as address, attnd.Client(address) as client:
        assert client.info().devices[0].cache_bytes == 2 << 30


def test_tokens():
    with started(example("operations.md", "--token-file")) as address:
        assert_it_answers(address, token=Path("tokens").read_text().split()[1])
        with pytest.raises(attnd.Unauthenticated):
            assert_it_answers(address)


def test_a_failures_line_in_the_log(capsys):
    def without_numbers(line):
        return re.sub(r"request \w+|[\d.]+:\d+", "", line)

    Path("tokens").write_text("search: 0123456789abcdef\n")
    with (
        Server("--token-file", "tokens") as server,
        attnd.Client(server.address, token="another") as client,
        pytest.raises(attnd.Unauthenticated),
    ):
        client.attention(*tokens(1))
    line = example("operations.md", "UNAUTHENTICATED")
    assert without_numbers(line) in without_numbers(capsys.readouterr().out)


def test_mutual_tls(tmp_path):
    ca = certificates.make(tmp_path, "callers")
    caller = certificates.make(tmp_path, "caller", signer=ca)
    certificates.make(tmp_path, "cert", signer=ca, hosts="IP:127.0.0.1").key.rename("key.pem")
    tls = attnd.Tls(ca_file=ca.cert, cert_file=caller.cert, key_file=caller.key)
    with started(example("operations.md", "--tls-cert")) as address:
        assert_it_answers(address, tls=tls)
        with pytest.raises(attnd.Unavailable):
            assert_it_answers(address, tls=attnd.Tls(ca_file=ca.cert))


def test_a_bucket(seaweed):
    bucket = seaweed.bucket()
    code = example("s3.md", "--data").replace("s3://my-bucket/attnd", bucket.url)
    with started(code, **bucket.env) as address, attnd.Client(address) as client:
        save(client, "manual")
    assert len(bucket.objects("contexts")) == 1


def save(client, name):
    with client.cache() as cache:
        cache.append(*tokens(3)[1:])
        cache.save(name)


def test_shared_memory():
    code = example("shared-memory.md", "--shared-memory-socket").replace("/run/attnd/", "")
    with started(code) as address:
        assert_it_answers(address, shared_memory="regions")


@pytest.mark.parametrize(
    "code",
    [example("tutorial.md", "attnd ls"), example("contexts.md", "attnd ls")],
    ids=["tutorial.md", "contexts.md"],
)
def test_listing_and_removing_contexts(code, client, leaves_no_context):
    save(client, "manual")
    assert "manual" in shell(code, ATTND_ADDRESS=client.address)
    assert client.contexts() == []


def test_load(server):
    briefly = "attnd-load --warm-up 0 --seconds 0.2 --length 8"
    code = example("load-testing.md", "--sweep").replace("attnd-load", briefly)
    shell(code, ATTND_ADDRESS=server.address)
    assert "<svg" in Path("report.html").read_text()


@pytest.mark.skipif(not (ROOT / "CMakeLists.txt").exists(), reason="a bundle has another ./run")
def test_the_manual_lists_the_commands_of_run(monkeypatch):
    monkeypatch.chdir(ROOT)
    commands = re.findall(r"^  (\w+)", shell(example("development.md", "./run help")), re.MULTILINE)
    listed = re.findall(r"`\./run (\w+)", (ROOT / "docs/development.md").read_text())
    assert set(commands) == set(listed)
