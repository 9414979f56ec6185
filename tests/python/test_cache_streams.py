"""How a cache's calls travel: streams, addresses, threads and tasks."""

import asyncio
import gc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import oracle
import pytest
from relay import Hold, Relay, lose_reply, lose_request
from replicas import reserve
from support import Server, assert_close, delta_inputs, eventually, qkv, rows, run, tokens

import attnd

STEP = Q, K, V = tokens(3)
EXPECTED = oracle.attention(*STEP)[0]


def test_steps_share_a_stream_even_after_a_refusal(relay):
    with relay.client.cache() as cache:
        cache.attention(*STEP)
        with pytest.raises(attnd.FailedPrecondition):
            cache.attention(Q, layer=1)
        cache.append(K, V)
        cache.gated_delta(*delta_inputs(2), layer=1)
        cache.truncate(1, layer=0)
        cache.append(*qkv(3000, 2, 64)[1:], layer=2)
    assert relay.methods == ["OpenCache", "Steps", "Chunked", "CloseCache"]
    assert relay.steps == ["attention", "attention", "write_cache", "gated_delta", "truncate_cache"]


def test_a_stream_that_the_server_has_closed_fails_no_call(relay):
    with relay.client.cache() as cache:
        for _ in range(10):
            cache.append(K, V)
            relay.end_streams()
        assert cache.length() == 30


@pytest.mark.parametrize("fault", [lose_request, lose_reply])
def test_a_step_that_finds_its_stream_broken_is_sent_again(relay, fault):
    with relay.client.cache() as cache:
        cache.append(K[:1], V[:1])
        relay.fail("Steps", fault, None, fault)
        assert_close(cache.attention(Q, K[1:], V[1:]), EXPECTED)
        for _ in range(2):
            assert_close(cache.attention(Q), EXPECTED)
        assert (cache.length(), relay.methods.count("Attention")) == (3, 2)


def test_no_call_waits_for_another_and_streams_are_bounded(relay):
    holds = [Hold() for _ in range(16)]
    with relay.client.cache() as cache, ThreadPoolExecutor(16) as pool:
        cache.append(K, V)
        relay.fail("Steps", *holds)
        held = [pool.submit(cache.attention, Q) for _ in holds]
        try:
            assert all(hold.reached.wait(30) for hold in holds)
            assert_close(cache.attention(Q, timeout=30), EXPECTED)
        finally:
            for hold in holds:
                hold.release.set()
        for future in held:
            assert_close(future.result(), EXPECTED)
    assert (relay.methods.count("Steps"), relay.methods.count("Attention")) == (16, 1)


def test_a_caller_spins_only_while_its_steps_are_answered_quickly(server, monkeypatch):
    spins = []
    monkeypatch.setattr("attnd._transport._spinning.until", spins.append)
    monkeypatch.setattr("attnd._transport._worker.WORKER.in_flight", set())
    with attnd.Client(server.address) as client, client.cache() as cache:
        for seconds, expected in (1000, 2), (0, 3):
            monkeypatch.setattr("attnd._transport._spinning.SECONDS", seconds)
            for _ in range(3):
                cache.append(K, V)
            assert len(spins) == expected


def test_closing_the_client_cancels_a_step(relay):
    relay.fail("Steps", None, hold := Hold())
    with relay.client.cache() as cache, ThreadPoolExecutor(1) as pool:
        cache.append(K, V)
        step = pool.submit(cache.attention, Q)
        assert hold.reached.wait(30)
        relay.client.close()
        with pytest.raises(attnd.Cancelled):
            step.result(30)
        with pytest.raises(attnd.Cancelled, match="closed"):
            cache.attention(Q)


@pytest.mark.parametrize("ending", ["closed", "dropped"])
def test_a_client_leaves_no_thread_behind(server, ending):
    before = set(threading.enumerate())
    client = attnd.Client(server.address)
    with client.cache() as cache:
        cache.append(K, V)
    # The process has one worker, for all its clients.
    threads = {t for t in set(threading.enumerate()) - before if t.name != "attnd"}
    assert threads
    if ending == "closed":
        client.close()
    else:
        del client, cache
        gc.collect()
    eventually(lambda: not any(thread.is_alive() for thread in threads))


def test_a_program_may_exit_with_everything_open():
    program = """if True:
        import asyncio, gc, numpy as np, attnd
        x = np.ones((2, 1, 8), np.float32)
        async def dropped():
            await (await attnd.aio.Client().cache()).attention(x, x, x)
        asyncio.run(dropped())
        attnd.Client().cache().append(x, x)
        gc.collect()
        kept = attnd.Client().cache()
        print(kept.attention(x, x, x).sum())
    """
    with Server() as server:
        done = run(sys.executable, "-c", program, ATTND_ADDRESS=server.address)
    assert (done.returncode, done.stdout) == (0, "16.0\n")


def test_calls_go_to_the_advertised_address():
    with reserve() as reserved:
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        server = Server("--advertise", address, listen=address)
    with server, Relay(address) as balancer:
        client = balancer.client
        with client.cache() as cache, client.cache() as other, cache.fork() as fork:
            cache.append(K, V)
            outs = client.attention([Q, Q], [K, K], [V, V], caches=[other, fork])
            # The stream that the first cache opened has served the others.
            assert len(client._connections.to(address).channels.streams) == 1
            assert_close(outs[1], EXPECTED)
            assert fork.info().address == address
            assert cache.export()["lengths"].tolist() == [3]
            late = client.cache()
        assert balancer.methods == ["OpenCache"] * 3
        client.close()
        with pytest.raises(attnd.Cancelled, match="closed"):
            late.append(K, V)


def test_a_server_that_advertises_another_is_found_out(server):
    with (
        Server("--advertise", server.address) as misled,
        attnd.Client(misled.address) as client,
        client.cache() as cache,
        pytest.raises(attnd.NotFound, match="advertise"),
    ):
        cache.append(K, V)


def test_a_stopped_server_is_named_and_hides_no_other_failure():
    with Server() as server, attnd.Client(server.address) as client:
        cache = client.cache()
        cache.append(K, V)
        assert server.stop() == 0
        with pytest.raises(attnd.Unavailable, match=server.address):
            cache.append(K, V)
        with pytest.raises(KeyError), cache:
            raise KeyError
        with pytest.raises(attnd.Unavailable):
            cache.close()


@pytest.mark.usefixtures("leaves_no_cache")
def test_threads_decode_through_one_client(client):
    def decode(length):
        inputs = tokens(length)
        with client.cache() as cache:
            outs = [cache.attention(*rows(inputs, t, t + 1)) for t in range(length)]
        assert_close(np.concatenate(outs), oracle.attention(*inputs, causal=True)[0])

    with ThreadPoolExecutor(24) as pool:
        list(pool.map(decode, range(1, 25)))


@pytest.mark.usefixtures("leaves_no_cache")
def test_tasks_decode_through_one_client(server):
    async def decode(client, length):
        inputs = tokens(length)
        async with client.cache() as cache:
            outs = [await cache.attention(*rows(inputs, t, t + 1)) for t in range(length)]
        assert_close(np.concatenate(outs), oracle.attention(*inputs, causal=True)[0])

    async def decode_all():
        async with attnd.aio.Client(server.address) as client:
            await asyncio.gather(*(decode(client, length) for length in range(1, 41)))

    asyncio.run(decode_all())


@pytest.mark.usefixtures("leaves_no_cache")
def test_every_call_of_a_cache_can_be_awaited(server):
    inputs = delta_inputs(4)

    async def use():
        async with attnd.aio.Client(server.address) as client:
            cache = await client.cache(keep={5: 2})
            await cache.append(K, V)
            out = await cache.gated_delta(*inputs, layer=1)
            assert_close(out, oracle.gated_delta(*inputs)[0])
            async with cache.fork() as fork:
                await fork.truncate(1, layer=0)
                assert (await fork.length(), await cache.length()) == (1, 3)
            copy = await asyncio.create_task(client.cache(await cache.export()))
            async with copy, await cache.fork() as fork:
                assert await copy.info() == await cache.info()
                outs = await client.attention([Q, Q], caches=[copy, fork])
                assert_close(outs[0], EXPECTED)
            await cache.close()
            with pytest.raises(attnd.NotFound, match="closed"):
                await cache.attention(Q)

    asyncio.run(use())


def test_an_awaited_step_ends_in_its_timeout(relay):
    relay.fail("Steps", hold := Hold())

    async def step():
        async with attnd.aio.Client(relay.address) as client, client.cache() as cache:
            with pytest.raises(attnd.DeadlineExceeded):
                await cache.attention(*STEP, timeout=1)
            assert await asyncio.to_thread(hold.ended.wait, 30)

    asyncio.run(step())
