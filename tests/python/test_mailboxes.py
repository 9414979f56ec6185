"""The Python client's calls on caches through shared memory."""

import asyncio
import contextlib
import os
import signal
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from relay import Relay
from support import (
    DEVICE,
    Server,
    assert_same,
    delta_inputs,
    eventually,
    qkv,
    rows,
    server_binary,
    tokens,
)
from test_interrupts import ZERO, decode, keyboard, pytestmark  # noqa: F401

import attnd

STEP = Q, K, V = tokens(3)
# What only gRPC carries.
MANAGING = {"OpenCache", "ForkCache", "DescribeCache", "CloseCache", "Info", "Shared"}


@contextlib.contextmanager
def sharing(*flags):
    with (
        tempfile.TemporaryDirectory() as folder,
        Server("--shared-memory-socket", f"{folder}/regions", *flags) as server,
    ):
        server.path = f"{folder}/regions"
        yield server


@pytest.fixture(scope="module")
def shared():
    with sharing("--shared-memory", "64MiB") as server:
        yield server


@pytest.fixture
def near(shared):
    """A client that fails the test if it computes over gRPC."""
    with Relay(shared.address) as relay:
        with attnd.Client(relay.address, shared_memory=shared.path) as client:
            yield client
        assert set(relay.methods) <= MANAGING


@contextlib.contextmanager
def frozen(server):
    server.process.send_signal(signal.SIGSTOP)
    os.waitid(os.P_PID, server.process.pid, os.WSTOPPED | os.WNOWAIT)
    try:
        yield
    finally:
        server.process.send_signal(signal.SIGCONT)


def copying_threads():
    return {thread for thread in threading.enumerate() if thread.name == "attnd-copies"}


def test_the_threads_that_copy_stay_for_a_while_and_then_end(near, monkeypatch):
    before, x = copying_threads(), np.zeros((2048, 1024), np.float32)
    monkeypatch.setattr("attnd._transport._worker.WORKER.idle_threads", [])
    monkeypatch.setattr("attnd._transport._worker._IDLE_THREAD_SECONDS", 0.2)
    near.softmax(x)
    threads = copying_threads() - before
    assert threads
    eventually(lambda: not any(thread.is_alive() for thread in threads))
    assert (near.softmax(x) == 1 / 1024).all()


def use(client):
    """Every call that has tensors or changes a cache. The large ones are copied on threads."""
    _, k, v = qkv(5001, 2, 128)
    with client.cache() as cache:
        found = [cache.attention(*rows(tokens(9), t, t + 3), causal=True) for t in (0, 3, 6)]
        cache.select(2, [4, 7])
        cache.truncate(3)
        found += cache.attention(Q, mask=np.eye(3, dtype=bool), return_lse=True)
        found.append(cache.gated_delta(*delta_inputs(4), layer=1))
        cache.append(k[::-1], v, layer=2)
        with client.cache(cache.export()) as copy:
            found += copy.export().values()
            # The second time, the lists are joined in the region.
            for q in [Q, torch.from_numpy(Q)] * 2:
                found += client.attention([q, q[1:]], [K, K[1:]], [V, -V[1:]], caches=[cache, copy])
    return found


def test_every_call_gives_the_bits_that_it_gives_by_grpc(near, client, monkeypatch):
    monkeypatch.setattr("attnd._caches._export._PIECE_BYTES", 1 << 20)
    for result, expected in zip(use(near), use(client), strict=True):
        np.testing.assert_array_equal(result, expected, strict=True)


def test_tasks_threads_and_shards_each_get_their_own_result(shared, near, client):
    def blocking(cache, length):
        with cache:
            return [cache.attention(*tokens(length)) for _ in range(3)][-1]

    async def awaited(client, length):
        async with client.cache() as cache:
            return [await cache.attention(*tokens(length)) for _ in range(3)][-1]

    async def all_at_once():
        async with attnd.aio.Client(shared.address, shared_memory=shared.path) as client:
            return await asyncio.gather(*(awaited(client, length) for length in lengths))

    # More than a client has regions.
    lengths = range(1, 25)
    with ThreadPoolExecutor(6) as pool:
        threaded = list(pool.map(lambda length: blocking(near.cache(), length), lengths))
    for length, *results in zip(lengths, threaded, asyncio.run(all_at_once()), strict=True):
        for result in results:
            assert_same(result, blocking(client.cache(), length))
    sharded = [blocking(attnd.ShardedCache([each] * 2), 300) for each in (near, client)]
    assert_same(*sharded)


@pytest.mark.parametrize("q", [Q, Q.astype(">f4"), torch.from_numpy(Q)], ids=["", "big", "torch"])
def test_lists_of_results_are_right_when_their_size_is_not_the_last_ones(near, client, q):
    def calls(client):
        with client.cache() as cache:
            for layer, values in enumerate([V, -V, V[..., :3], V]):
                cache.append(K, values, layer=layer)
                yield client.attention([q, q[1:]], caches=[cache] * 2, layer=layer, return_lse=True)

    for results, expected in zip(list(calls(near)), calls(client), strict=True):
        for result, each in zip(*(out + lse for out, lse in (results, expected)), strict=True):
            assert (type(result), result.dtype) == (type(each), each.dtype)
            assert_same(result, each)


def test_a_step_with_a_scalar_mask_can_be_repeated(near):
    with near.cache() as cache:
        cache.append(K, V)
        for _ in range(2):
            assert_same(cache.attention(Q, mask=np.array(True)), cache.attention(Q))


def test_an_interrupted_step_is_made_once(near, keyboard):  # noqa: F811
    with near.cache() as cache:
        decode(keyboard, lambda v: cache.attention(ZERO, ZERO, v, timeout=30), cache.length, 220)


def test_a_step_that_times_out_is_made_once(shared, near):
    with near.cache() as cache:
        cache.append(K, V)
        with frozen(shared), pytest.raises(attnd.DeadlineExceeded):
            cache.attention(*STEP, timeout=0.05)
        cache.attention(*STEP)
        assert cache.length() == 6


def test_a_frozen_server_is_noticed_and_the_step_goes_by_grpc(shared, monkeypatch):
    monkeypatch.setattr("attnd._transport._mailbox._PING_SECONDS", 0.05)
    with (
        Relay(shared.address) as relay,
        attnd.Client(relay.address, shared_memory=shared.path) as client,
        client.cache() as cache,
        ThreadPoolExecutor(1) as pool,
    ):
        eventually(lambda: cache.truncate(0) or client._connections.regions._idle)
        relay.steps.clear()
        with frozen(shared):
            step = pool.submit(cache.append, K, V)
            eventually(lambda: relay.steps == ["write_cache"])
        step.result(30)
        assert cache.length() == 3


def test_closing_the_client_cancels_a_step(shared):
    client = attnd.Client(shared.address, shared_memory=shared.path)
    client.softmax(Q)
    with frozen(shared), ThreadPoolExecutor(1) as pool:
        call = pool.submit(client.softmax, Q)
        eventually(lambda: not client._connections.regions._idle)
        client.close()
        with pytest.raises(attnd.Cancelled, match="closed"):
            call.result(30)


def test_steps_go_by_grpc_when_the_regions_have_run_out_or_are_another_servers(shared, relay):
    with sharing("--shared-memory", "8KiB") as full, Relay(full.address) as other:
        for way, path in (other, full.path), (relay, shared.path):
            with attnd.Client(way.address, shared_memory=path) as client, client.cache() as cache:
                cache.append(K, V)
                cache.attention(Q)
            assert way.steps == ["write_cache", "attention"]


def test_steps_do_not_keep_a_prefills_region(near, monkeypatch):
    monkeypatch.setattr("attnd._transport._regions._IDLE_SECONDS", 0.1)

    def size():
        cache.attention(Q)
        return sum(region.size for region in near._connections.regions._idle.copy())

    with near.cache() as cache:
        cache.append(*tokens(20_000)[1:])
        eventually(lambda: 0 < size() < 1 << 20)


def test_a_variable_names_the_socket_for_the_drop_ins(shared, monkeypatch):
    monkeypatch.setenv("ATTND_CLIENT_SHARED_MEMORY", shared.path)
    x = torch.ones(1, 1, 2, 8)
    with Relay(shared.address) as relay:
        assert attnd.torch.scaled_dot_product_attention(x, x, x, address=relay.address).equal(x)
        assert relay.methods == ["Shared"]
        attnd.Client(relay.address, shared_memory="").softmax(x)
        assert relay.methods == ["Shared", "Softmax"]


def test_any_client_of_a_private_server_needs_no_setting(monkeypatch):
    monkeypatch.setenv("ATTND_CLIENT_SHARED_MEMORY", "/of/some/other/server")
    monkeypatch.setattr("attnd._transport._exchanges.quickest", None)
    with attnd.serve("--device", DEVICE, executable=server_binary()) as own:
        for client in own, attnd.Client(own.address):
            with client.cache() as cache:
                assert_same(cache.attention(ZERO, ZERO, ZERO + 2), ZERO + 2)
