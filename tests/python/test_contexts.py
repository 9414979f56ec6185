"""Saved contexts through the Python clients."""

import asyncio
import os
import time
from pathlib import Path

import grpc
import numpy as np
import pytest
import torch
from relay import Hold, Relay, lose_reply, lose_request
from replicas import Replica
from support import (
    Server,
    assert_same,
    delta_inputs,
    rows,
    server_binary,
    stub_server,
    tokens,
)

import attnd
from attnd._caches import _contexts
from attnd.v1 import context_pb2

pytestmark = pytest.mark.usefixtures("leaves_no_context")

Q, K, V = WHOLE = tokens(200)
IDS = list(range(1000, 1200))


@pytest.fixture
def filled(client):
    with client.cache() as cache:
        cache.append(K, V)
        yield cache


def names(client):
    return [context.name for context in client.contexts()]


def test_a_context_opens_with_all_of_its_cache(client):
    inputs = delta_inputs(201)
    with client.cache(keep={2: 10}) as cache:
        cache.append(K, V)
        cache.gated_delta(*rows(inputs, 0, 200), layer=1)
        cache.append(K, V, layer=2)
        before = time.time()
        saved = cache.save("all", model="m", tokens=IDS, metadata=b"\0\xff")
        assert client.contexts() == [saved]
        assert (saved.name, saved.model, saved.length) == ("all", "m", 200)
        assert (saved.metadata, saved.whole_only) == (b"\0\xff", True)
        assert saved.bytes >= K.nbytes + V.nbytes
        assert before - 1 < saved.saved_at < time.time() + 1
        with client.open("all") as opened:
            client.delete("all")
            assert opened.info() == cache.info()
            assert_same(*(each.attention(*WHOLE) for each in (opened, cache)))
            step = rows(inputs, 200, 201)
            assert_same(*(each.gated_delta(*step, layer=1) for each in (opened, cache)))
    assert client.contexts() == []


@pytest.mark.parametrize("form", [list, tuple, np.array, torch.tensor, lambda x: torch.tensor([x])])
def test_the_longest_prefix_is_opened(client, filled, form):
    filled.save("keys", model="m", tokens=form(IDS))
    cache, n = client.open_prefix(form([*IDS[:130], 7, 7]), model="m")
    with cache:
        assert n == cache.length() == 130
        filled.truncate(130)
        assert_same(cache.attention(Q), filled.attention(Q))


def test_a_prefix_can_leave_tokens_and_a_miss_gives_an_empty_cache(client, filled):
    filled.save("keys", model="m", tokens=IDS)
    assert client.open_prefix(IDS, model="m")[1] == 200
    assert client.open_prefix(IDS, model="m", leave_tokens=1)[1] == 199
    for ids, model in ((IDS, "other"), ([5], "m"), ([], "m")):
        cache, n = client.open_prefix(ids, model=model, keep={0: 3})
        assert (n, cache.info().layers, cache.info().keep) == (0, {}, {0: 3})


def test_names_are_text_and_conflicts_have_their_own_errors(client, filled):
    odd = ["../x", "A", "a", "a/b", "é" * 128]
    for name in odd:
        filled.save(name)
    assert names(client) == odd
    filled.truncate(5)
    with pytest.raises(attnd.AlreadyExists):
        filled.save("a")
    assert filled.save("a", replace=True).length == 5
    for call in (client.open, client.delete):
        with pytest.raises(attnd.NotFound, match="absent"):
            call("absent")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"name": ""}, "name is ''"),
        ({"name": "é" * 129}, "1 to 256 bytes"),
        ({"name": "\ud800"}, "UTF-8"),
        ({"name": Path("x")}, "a string"),
        ({"metadata": "text"}, "metadata is 'text'"),
        ({"metadata": bytes(65537)}, "at most 65536"),
        ({"replace": "yes"}, "replace is 'yes'"),
        ({"tokens": IDS}, "model is None"),
        ({"tokens": "words", "model": "m"}, "one row of integers"),
        ({"tokens": [IDS, IDS], "model": "m"}, "one row of integers"),
        ({"tokens": [[1], [1, 2]], "model": "m"}, "one row of integers"),
        ({"tokens": np.ones(200), "model": "m"}, "one row of integers"),
        ({"tokens": [0, 2**31], "model": "m"}, r"tokens\[1\] is 2147483648"),
        ({"tokens": IDS[1:], "model": "m"}, "199.*200"),
    ],
)
def test_a_bad_save_names_its_cause(client, filled, options, words):
    with pytest.raises(attnd.InvalidArgument, match=words):
        filled.save(**{"name": "x"} | options)
    assert client.contexts() == []


def test_awaited_calls(server):
    async def main():
        async with attnd.aio.Client(server.address) as client, client.cache() as cache:
            await cache.append(K, V)
            saved = await cache.save("keys", model="m", tokens=IDS)
            assert await client.contexts() == [saved]
            async with client.open("keys") as opened:
                assert_same(await opened.attention(Q), await cache.attention(Q))
            cut, n = await client.open_prefix(IDS[:70], model="m")
            assert n == await cut.length() == 70
            await client.delete("keys")
            with pytest.raises(attnd.NotFound):
                await client.open("keys")

    asyncio.run(main())


def test_lost_calls_are_repeated_without_a_conflict(client, relay):
    with attnd.Client(relay.address, attempts=3) as patient, patient.cache() as cache:
        cache.append(K, V)
        for method in ("SaveContext", "DeleteContext"):
            relay.fail(method, lose_request, lose_reply)
        cache.save("keys")
        assert names(client) == ["keys"]
        patient.delete("keys")
        assert names(client) == []
    assert [relay.methods.count(name) for name in ("SaveContext", "DeleteContext")] == [3, 3]


def test_a_save_has_what_a_change_with_no_answer_left(relay):
    with relay.client.cache() as cache:
        for method in ("Steps", "WriteCache"):
            relay.fail(method, lose_reply)
        with pytest.raises(attnd.Unavailable):
            cache.append(K, V)
        assert cache.save("keys").length == 200


def test_a_save_outlasts_the_clients_timeout_but_not_its_own(relay):
    def slow(forward, context):
        time.sleep(0.6)
        return forward()

    with attnd.Client(relay.address, timeout=0.5) as client:
        cache = client.cache(timeout=30)
        relay.fail("SaveContext", slow, Hold())
        cache.save("slow")
        with pytest.raises(attnd.DeadlineExceeded):
            cache.save("slow", timeout=0.05)
        cache.close(timeout=30)


@pytest.mark.parametrize(("long_seconds", "attempts"), [(60, 3), (0, 1)])
def test_a_refused_save_is_repeated_only_if_it_was_brief(
    relay, monkeypatch, long_seconds, attempts
):
    monkeypatch.setattr(_contexts, "_LONG_SAVE_SECONDS", long_seconds)
    relay.fail("SaveContext", *[lambda _, c: c.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "")] * 3)
    with attnd.Client(relay.address, attempts=3) as client, pytest.raises(attnd.ResourceExhausted):
        client.cache().save("x")
    assert relay.methods.count("SaveContext") == attempts


def test_a_listing_has_every_page():
    def answer(path, messages, context):
        after = context_pb2.ListContextsRequest.FromString(next(messages)).after
        page = [{"name": name} for name in "abcde" if name > after]
        yield context_pb2.ListContextsReply(
            contexts=page[:2], more=len(page) > 2
        ).SerializeToString()

    with stub_server(answer) as address, attnd.Client(address) as client:
        assert names(client) == list("abcde")


def test_a_private_server_saves_to_the_default_folder(tmp_path, monkeypatch):
    monkeypatch.delenv("XDG_DATA_HOME")
    monkeypatch.setenv("HOME", str(tmp_path))
    with attnd.serve("--device", "cpu", executable=server_binary()) as client:
        cache = client.cache()
        expected = cache.attention(*WHOLE)
        cache.save("kept")
    assert os.listdir(tmp_path / ".local/share/attnd")
    with attnd.serve("--device", "cpu", executable=server_binary()) as client:
        assert_same(client.open("kept").attention(Q), expected)


def test_damage_and_a_server_with_nowhere_to_save_have_their_own_errors(tmp_path):
    with Server("--data", tmp_path) as server, attnd.Client(server.address) as client:
        cache = client.cache()
        cache.append(K, V)
        cache.save("keys")
    largest = max(filter(Path.is_file, tmp_path.rglob("*")), key=lambda file: file.stat().st_size)
    contents = bytearray(largest.read_bytes())
    contents[len(contents) // 2] ^= 1
    largest.chmod(0o600)
    largest.write_bytes(contents)
    with Server("--data", tmp_path) as server, pytest.raises(attnd.DataLoss):
        attnd.Client(server.address).open("keys").attention(Q)
    with (
        Server("--data", "none") as server,
        pytest.raises(attnd.FailedPrecondition, match="--data"),
    ):
        attnd.Client(server.address).cache().save("x")


def test_replicas_with_one_folder_act_as_one_server(tmp_path):
    with (
        Replica("--data", tmp_path) as a,
        Replica("--data", tmp_path) as b,
        attnd.Client([a.address, b.address]) as client,
    ):
        cache = client.cache()
        expected = cache.attention(*WHOLE)
        cache.save("keys")
        holder, other = (a, b) if cache.info().address == a.address else (b, a)
        cache.close()
        with attnd.Client(other.address) as reader:
            for replica in (holder, other):
                with reader.open("keys") as opened:
                    assert_same(opened.attention(Q), expected)
                    assert opened.info().address == replica.address
                holder.kill()
        holder.start()
        client.delete("keys")
        with pytest.raises(attnd.NotFound, match="share their --data"):
            client.open("keys")


def test_a_sharded_cache_and_an_old_server_refuse_plainly(client, server):
    with pytest.raises(attnd.FailedPrecondition, match="sharded cache cannot be saved"):
        attnd.ShardedCache([client]).save("x")
    with Relay(server.address) as old:
        old.fail("ListContexts", lambda _, c: c.abort(grpc.StatusCode.UNIMPLEMENTED, ""))
        with pytest.raises(attnd.ServerError, match="has no saved contexts; upgrade"):
            old.client.contexts()
