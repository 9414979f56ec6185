"""With no flags, the server fits the memory that it is given."""

import contextlib
import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support import Server

import attnd

GIB = 1 << 30


def budgets(client):
    info = client.info()
    [device] = info.devices
    host = info.limits.in_flight_bytes + info.limits.cache_host_bytes
    return host + device.memory_bytes + device.cache_bytes


@pytest.fixture
def two_gib():
    """A command prefix that runs a program in a new control group below this process's own."""
    groups = Path("/proc/self/cgroup").read_text()
    old = re.search(r"^\d+:memory:(.*)", groups, re.MULTILINE)
    parent = f"memory{old[1]}" if old else groups.split("0::")[1].strip()
    group = Path(f"/sys/fs/cgroup/{parent}/attnd-test-{os.getpid()}")
    with contextlib.ExitStack() as stack:
        try:
            group.mkdir()
            stack.callback(group.rmdir)
            (group / ("memory.limit_in_bytes" if old else "memory.max")).write_text(str(2 * GIB))
        except OSError as error:
            pytest.skip(f"cannot make a control group with a memory limit: {error.strerror}")
        yield ["sh", "-c", 'echo $$ >"$0" && exec "$@"', group / "cgroup.procs"]


def test_the_budgets_leave_a_quarter_of_the_physical_memory():
    with Server(device="cpu") as server, attnd.Client(server.address) as client:
        assert budgets(client) <= 0.75 * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE")


def test_overload_under_a_memory_limit_is_refused_and_loses_no_cache(two_gib):
    keys = np.ones((16384, 8, 64), np.float32)

    def press(_):
        with attnd.Client(server.address) as caller:
            try:
                return caller.softmax(keys).shape == keys.shape
            except attnd.ResourceExhausted:
                return "refused"

    with (
        Server("--spill-disk", "256MiB", device="cpu", prefix=two_gib) as server,
        attnd.Client(server.address) as client,
    ):
        assert GIB < budgets(client) <= 1.5 * GIB
        cache = client.cache()
        with pytest.raises(attnd.ResourceExhausted, match="--cache-memory"):
            [cache.append(keys, keys) for _ in range(33)]
        length = cache.length()
        with ThreadPoolExecutor(40) as pool:
            assert set(pool.map(press, range(80))) == {True, "refused"}
        assert cache.length() == length > 0
