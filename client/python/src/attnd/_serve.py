"""A private server that lives as long as a `with` block."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from typing import IO

from attnd._client import Client
from attnd._errors import DeadlineExceeded, InvalidArgument, Unavailable
from attnd._tensors import _values
from attnd._transport._settings import SOCKET_SUFFIX

_READY = re.compile(r"^listening on (\S+)\n", re.MULTILINE)
_POLL_SECONDS = 0.01
_STOP_SECONDS = 5
# Its input ends when this process does, even by SIGKILL, which no handler of ours would see.
_WATCHDOG = ["/bin/sh", "-c", 'read line; command -p rm -rf "$0"; kill -s KILL 0']
# A socket's path has about 100 bytes at most, and gRPC reads it as part of a URL.
_SOCKET_SAFE_PATH = re.compile(r"[\w/.-]{1,70}", re.ASCII)
# Variables that begin so describe some other server's addresses and credentials.
_DEPLOYMENT = (
    "ATTND_ADVERTISE",
    "ATTND_HEALTH_LISTEN",
    "ATTND_METRICS_LISTEN",
    "ATTND_SHARED_MEMORY_SOCKET",
    "ATTND_TLS_",
    "ATTND_TOKEN_FILE",
)


@contextlib.contextmanager
def serve(
    *flags: str, executable: str | os.PathLike[str] = "attnd", timeout: float | None = 60
) -> Iterator[Client]:
    """Starts a server that only this user can reach, and gives a client of it.

    The server stops when the block ends, or when this process does. Saved contexts outlive it, in
    ${XDG_DATA_HOME:-~/.local/share}/attnd unless --data says otherwise.

    Args:
        flags: The server's, as in serve("--device", "cpu"). Any but --listen.
        executable: The server's program: a path, or a name to look for on the PATH.
        timeout: Seconds to wait for it to be ready. None is no limit.

    Raises:
        attnd.Unavailable: There is no such program, or it exited. The message has its output.
        attnd.DeadlineExceeded: It was not ready in time.
    """
    for i, flag in enumerate(flags):
        if not isinstance(flag, str):
            raise _values.refusal(f"flags[{i}]", flag, 'a string, as in serve("--threads", "2")')
        if flag.partition("=")[0] == "--listen":
            raise InvalidArgument("serve() listens on a private Unix socket; leave out --listen")
    seconds = _values.timeout_seconds(timeout)
    program = _find(executable)
    # A file, since a pipe would need a thread to keep it from filling.
    with (
        tempfile.TemporaryFile() as log,
        _private_folder() as folder,
        _running([program, "--listen", f"unix:{folder}/socket", *flags], folder, log) as server,
    ):
        address = _wait_for_address(server, log, seconds)
        # Credentials and a socket in the environment are meant for some other server.
        socket = path if os.path.exists(path := f"{folder}/socket{SOCKET_SUFFIX}") else ""
        with Client(address, tls=False, token="", shared_memory=socket) as client:
            yield client


def _find(executable: str | os.PathLike[str]) -> str:
    # The attnd-server wheel puts it beside Python, which need not be on the PATH.
    scripts = sysconfig.get_path("scripts")
    if found := shutil.which(executable) or shutil.which(executable, path=scripts):
        return found
    where = "an executable file" if os.path.dirname(executable) else "on the PATH"
    raise Unavailable(
        f"{os.fspath(executable)} is not {where}. Install the attnd-server wheel, add the folder "
        'of a server to the PATH, or pass executable="path/to/attnd"'
    )


@contextlib.contextmanager
def _private_folder() -> Iterator[str]:
    parent = None if _SOCKET_SAFE_PATH.fullmatch(tempfile.gettempdir()) else "/tmp"
    folder, owner = tempfile.mkdtemp(prefix="attnd-", dir=parent), os.getpid()
    try:
        yield folder
    finally:
        if owner == os.getpid():
            shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def _running(command: list[str], folder: str, log: IO[bytes]) -> Iterator[subprocess.Popen[bytes]]:
    # In a group of their own, the two also miss the Ctrl-C that interrupts a notebook's cell.
    owner = os.getpid()
    with (
        subprocess.Popen(
            [*_WATCHDOG, folder], stdin=subprocess.PIPE, stdout=log, stderr=log, process_group=0
        ) as watchdog,
        contextlib.ExitStack() as reaper,
    ):
        try:
            server = reaper.enter_context(_start(command, folder, log, watchdog.pid))
            try:
                yield server
            finally:
                if owner == os.getpid():
                    server.terminate()
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        server.wait(_STOP_SECONDS)
        finally:
            # A forked process leaves the block too, but the server is still its parent's.
            if owner == os.getpid():
                os.killpg(watchdog.pid, signal.SIGKILL)


def _start(command: list[str], folder: str, log: IO[bytes], group: int) -> subprocess.Popen[bytes]:
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(_DEPLOYMENT)
    }
    # Nobody is left to go on with a cache when it stops.
    environment["ATTND_DRAIN_SECONDS"] = environment["ATTND_HAND_OVER_SECONDS"] = "0"
    # Where any client of its address looks.
    environment["ATTND_SHARED_MEMORY_SOCKET"] = f"{folder}/socket{SOCKET_SUFFIX}"
    # The caller's own model is likely to need the same GPU.
    environment.setdefault("ATTND_SHARE_GPU", "1")
    try:
        return subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            process_group=group,
            env=environment,
        )
    except OSError as error:
        raise Unavailable(f"{command[0]} cannot be run: {error.strerror}") from error


def _wait_for_address(
    server: subprocess.Popen[bytes], log: IO[bytes], seconds: float | None
) -> str:
    started = time.monotonic()
    while True:
        status = server.poll()
        # Unlike read(), this leaves alone the offset that the server writes at.
        output = os.pread(log.fileno(), os.fstat(log.fileno()).st_size, 0).decode(errors="replace")
        printed = f"It printed:\n{output.rstrip()}" if output else "It printed nothing"
        if status is not None:
            raise Unavailable(f"the server exited with status {status} at start-up. {printed}")
        if ready := _READY.search(output):
            return ready[1]
        if seconds is not None and time.monotonic() - started >= seconds:
            raise DeadlineExceeded(f"the server was not ready in {seconds:g} s. {printed}")
        time.sleep(_POLL_SECONDS)
