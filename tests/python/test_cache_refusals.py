"""Calls on caches that fail: each names its cause and changes nothing."""

import numpy as np
import oracle
import pytest
from support import NO_SPILL, Server, assert_close, cache_use, delta_inputs, eventually, tokens

import attnd
from attnd import FailedPrecondition, InvalidArgument

Q, K, V = tokens(3)
DELTA = delta_inputs(3)
PAIRS = [[Q, Q], [K, K], [V, V]]
HALF = [x.astype(np.float16) for x in (Q, K, V)]

# Layer 0 of the cache has K and V, and layer 1 a state.
REFUSALS = [
    (lambda _, c: c.attention(Q, K), InvalidArgument, "v is None; pass both"),
    (lambda _, c: c.attention(Q, kv_lens=[3]), InvalidArgument, "leave kv_lens out"),
    (lambda _, c: c.attention(*PAIRS), InvalidArgument, "2 sequences.*1 caches"),
    (lambda _, c: c.attention(Q, layer=-1), InvalidArgument, "layer is -1"),
    (lambda _, c: c.attention(Q, layer=None), InvalidArgument, "layer is None"),
    (lambda _, c: c.attention(Q, K, V, mask=np.ones(3, bool)), InvalidArgument, "mask.*6"),
    (lambda _, c: c.attention(Q, mask=np.ones((2, 3), bool)), InvalidArgument, r"\[4, 3, Lk\]"),
    (lambda _, c: c.attention(Q, K, V, softcap=-1), InvalidArgument, "softcap"),
    (lambda _, c: c.attention(*HALF), InvalidArgument, "float16"),
    (lambda _, c: c.attention(Q, layer=5), FailedPrecondition, "layer 5 .*does not exist"),
    (lambda _, c: c.attention(Q, K, V, layer=1), FailedPrecondition, "state"),
    (lambda _, c: c.gated_delta(*DELTA), FailedPrecondition, "keys"),
    (
        lambda client, c: client.gated_delta(*DELTA, caches=[c], initial_state=Q),
        InvalidArgument,
        "initial_state out",
    ),
    (lambda _, c: c.append(K, V[:, :, :4]), InvalidArgument, r"sizes \d+ and 4\b"),
    (lambda _, c: c.append(*PAIRS[1:]), InvalidArgument, "2 sequences"),
    (lambda _, c: c.append(K, V, kv_lens=[4]), InvalidArgument, "lens"),
    (lambda _, c: c.truncate(-1), InvalidArgument, "n is -1.*tokens that stay"),
    (lambda _, c: c.length("0"), InvalidArgument, "layer is '0'"),
    (lambda client, c: client.attention(Q, K, V, layer=1), InvalidArgument, "no caches"),
    (lambda client, c: client.attention(Q, caches=c), InvalidArgument, "must be a list"),
    (lambda client, c: client.attention(Q, caches=[None]), InvalidArgument, r"caches\[0\] is a"),
    (lambda client, c: client.attention(Q, caches=[]), InvalidArgument, "0 caches"),
    (lambda client, c: client.attention(*PAIRS, caches=[c, c]), InvalidArgument, "twice.*fork"),
    (lambda client, c: client.cache(keep=16), InvalidArgument, "keep is 16.*dict"),
    (lambda client, c: client.cache(keep={0: -1}), InvalidArgument, r"keep\[0\] is -1"),
]


@pytest.mark.parametrize(("call", "kind", "message"), REFUSALS, ids=[x[2] for x in REFUSALS])
def test_the_cause_is_named(client, cache, call, kind, message):
    cache.append(K, V)
    cache.gated_delta(*DELTA, layer=1)
    before = cache.info()
    with pytest.raises(kind, match=message):
        call(client, cache)
    assert cache.info() == before
    cache.append(K, V)
    assert cache.length() == 6


def test_a_call_over_many_caches_changes_all_or_none(client, cache):
    with client.cache() as half:
        half.append(*HALF[1:])
        with pytest.raises(InvalidArgument):
            client.attention(*PAIRS, caches=[cache, half])
        assert (cache.length(), half.length()) == (0, 3)


@pytest.mark.usefixtures("leaves_no_cache")
def test_a_closed_cache_says_so(client):
    with client.cache() as cache:
        cache.close()
        cache.close()
    for call in (
        lambda: cache.attention(Q),
        lambda: cache.append(K, V),
        lambda: cache.truncate(0),
        lambda: client.gated_delta(*DELTA, caches=[cache]),
        cache.length,
        cache.fork,
        cache.export,
    ):
        with pytest.raises(attnd.NotFound, match="the cache is closed"):
            call()


def test_a_cache_belongs_to_one_server(client, other_client, cache):
    with pytest.raises(attnd.NotFound, match="another server"):
        other_client.attention(Q, K, V, caches=[cache])
    with (
        other_client.cache() as other,
        pytest.raises(InvalidArgument, match=f"{other_client.address}.*{client.address}.*export"),
    ):
        client.attention(*PAIRS, caches=[cache, other])


def test_a_full_pool_refuses_a_step_and_evicts_nothing():
    q, k, v = tokens(4000)
    with (
        Server("--cache-memory", "1MiB", *NO_SPILL) as server,
        attnd.Client(server.address) as client,
        client.cache() as first,
        client.cache() as second,
    ):
        assert client.info().devices[0].cache_bytes == 2**20
        first.append(k, v)
        second.append(k[:10], v[:10])
        with pytest.raises(attnd.ResourceExhausted, match="--cache-memory"):
            second.attention(q[:1], k[10:], v[10:])
        assert (first.length(), second.length()) == (4000, 10)
        expected = oracle.attention(q[:1], k, v)[0]
        assert_close(first.attention(q[:1]), expected)
        first.close()
        assert_close(second.attention(q[:1], k[10:], v[10:]), expected)


def test_an_idle_cache_expires():
    with Server("--cache-idle-seconds", "1") as server, attnd.Client(server.address) as client:
        assert client.info().limits.cache_idle_seconds == 1
        cache = client.cache()
        cache.append(K, V)
        eventually(lambda: cache_use(client) == (0, 0))
        with pytest.raises(attnd.NotFound, match="expire"):
            cache.attention(Q)
        cache.close()
