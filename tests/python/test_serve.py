"""attnd.serve(): a private server that never outlives its owner."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import oracle
import pytest
import torch
from support import DEVICE, assert_close, eventually, server_binary, tokens

import attnd


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Puts a shell script on the PATH as attnd, and gives a check of whether it still runs."""

    def running():
        try:
            stat = Path(f"/proc/{int((tmp_path / 'pid').read_text())}/stat").read_text()
        except (FileNotFoundError, ProcessLookupError):
            return False
        return stat.rpartition(")")[2].split()[0] != "Z"

    def install(script=None):
        script = script or f'exec "{server_binary()}" --device {DEVICE} "$@"'
        (tmp_path / "attnd").write_text(f'#!/bin/sh\necho $$ >"{tmp_path}/pid"\n{script}\n')
        (tmp_path / "attnd").chmod(0o755)
        return running

    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    return install


def tcp_sockets(pid):
    held = {os.readlink(file) for file in Path(f"/proc/{pid}/fd").iterdir()}
    tables = [table.read_text() for table in Path(f"/proc/{pid}/net").glob("tcp*")]
    inodes = [line.split()[9] for table in tables for line in table.splitlines()[1:]]
    return held & {f"socket:[{inode}]" for inode in inodes}


def test_it_serves_only_its_user_until_the_block_ends(install, tmp_path):
    running = install()
    with attnd.serve("--max-sequences", "3") as client:
        assert running()
        folder = Path(client.address.removeprefix("unix:")).parent
        assert (folder.stat().st_mode & 0o777, folder.stat().st_uid) == (0o700, os.getuid())
        assert not tcp_sockets(int((tmp_path / "pid").read_text()))
        x = torch.ones(1, 1, 2, 8)
        assert attnd.torch.scaled_dot_product_attention(x, x, x, address=client.address).equal(x)
        assert attnd.Client(client.address).cache().length() == 0
        assert client.info().limits.sequences == 3
        assert_close(client.attention(*tokens(5)), oracle.attention(*tokens(5))[0])
    assert not running()
    assert not folder.exists()
    with pytest.raises(attnd.Cancelled):
        client.info()


@pytest.mark.parametrize("name", ["long" * 30, "50% off?"])
def test_any_temporary_folder_will_do(install, tmp_path, monkeypatch, name):
    install()
    (tmp_path / name).mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / name))
    with attnd.serve() as client:
        assert client.info().devices


def test_it_asks_to_share_the_gpu_unless_told_otherwise(install, monkeypatch):
    install('echo "share=$ATTND_SHARE_GPU"; exit 1')
    monkeypatch.delenv("ATTND_SHARE_GPU", raising=False)
    with pytest.raises(attnd.Unavailable, match="share=1"), attnd.serve():
        pass
    monkeypatch.setenv("ATTND_SHARE_GPU", "0")
    with pytest.raises(attnd.Unavailable, match="share=0"), attnd.serve():
        pass


@pytest.mark.skipif(
    DEVICE == "cpu" or not torch.cuda.is_available(), reason="needs a GPU, for PyTorch too"
)
def test_its_pool_is_a_quarter_of_the_gpu_unless_a_size_is_given(install, monkeypatch):
    install()
    monkeypatch.delenv("ATTND_CACHE_MEMORY", raising=False)
    with attnd.serve() as client:
        assert 0 < client.info().devices[0].cache_bytes < torch.cuda.mem_get_info(DEVICE)[1] / 4
    with attnd.serve("--cache-memory", "64MiB") as client:
        assert client.info().devices[0].cache_bytes == 64 << 20


def test_two_are_separate():
    start = {"executable": Path(server_binary())}
    with attnd.serve("--device", "cpu", **start) as first:
        with attnd.serve("--device", "cpu", **start) as second:
            assert second.address != first.address
        assert first.info().devices


def test_an_exception_stops_the_server(install):
    running = install()
    with pytest.raises(KeyboardInterrupt), attnd.serve():
        raise KeyboardInterrupt
    assert not running()


def test_it_outlasts_a_ctrl_c_but_not_its_owner(install):
    running = install()
    program = """
import time, attnd
with attnd.serve() as client:
    try:
        print(client.address, flush=True)
        time.sleep(60)
    except KeyboardInterrupt:
        time.sleep(0.2)
        print(len(client.info().devices), flush=True)
    time.sleep(60)
"""
    # A test run in the background inherits an ignored SIGINT.
    program = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)" + program
    with subprocess.Popen(
        [sys.executable, "-c", program], stdout=subprocess.PIPE, text=True, process_group=0
    ) as owner:
        try:
            folder = Path(owner.stdout.readline().removeprefix("unix:")).parent
            assert folder.exists()
            os.killpg(owner.pid, signal.SIGINT)
            assert owner.stdout.readline() == "1\n"
            assert running()
        finally:
            owner.kill()
    eventually(lambda: not running())
    assert not folder.exists()


def test_a_server_that_is_never_ready_is_killed_even_if_it_ignores_sigterm(install, monkeypatch):
    monkeypatch.setattr("attnd._serve._STOP_SECONDS", 0.1)
    running = install("trap '' TERM; echo warming up; sleep 60")
    with (
        pytest.raises(attnd.DeadlineExceeded, match=r"not ready in 1 s.*\nwarming up"),
        attnd.serve(timeout=1),
    ):
        pass
    assert not running()


def test_a_failed_start_shows_what_the_server_printed(install):
    install()
    with (
        pytest.raises(attnd.Unavailable, match=r"(?s)exited with status.*--no-such-flag"),
        attnd.serve("--no-such-flag"),
    ):
        pass


def test_another_servers_settings_are_not_inherited(install, monkeypatch, tmp_path):
    install()
    for name in "TLS_CERT", "TLS_KEY", "TOKEN_FILE", "SHARED_MEMORY_SOCKET":
        monkeypatch.setenv(f"ATTND_{name}", str(tmp_path / "missing" / name))
    monkeypatch.setenv("ATTND_MAX_SEQUENCES", "7")
    with attnd.serve() as client:
        assert client.info().limits.sequences == 7


def test_a_missing_or_broken_program_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(attnd.Unavailable, match="attnd is not on the PATH"), attnd.serve():
        pass
    (tmp_path / "attnd").touch(0o755)
    with pytest.raises(attnd.Unavailable, match="attnd cannot be run"), attnd.serve():
        pass


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["--listen=127.0.0.1:0"], "leave out --listen"), (["--threads", 2], r"flags\[1\] is 2")],
)
def test_bad_flags_are_refused(flags, message):
    with pytest.raises(attnd.InvalidArgument, match=message), attnd.serve(*flags):
        pass
