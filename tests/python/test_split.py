"""A large call goes over several connections, and is still one call with the same bits."""

import asyncio

import grpc
import numpy as np
import pytest
from relay import Hold, lose_reply, lose_request, refuse
from support import assert_same, eventually, normal, qkv, random_mask, sequences

import attnd

# With the shares below, each is cut into four.
STEP = Q, K, V = qkv(301, 2, 64)


@pytest.fixture(autouse=True)
def small_shares(monkeypatch):
    monkeypatch.setattr("attnd._transport._exchanges._MIN_SHARE_BYTES", 50_000)
    monkeypatch.setattr("attnd._transport._exchanges._MAX_UNARY_BYTES", 50_000)
    monkeypatch.setattr("attnd._transport._exchanges._MAX_STEP_REPLY_BYTES", 50_000)
    monkeypatch.setattr("attnd._tensors._payload.BLOCK_BYTES", 4096)


def calls(client):
    lens = [3, 0, 200, 1, 77, 150]
    masks = [random_mask((n, n), (bool, np.float64)[n % 2]) for n in lens]
    return [
        *client.attention(Q[::-1], K, V, mask=random_mask((301, 301), bool), return_lse=True),
        *client.attention(*sequences(lens, lens), mask=masks),
        client.softmax(normal(333, 257, dtype=np.float16).T),
    ]


@pytest.mark.parametrize("connections", [1, 3, 4])
def test_any_number_of_streams_gives_the_bits_of_one_message(server, monkeypatch, connections):
    with attnd.Client(server.address, connections=connections) as client:
        results = calls(client)
        monkeypatch.undo()
        for result, expected in zip(results, calls(client), strict=True):
            assert_same(result, expected)


def test_each_stream_has_its_own_connection(relay):
    peers = []
    relay.fail("Split", *[lambda forward, context: peers.append(context.peer()) or forward()] * 4)
    relay.client.attention(*STEP)
    assert (len(set(peers)), relay.methods) == (4, ["Split"] * 4)


def test_an_import_and_an_export_keep_their_bits(relay, monkeypatch):
    for name in "_PIECE_BYTES", "_UPLOAD_BYTES":
        monkeypatch.setattr(f"attnd._caches._export.{name}", 120_000)

    async def there_and_back():
        async with attnd.aio.Client(relay.address) as client, client.cache() as cache:
            await cache.append(K, V)
            async with client.cache(await cache.export()) as copy:
                return await copy.export()

    exported = asyncio.run(there_and_back())
    assert_same(exported["k.0"], K)
    assert_same(exported["v.0"], V)
    # The append, and two of the import's three pieces.
    assert relay.methods.count("Split") == 4 + 2 * 2


def test_an_export_outlasts_a_lost_read_and_ends_with_its_timeout(relay):
    with attnd.Client(relay.address, attempts=3) as client, client.cache() as cache:
        cache.append(K, V)
        relay.fail("Chunked", lose_request, lose_reply, None, hold := Hold())
        assert_same(cache.export()["v.0"], V)
        with pytest.raises(attnd.DeadlineExceeded):
            cache.export(timeout=0.3)
        eventually(lambda: hold.ended.is_set() or not hold.reached.is_set())


@pytest.mark.parametrize("stream", [0, 3])
def test_an_append_that_loses_a_streams_reply_is_made_once(relay, stream):
    relay.fail("Split", *[None] * stream, lose_reply)
    with attnd.Client(relay.address, attempts=2) as client, client.cache() as cache:
        cache.append(K, V)
        assert cache.length() == 301


def test_a_refusal_names_its_cause_and_sends_no_payload(relay):
    with pytest.raises(attnd.InvalidArgument, match="softcap"):
        relay.client.attention(*STEP, softcap=-1)
    assert relay.methods == ["Split"]


def test_streams_that_a_balancer_has_scattered_are_not_tried_again(relay, client):
    relay.fail("Split", None, refuse(grpc.StatusCode.NOT_FOUND))
    expected = client.attention(*STEP)
    assert_same(relay.client.attention(*STEP), expected)
    assert relay.methods.count("Chunked") == 1
    relay.methods.clear()
    assert_same(relay.client.attention(*STEP), expected)
    assert relay.methods == ["Split"]


def test_a_server_without_split_gets_chunks(relay, client, monkeypatch):
    def unknown(path, messages, context):
        context.abort(grpc.StatusCode.UNIMPLEMENTED, "")

    monkeypatch.setattr(relay, "_split", unknown)
    assert_same(relay.client.attention(*STEP), client.attention(*STEP))
    assert relay.methods == ["Split", "Chunked"]


def test_a_timeout_ends_every_stream(relay):
    relay.fail("Split", *(holds := [Hold() for _ in range(4)]))
    with pytest.raises(attnd.DeadlineExceeded):
        relay.client.attention(*STEP, timeout=0.5)
    eventually(lambda: all(hold.ended.is_set() for hold in holds if hold.reached.is_set()))
