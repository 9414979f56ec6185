"""What a client sends again, and for how long."""

import grpc
import numpy as np
import oracle
import pytest
import torch
from relay import lose_reply, lose_request, refuse, refuse_as_full
from support import assert_close, done, hang, normal, qkv, stub_server, tokens

import attnd
from attnd._transport import _blocking

SMALL = STEP = tokens(3)
CHUNKED = [normal(4096, 4, 64), *qkv(3, 4, 64)[1:]]


@pytest.fixture(params=[attnd.Client, attnd.aio.Client], ids=["blocking", "awaited"])
def kind(request):
    return request.param


@pytest.fixture
def retrying(kind, relay):
    client = kind(relay.address, attempts=4)
    yield client
    done(client.close())


@pytest.fixture
def hanging():
    with stub_server(hang) as address:
        yield address


@pytest.mark.parametrize(("method", "inputs"), [("Attention", SMALL), ("Chunked", CHUNKED)])
def test_a_call_of_any_size_outlasts_a_server_that_is_down_full_or_stopping(
    relay, retrying, method, inputs
):
    full, stopping = refuse(grpc.StatusCode.RESOURCE_EXHAUSTED), refuse(grpc.StatusCode.CANCELLED)
    relay.fail(method, lose_reply, full, stopping)
    assert_close(done(retrying.attention(*inputs)), oracle.attention(*inputs)[0])
    assert relay.methods == [method] * 4


def test_the_last_failure_ends_the_call(relay, retrying):
    relay.fail("Info", *[lose_request] * 3, refuse(grpc.StatusCode.RESOURCE_EXHAUSTED))
    with pytest.raises(attnd.ResourceExhausted):
        done(retrying.info())


@pytest.mark.parametrize(
    "name", ["INVALID_ARGUMENT", "UNAUTHENTICATED", "INTERNAL", "UNKNOWN", "DEADLINE_EXCEEDED"]
)
def test_other_failures_are_final(relay, retrying, name):
    relay.fail("Attention", refuse(grpc.StatusCode[name]))
    with pytest.raises(attnd.Error) as raised:
        done(retrying.attention(*SMALL))
    assert (raised.value.code.name, relay.methods) == (name, ["Attention"])


def test_by_default_eleven_pauses_double_up_to_half_a_second(relay, monkeypatch):
    pauses = []

    async def pause(self, seconds):
        pauses.append(seconds)

    monkeypatch.setattr(_blocking.Blocking, "pause", pause)
    monkeypatch.delenv("ATTND_CLIENT_ATTEMPTS")
    relay.fail("Info", *[lose_request] * 12)
    with attnd.Client(relay.address) as client, pytest.raises(attnd.Unavailable):
        client.info()
    shares = np.array(pauses) * 1000 / [4, 8, 16, 32, 64, 128, 256, 500, 500, 500, 500]
    assert 0.5 <= shares.min() < shares.max() <= 1


def test_retries_end_with_the_timeout(kind, relay):
    relay.fail("Info", *[lose_request] * 1000)
    client = kind(relay.address, attempts=10**6)
    with pytest.raises((attnd.Unavailable, attnd.DeadlineExceeded)):
        done(client.info(timeout=0.2))
    # The first 7 pauses take 0.254 s at the least.
    assert len(relay.methods) <= 7
    done(client.close())


def test_closing_the_client_ends_its_retries(relay):
    client = attnd.Client(relay.address, attempts=10**6)

    def close(forward, context):
        client.close()
        lose_request(forward, context)

    relay.fail("Info", lose_request, close)
    with pytest.raises(attnd.Cancelled, match="closed"):
        client.info()


def test_a_step_that_is_lost_or_refused_is_made_once(relay, retrying):
    relay.fail("OpenCache", lose_request)
    cache = done(retrying.cache())
    relay.fail("Steps", lose_request, lose_reply, refuse_as_full)
    assert_close(done(cache.attention(*STEP)), oracle.attention(*STEP)[0])
    relay.fail("Chunked", lose_reply)
    done(cache.append(*qkv(3000, 2, 64)[1:], layer=1))
    relay.fail("Steps", refuse_as_full)
    assert_close(done(cache.attention(STEP[0])), oracle.attention(*STEP)[0])
    assert [done(cache.length(layer)) for layer in (0, 1)] == [3, 3000]
    done(cache.close())


def test_a_shard_retries_by_itself(relay, other_client):
    q, k, v = tokens(600)
    relay.fail("Steps", lose_reply)
    with (
        attnd.Client(relay.address, attempts=2) as client,
        attnd.ShardedCache([other_client, client]) as sharded,
    ):
        assert_close(sharded.attention(q[:2], k, v), oracle.attention(q[:2], k, v)[0])
    assert relay.steps == ["attention"] * 2


def test_a_clients_timeout_serves_the_calls_that_have_none(kind, hanging):
    client = kind(hanging, timeout=0.05)
    sharded = (attnd.ShardedCache if kind is attnd.Client else attnd.aio.ShardedCache)([client])
    calls = client.info, client.cache, lambda: client.softmax(STEP[0])
    for call in (*calls, lambda: sharded.append(*STEP[1:])):
        with pytest.raises(attnd.DeadlineExceeded):
            done(call())
    done(client.close())


def test_a_calls_own_timeout_comes_first_and_a_cache_has_its_clients(kind, server):
    client = kind(server.address, timeout=0)
    cache = done(client.cache(timeout=np.inf))
    for call in (cache.length, cache.info, cache.fork, cache.export, lambda: cache.truncate(0)):
        with pytest.raises(attnd.DeadlineExceeded):
            done(call())
    done(cache.close(timeout=60))
    done(client.close())


def test_a_drop_in_takes_its_timeout_from_the_environment(hanging, monkeypatch):
    monkeypatch.setenv("ATTND_CLIENT_TIMEOUT", "0.05")
    x = torch.ones(1, 1, 2, 8)
    with pytest.raises(attnd.DeadlineExceeded):
        attnd.torch.scaled_dot_product_attention(x, x, x, address=hanging)


def test_reports_and_errors_have_the_id_that_the_server_got(relay, retrying):
    ids = []

    def note(forward, context):
        ids.append(dict(context.invocation_metadata())["x-request-id"])
        return forward()

    cache = done(retrying.cache())
    for method, call, inputs in [
        ("Attention", retrying.attention, SMALL),
        ("Chunked", retrying.attention, CHUNKED),
        ("Steps", cache.attention, STEP),
    ]:
        relay.fail(method, note, note)
        assert done(call(*inputs, return_report=True))[1].request_id == ids[-1]
        with pytest.raises(attnd.InvalidArgument) as raised:
            done(call(*inputs, softcap=-1))
        assert raised.value.request_id == ids[-1]
    assert len(set(ids)) == 5
    done(cache.close())
