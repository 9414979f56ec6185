"""Three replicas under verified load go through a rolling restart and a SIGKILL."""

import contextlib
import json
import os
import re
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import oracle
import pytest
from manual import example
from replicas import Replica, nginx
from support import assert_close, normal, program, qkv, rows, tokens
from wire import WITH_METRICS, scrape

import attnd

ROUNDS = os.environ.get("ATTND_RESTART_ROUNDS")
# The bytes of a prefill, 25 MB up and 17 MB down, by default with little of its arithmetic.
PREFILL = {"preset": "prefill"} | ({} if ROUNDS else {"sequences": 128, "length": 16})
WORKLOAD = [
    {"preset": "small", "weight": 8},
    {"preset": "softmax", "length": 16},
    {"preset": "gated-delta", "length": 4},
    PREFILL,
]


class WatchedReplica(Replica):
    def __init__(self):
        super().__init__(*WITH_METRICS, "--drain-seconds", "100")

    def metric(self, name):
        return sum(map(float, re.findall(rf"^{name} (\S+)$", scrape(self.server), re.M)))

    def serves_both_clients(self):
        """Only attnd-load sends softmaxes, and only Python chunks."""
        return all(
            self.metric(f'attnd_requests_total{{method="{method}",status="OK"}}')
            for method in ("Softmax", "Chunked")
        )


class Callers:
    """Python's share of the load. A wrong answer or a failed call ends its thread."""

    def __init__(self, address):
        self.cache_address, self.moves, self.losses = None, 0, 0
        self._client = attnd.Client(address, attempts=12, timeout=120)
        self._stop = threading.Event()
        self._pool = ThreadPoolExecutor(3)
        self._threads = [
            self._pool.submit(self._repeat, tokens(5)),
            self._pool.submit(self._repeat, [normal(2100, 4, 64), *qkv(3, 4, 64)[1:]]),
            self._pool.submit(self._decode),
        ]

    def check(self):
        for thread in self._threads:
            if thread.done():
                thread.result()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._stop.set()
        self._pool.shutdown()
        self._client.close()
        self.check()

    def _repeat(self, inputs):
        expected = oracle.attention(*inputs)[0]
        while not self._stop.wait(0.01):
            assert_close(self._client.attention(*inputs), expected)

    def _decode(self):
        inputs = tokens(50)
        expected = oracle.attention(*inputs, causal=True)[0]
        cache, t = self._client.cache(), 0
        while not self._stop.wait(0.01):
            try:
                assert_close(cache.attention(*rows(inputs, t, t + 1)), expected[t : t + 1])
                if (t := t + 1) == len(expected):
                    cache.truncate(t := 1)
                if cache.draining:
                    with cache as old:
                        cache = self._client.cache(old.export())
                    self.moves += 1
                self.cache_address = cache.info().address
            except (attnd.Unavailable, attnd.NotFound):
                cache, t = self._client.cache(), 0
                self.losses += 1


def proxy_from_the_manual(replicas, folder):
    def http(address):
        text = example("replicas.md", "upstream")
        for number, replica in enumerate(replicas, 1):
            text = text.replace(f"10.0.0.{number}:50051", replica.address)
        text = text.replace("10.0.0.100:50051", address)
        assert "10.0.0." not in text
        return text

    return nginx(folder, http)


@pytest.mark.parametrize("way", ["direct", "proxied"])
def test_no_answer_is_wrong_and_no_stateless_call_fails(way, tmp_path):
    (workload := tmp_path / "workload.json").write_text(json.dumps({"requests": WORKLOAD}))
    with contextlib.ExitStack() as stack:
        replicas = [stack.enter_context(WatchedReplica()) for _ in range(3)]
        address = ",".join(replica.address for replica in replicas)
        if way == "proxied":
            address = stack.enter_context(proxy_from_the_manual(replicas, tmp_path))
        command = [program("attnd-load"), "--address", address, "--workload", workload, "--json"]
        command += ["--concurrency", "4", "--attempts", "12", "--timeout", "120", "--verify"]
        command += ["--warm-up", "0", "--seconds", "100000"]
        load = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
        stack.callback(load.kill)
        callers = stack.enter_context(Callers(address))

        def wait_until(condition):
            deadline = time.monotonic() + 120
            while not condition():
                callers.check()
                assert load.poll() is None
                assert time.monotonic() < deadline
                time.sleep(0.02)

        for _ in range(int(ROUNDS or 1)):
            moves, losses = callers.moves, callers.losses
            wait_until(lambda: all(r.serves_both_clients() for r in replicas))
            wait_until(lambda: callers.cache_address)
            for replica in replicas:
                assert replica.server.stop() == 0
                replica.start()
                wait_until(replica.serves_both_clients)
            assert callers.moves > moves
            assert callers.losses == losses

            victim = next(r for r in replicas if r.address == callers.cache_address)
            wait_until(lambda r=victim: r.metric("attnd_in_flight_bytes") > 25e6)
            victim.kill()
            victim.start()
            wait_until(victim.serves_both_clients)
            wait_until(lambda before=losses: callers.losses == before + 1)

        load.send_signal(signal.SIGINT)
        [run] = json.load(load.stdout)["runs"]
        assert load.wait() == 0
    print({key: run["total"][key] for key in ("succeeded", "retried")}, callers.moves, "moves")
    assert (run["total"]["failures"], run["total"]["mismatches"]) == ([], 0)
    assert all(kind["verified"] >= kind["succeeded"] > 0 for kind in run["kinds"])
    assert run["total"]["retried"] > 0
