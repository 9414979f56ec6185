"""Starts the servers that the benchmarks load."""

import contextlib
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

MB = 1e6


@dataclass
class Server:
    address: str
    pid: int
    seconds_to_ready: float

    def megabytes(self, field: str = "VmRSS") -> float:
        """Resident now, or with VmHWM at the most."""
        status = Path(f"/proc/{self.pid}/status").read_text()
        return int(re.findall(rf"{field}:\s*(\d+) kB", status)[0]) * 1024 / MB


@contextlib.contextmanager
def serving(*command: str | Path) -> Iterator[Server]:
    """Exits, with the server's log, if that ends before the block does."""
    began = time.perf_counter()
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True) as child,
    ):
        try:
            ready = next((x for x in child.stdout or () if x.startswith("listening on ")), None)
            if ready is not None:
                yield Server(ready.split()[-1], child.pid, time.perf_counter() - began)
            if ready is None or child.poll() is not None:
                status = child.wait()
                log.seek(0)
                sys.exit(f"{command[0]} exited with {status}:\n{log.read()[-2000:]}")
        finally:
            child.kill()
