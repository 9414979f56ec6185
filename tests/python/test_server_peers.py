"""The real server and peers that stall, freeze, crowd it or stay for long."""

import contextlib
import queue
import resource
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import Server, eventually, run, server_binary
from wire import (
    WITH_METRICS,
    Tap,
    attention,
    call,
    connect,
    host_and_port,
    metrics,
    port_of,
    status,
    stream,
)

from attnd.v1 import attnd_pb2

WITH_HEALTH = ("--health-listen", "127.0.0.1:0")
STEP = attnd_pb2.Call(attention=attention())


@contextlib.contextmanager
def steps(channel):
    """An open stream, as a function that takes a step on it and says whether that worked."""
    outbox = queue.SimpleQueue()
    replies = stream(channel, "Steps", iter(outbox.get, None))

    def step():
        outbox.put(STEP)
        return attnd_pb2.StepReply.FromString(next(replies)).code == 0

    try:
        yield step
    finally:
        outbox.put(None)


@pytest.fixture(scope="module")
def impatient():
    with Server(*WITH_METRICS, "--stall-seconds", "1") as server:
        yield server


def is_empty(server):
    now = metrics(server)
    return now["open_calls"] == now["in_flight_bytes"] == 0


def test_a_half_sent_unary_request_is_timed_out(impatient):
    before = metrics(impatient)
    with Tap(impatient.address, upstream=50_000) as tap, connect(tap.address) as channel:
        ended = call(channel, "Attention", attention(keys=100_000))[1]
    assert ended.code().name == "DEADLINE_EXCEEDED"
    assert "--stall-seconds" in ended.details()
    eventually(lambda: is_empty(impatient))
    after = metrics(impatient)
    counted = 'requests_total{method="Attention",status="DEADLINE_EXCEEDED"}'
    for series in [counted, "stalled_calls_total"]:
        assert after[series] == before[series] + 1


def test_an_unread_unary_reply_is_timed_out(impatient):
    before = metrics(impatient)["stalled_calls_total"]
    with connect(impatient.address) as channel:
        unread = stream(channel, "Attention", [attention(queries=20_000, size=576)])
        eventually(lambda: metrics(impatient)["stalled_calls_total"] == before + 1)
        eventually(lambda: is_empty(impatient))
        unread.cancel()


def test_a_frozen_peer_is_dropped_though_its_stream_was_idle(impatient):
    with Tap(impatient.address) as tap, connect(tap.address) as channel, steps(channel) as step:
        assert step()
        assert metrics(impatient)["open_calls"] == 1
        tap.frozen = True
        eventually(lambda: is_empty(impatient))


def test_connections_past_the_limit_are_refused_until_one_ends():
    def is_served():
        with connect(server.address) as channel:
            return status(channel, "Info") == "OK"

    with Server("--max-connections", "1") as server:
        with connect(server.address) as first:
            assert status(first, "Info") == "OK"
            assert not is_served()
            assert status(first, "Info") == "OK"
        eventually(is_served)


def with_file_limit(soft, hard):
    return Server(*WITH_METRICS, *WITH_HEALTH, prefix=["prlimit", f"--nofile={soft}:{hard}"])


@pytest.fixture
def many_files():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    yield hard
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def is_healthy(address):
    return run(server_binary(), "--check-health", address).stdout == "SERVING\n"


def test_a_soft_limit_on_files_turns_no_connection_away(many_files):
    with with_file_limit(1024, many_files) as server, contextlib.ExitStack() as stack:
        channels = [stack.enter_context(connect(server.address)) for _ in range(1100)]
        assert {status(channel, "Info") for channel in channels} == {"OK"}
        assert metrics(server)["ready"] == 1
        assert is_healthy(port_of(server, "health"))


def test_health_and_metrics_answer_at_the_hard_limit_on_files(many_files):
    with with_file_limit(300, 300) as server, contextlib.ExitStack() as stack:
        assert "ulimit -Hn" in server.output
        first = stack.enter_context(connect(server.address))
        assert status(first, "Info") == "OK"
        for _ in range(400):
            stack.enter_context(socket.create_connection(host_and_port(server.address)))
        # Until it has worked through them, a newcomer may find no room at all.
        eventually(lambda: is_healthy(server.address))
        assert is_healthy(port_of(server, "health"))
        assert metrics(server)["ready"] == 1
        assert status(first, "Info") == "OK"
        with connect(server.address) as late:
            refusal = call(late, "Info")[1]
        assert refusal.code().name == "UNAVAILABLE"
        assert "--max-connections" in refusal.details()


def test_a_unix_socket_tells_its_connections_apart_and_is_not_taken_over(tmp_path):
    address = f"unix:{tmp_path}/socket"
    with (
        Server("--max-caches-per-caller", "1", listen=address) as server,
        connect(address) as first,
        connect(address) as second,
    ):
        assert server.address == address
        opened = [status(channel, "OpenCache") for channel in (first, second, first)]
        assert opened == ["OK", "OK", "RESOURCE_EXHAUSTED"]
        with pytest.raises(AssertionError, match="is the socket in use"):
            Server(listen=address)
        server.process.kill()
    with Server(listen=address), connect(address) as channel:
        assert status(channel, "Info") == "OK"


def test_a_connection_that_says_nothing_is_closed(impatient):
    with socket.create_connection(host_and_port(impatient.address), timeout=30) as silent:
        # The server's own greeting comes first.
        assert silent.recv(1024)
        # Raises TimeoutError unless the server closes it.
        while silent.recv(1024):
            pass


def test_calls_past_the_limit_of_streams_wait_for_their_own_connection():
    with (
        Server("--max-streams", "1") as server,
        connect(server.address) as channel,
        ThreadPoolExecutor(1) as pool,
    ):
        with steps(channel) as step:
            assert step()
            waiting = pool.submit(status, channel, "Info")
            for _ in range(20):
                # A connection each, as gRPC counts a call against the limit until it is freed.
                with connect(server.address) as other:
                    assert status(other, "Info") == "OK"
            assert not waiting.done()
        assert waiting.result() == "OK"


def test_an_old_connection_takes_no_new_call_and_keeps_its_stream():
    with (
        Server(*WITH_METRICS, "--max-connection-age-seconds", "0.3") as server,
        connect(server.address) as channel,
        steps(channel) as old_step,
    ):

        def new_stream_has_a_new_connection():
            with steps(channel) as step:
                return step() and metrics(server)["active_connections"] == 2

        assert old_step()
        eventually(new_stream_has_a_new_connection)
        assert old_step()
