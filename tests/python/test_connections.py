"""How a client spreads its calls over TCP connections."""

import queue
import select
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import hang, qkv, stub_server

import attnd
from attnd._transport import _channels
from attnd.v1 import attnd_pb2


@pytest.fixture
def held():
    """An address, the peer of each call that has come, and what lets attention calls end."""
    peers, release = queue.SimpleQueue(), threading.Event()

    def answer(path, messages, context):
        list(messages)
        peers.put(context.peer())
        if not path.endswith("/Info"):
            release.wait()
        yield attnd_pb2.InfoReply().SerializeToString()

    with stub_server(answer) as address:
        yield address, peers, release
        release.set()


def test_calls_in_turn_share_one_connection(held):
    address, peers, _ = held
    with attnd.Client(address) as client:
        for _ in range(5):
            client.info()
    assert len({peers.get() for _ in range(5)}) == 1


def test_a_call_takes_the_connection_with_the_fewest_bytes_under_way(held):
    address, peers, _ = held
    chosen = []
    with ThreadPoolExecutor(5) as pool, attnd.Client(address, connections=3) as client:
        for length in (100, 1, 50, 2, 3):
            pool.submit(client.attention, *qkv(length, 2, 8))
            chosen.append(peers.get(timeout=60))
    assert len(set(chosen[:3])) == 3
    assert chosen[3:] == [chosen[1]] * 2


def test_a_proxy_in_the_environment_is_ignored(server, held, monkeypatch):
    for name in ("no_proxy", "no_grpc_proxy"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("grpc_proxy", f"http://{held[0]}")
    with attnd.Client(server.address) as client:
        assert client.info(timeout=60).version


@pytest.mark.parametrize("connections", [0, -1, 1.5, "4", None])
def test_a_bad_number_of_connections_is_refused(connections):
    with pytest.raises(attnd.InvalidArgument, match="connections"):
        attnd.Client(connections=connections)


def test_a_server_that_freezes_late_in_a_call_is_noticed(monkeypatch):
    """At a twentieth of the real times. gRPC pings once a second at most, so after three pings."""
    options = [
        (name, value // 20 if "keepalive" in name or "ping_timeout" in name else value)
        for name, value in _channels._OPTIONS
    ]
    monkeypatch.setattr(_channels, "_OPTIONS", options)
    with (
        stub_server(hang, [("grpc.http2.max_ping_strikes", 0)]) as address,
        socket.create_server(("127.0.0.1", 0)) as listener,
        attnd.Client(f"127.0.0.1:{listener.getsockname()[1]}") as client,
        ThreadPoolExecutor(1) as pool,
    ):
        call = pool.submit(client.info, timeout=20)
        host, port = address.split(":")
        with listener.accept()[0] as near, socket.create_connection((host, port)) as far:
            frozen_at = time.monotonic() + 2.8
            while time.monotonic() < frozen_at:
                for end in select.select([near, far], [], [], 0.01)[0]:
                    (far if end is near else near).sendall(end.recv(1 << 16))
            assert not call.done()
            assert isinstance(call.exception(), attnd.Unavailable)
