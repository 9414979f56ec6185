"""One context spread over several servers."""

import asyncio
import itertools
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import oracle
import pytest
import torch
from relay import Hold, lose_reply, lose_request
from support import (
    NO_SPILL,
    Server,
    assert_close,
    assert_matches,
    cache_use,
    eventually,
    normal,
    pad,
    random_mask,
    rows,
    tokens,
)

import attnd
from attnd._caches import _segments

pytestmark = pytest.mark.usefixtures("leaves_no_cache")

LENGTH = 1500
INPUTS = Q, K, V = tokens(LENGTH)
SLOPES = [0.5, 0.05, 0.005, 0]


@pytest.fixture
def sharded(client, other_client):
    with attnd.ShardedCache([client, other_client]) as sharded:
        yield sharded


def fill(cache, length, **options):
    """In small appends, so that each server gets several runs of positions."""
    for start in range(0, length, 100):
        cache.append(*rows([K, V], start, min(start + 100, length)), **options)


OPTIONS = {
    "none": {},
    "causal": {"causal": True},
    "window": {"window": (300, 2)},
    "narrow": {"window": (0, 0), "causal": True},
    "from the start": {"causal": True, "q_offset": 0},
    "before the start": {"window": (None, 20), "q_offset": -400},
    "past the end": {"window": (10, None), "q_offset": 1400},
    "alibi": {"alibi_slopes": SLOPES, "q_offset": 130},
    "sinks": {"sinks": [6, 0, -np.inf, 9], "causal": True, "q_offset": -5},
    "bool mask": {"mask": random_mask((900, LENGTH), bool)},
    "row mask": {"mask": random_mask((2, 900, 1), bool), "causal": True},
    "all": {
        "mask": random_mask((2, 1, LENGTH), np.float32),
        "max_bias": 8.0,
        "causal": True,
        "window": (700, None),
        "alibi_slopes": SLOPES,
        "sinks": normal(4),
        "softcap": 3.0,
        "scale": 0.3,
    },
}


@pytest.mark.parametrize("name", OPTIONS)
def test_options_apply_at_the_positions_of_the_whole_layer(sharded, name):
    options = OPTIONS[name]
    expected = oracle.attention(Q[600:], K, V, **options)
    fill(sharded, 1000)
    stepped = sharded.attention(Q[600:], K[1000:], V[1000:], return_lse=True, **options)
    assert_matches(stepped, expected)
    assert_matches(sharded.attention(Q[600:], return_lse=True, verify=True, **options), expected)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_decoding_equals_attention_at_once(sharded, dtype):
    inputs, options = tokens(280, dtype), {"causal": True, "sinks": [3, 2, 1, 0]}
    outs = [sharded.attention(*rows(inputs, 0, 240), layer=1, **options)]
    outs += [
        sharded.attention(*rows(inputs, t, t + 1), layer=1, **options) for t in range(240, 280)
    ]
    assert {out.dtype for out in outs} == {np.dtype(dtype)}
    assert_close(np.concatenate(outs), oracle.attention(*inputs, **options)[0])
    assert (sharded.length(1), sharded.length()) == (280, 0)


def test_one_sequence_comes_in_any_form_and_kind(sharded):
    mask = random_mask((1, 2, 5, 600), bool)
    sharded.append([K[:597]], [V[:597]])
    q, k, v = (torch.from_numpy(pad([x[597:600]], 5)).transpose(1, 2) for x in INPUTS)
    options = {"layout": "bhld", "q_lens": [3], "mask": mask, "causal": True}
    out, lse = sharded.attention(q, k, v, kv_lens=[3], return_lse=True, **options)
    assert isinstance(out, torch.Tensor)
    keys, values = (x[None, :600].swapaxes(1, 2) for x in (K, V))
    expected = oracle.padded_attention(q, keys, values, q_lens=[3], mask=mask, causal=True)
    assert_matches((out, lse), expected)
    (out,) = sharded.attention([Q[:2]], mask=[None])
    assert_close(out, oracle.attention(Q[:2], K[:600], V[:600])[0])


def test_each_server_holds_a_share(client, other_client, sharded):
    before = [cache_use(each)[1] for each in (client, other_client)]
    sharded.append(K, V)
    shares = np.subtract([cache_use(each)[1] for each in (client, other_client)], before)
    assert shares[0] == shares[1] < K.nbytes + V.nbytes


@pytest.mark.parametrize(("shards", "step"), [*itertools.product([1, 2, 5], [61, 4096, 2**20])])
def test_runs_stay_few_and_balanced(shards, step):
    segments = []
    while _segments.length(segments) < 2**18:
        segments = _segments.extended(segments, step, shards, 0)
    assert all(a.end == b.start for a, b in itertools.pairwise(segments))
    for shard in range(shards):
        own = [segment for segment in segments if segment.shard == shard]
        assert [segment.cache_index for segment in own] == list(range(len(own)))
        assert len(own) <= (1 if step == 2**20 else 12)
        assert sum(s.end - s.start for s in own) <= 1.5 * _segments.length(segments) / shards


def test_truncate_cuts_one_layer_or_each(sharded):
    for layer in range(2):
        fill(sharded, LENGTH, layer=layer)
    sharded.truncate(900)
    sharded.truncate(300, layer=0)
    assert (sharded.length(0), sharded.length(1)) == (300, 900)
    for layer, length in enumerate([300, 900]):
        out = sharded.attention(Q[:2], K[1000:], V[1000:], layer=layer, alibi_slopes=SLOPES)
        seen = np.r_[:length, 1000:LENGTH]
        assert_close(out, oracle.attention(Q[:2], K[seen], V[seen], alibi_slopes=SLOPES)[0])
    sharded.truncate(0)
    out, lse = sharded.attention(Q[:1], sinks=[1, 2, 3, -np.inf], return_lse=True)
    assert (out.shape, out.any(), lse.tolist()) == ((1, 4, 8), False, [[1, 2, 3, -np.inf]])


@pytest.mark.parametrize("fault", [lose_request, lose_reply])
def test_an_append_that_fails_on_one_server_is_undone_on_all(relay, other_client, fault):
    with attnd.ShardedCache([other_client, relay.client]) as sharded:
        sharded.append(K[:600], V[:600])
        relay.fail("Steps", fault)
        relay.fail("Attention", fault)
        with pytest.raises(attnd.Unavailable, match=f"shard {relay.address}"):
            sharded.attention(Q[:1], -K, -V)
        assert sharded.length() == 600
        sharded.append(K[:600], V[:600], layer=1)
        assert_close(sharded.attention(Q[:2]), oracle.attention(Q[:2], K[:600], V[:600])[0])
        assert_close(sharded.attention(Q[:2], K[600:], V[600:]), oracle.attention(Q[:2], K, V)[0])


def test_a_full_server_leaves_the_cache_as_it_was(client):
    _, k, v = tokens(6000)
    with (
        Server("--cache-memory", "1MiB", *NO_SPILL) as small,
        attnd.Client(small.address) as small_client,
        attnd.ShardedCache([client, small_client]) as sharded,
    ):
        sharded.append(k, v)
        with pytest.raises(attnd.ResourceExhausted, match=small.address):
            sharded.append(k, v)
        assert_close(sharded.attention(Q[:2]), oracle.attention(Q[:2], k, v)[0])


def test_a_first_append_that_fails_fixes_no_dtype(relay, other_client):
    with attnd.ShardedCache([other_client, relay.client]) as sharded:
        relay.fail("OpenCache", lose_request)
        with pytest.raises(attnd.Unavailable):
            sharded.append(K.astype(np.float16), V.astype(np.float16))
        assert_close(sharded.attention(Q[:2], K, V), oracle.attention(Q[:2], K, V)[0])


def test_a_truncate_holds_even_if_a_server_misses_it(relay, other_client):
    with attnd.ShardedCache([other_client, relay.client]) as sharded:
        sharded.append(K, V)
        relay.fail("Steps", lose_request)
        relay.fail("TruncateCache", lose_request)
        with pytest.raises(attnd.Unavailable):
            sharded.truncate(1000)
        assert_close(sharded.attention(Q[:2]), oracle.attention(Q[:2], K[:1000], V[:1000])[0])


def test_servers_work_at_once_and_calls_do_not(relay):
    holds = [Hold(), Hold()]
    relay.fail("Steps", *holds)
    with attnd.ShardedCache([relay.client] * 2) as sharded, ThreadPoolExecutor(1) as pool:
        step = pool.submit(sharded.attention, Q[:2], K, V)
        try:
            assert all(hold.reached.wait(30) for hold in holds)
            with pytest.raises(attnd.Aborted, match="one at a time"):
                sharded.attention(Q[:2])
        finally:
            for hold in holds:
                hold.release.set()
        assert_close(step.result(), oracle.attention(Q[:2], K, V)[0])


def test_a_cancelled_task_appends_nothing(relay, other_client):
    async def use():
        async with (
            attnd.aio.Client(other_client.address) as first,
            attnd.aio.Client(relay.address) as second,
            attnd.aio.ShardedCache([first, second]) as sharded,
        ):
            await sharded.append(K[:600], V[:600])
            relay.fail("Steps", hold := Hold())
            task = asyncio.create_task(sharded.attention(Q[:1], -K, -V))
            assert await asyncio.to_thread(hold.reached.wait, 30)
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
            assert await sharded.length() == 600
            await sharded.truncate(500)
            out = await sharded.attention(Q[:2], K[500:], V[500:])
            assert_close(out, oracle.attention(Q[:2], K, V)[0])
            await sharded.close()

    asyncio.run(use())


def test_no_share_expires_while_the_cache_is_in_use(client):
    with (
        Server("--cache-idle-seconds", "2") as hasty,
        attnd.Client(hasty.address) as hasty_client,
        attnd.ShardedCache([client, hasty_client]) as sharded,
    ):
        sharded.append(K, V)
        # This one is left idle, and calls on layer 2 go to the other server alone.
        hasty_client.cache()
        sharded.append(K[:1], V[:1], layer=2)
        eventually(
            lambda: sharded.attention(Q[:1], layer=2).size and cache_use(hasty_client)[0] < 2
        )
        assert_close(sharded.attention(Q[:2]), oracle.attention(Q[:2], K, V)[0])


REFUSALS = [
    (lambda s: s.attention(Q, layer=1), attnd.FailedPrecondition, "no layer 1"),
    (lambda s: s.attention([Q, Q]), attnd.InvalidArgument, "2 sequences"),
    (lambda s: s.attention(Q, q_lens=[1501]), attnd.InvalidArgument, "q has 1500 rows"),
    (lambda s: s.attention(Q, K, V, mask=K[:, 0, 0]), attnd.InvalidArgument, "1500, 2100"),
    (lambda s: s.attention(Q, K, V, softcap=-1), attnd.InvalidArgument, "softcap"),
    (lambda s: s.attention(Q, sinks=[np.nan] * 4), attnd.InvalidArgument, "finite or -inf"),
    (lambda s: s.attention(Q[..., :4]), attnd.InvalidArgument, "size"),
    (lambda s: s.append(K, V[:5]), attnd.InvalidArgument, "only in the last axis"),
    (lambda s: s.append(K, K), attnd.InvalidArgument, "16 and 16.*16 and 8"),
    (lambda s: s.truncate(-1), attnd.InvalidArgument, "n is -1"),
    (lambda s: attnd.ShardedCache([]), attnd.InvalidArgument, "a client for each server"),
    (lambda s: attnd.ShardedCache(["a:1"]), attnd.InvalidArgument, "clients is"),
]


@pytest.mark.parametrize(("call", "kind", "message"), REFUSALS, ids=[x[2] for x in REFUSALS])
def test_a_refusal_names_its_cause_and_changes_nothing(sharded, call, kind, message):
    sharded.append(K[:600], V[:600])
    with pytest.raises(kind, match=message):
        call(sharded)
    assert_close(sharded.attention(Q[:2]), oracle.attention(Q[:2], K[:600], V[:600])[0])


def test_a_closed_cache_says_so(sharded):
    sharded.append(K, V)
    sharded.close()
    for call in (sharded.length, lambda: sharded.attention(Q), lambda: sharded.append(K, V)):
        with pytest.raises(attnd.NotFound, match="closed"):
            call()


@pytest.mark.parametrize("seed", range(6))
def test_random_calls_under_random_faults_agree_with_plain_arrays(relay, seed):
    rng = np.random.default_rng(seed)
    methods = ["Steps", "Attention", "WriteCache", "TruncateCache", "OpenCache", "DescribeCache"]
    for method in methods:
        # An opening whose reply is lost would leave its cache to expire.
        faults = [lose_request, lose_request if method == "OpenCache" else lose_reply, *[None] * 6]
        relay.fail(method, *(faults[i] for i in rng.integers(len(faults), size=200)))
    held = [np.arange(0), np.arange(0)]
    failures = checks = 0
    with attnd.ShardedCache([relay.client] * 3) as sharded:
        for _ in range(60):
            layer = int(rng.integers(2))
            new = rng.integers(LENGTH, size=rng.choice([1, 3, 300, 900]))
            longer = np.r_[held[layer], new]
            try:
                match rng.choice(["append", "step", "step", "truncate"]):
                    case "append":
                        sharded.append(K[new], V[new], layer=layer)
                        held[layer] = longer
                    case "step":
                        out = sharded.attention(Q[:1], K[new], V[new], layer=layer)
                        held[layer] = longer
                        assert_close(out, oracle.attention(Q[:1], K[longer], V[longer])[0])
                        checks += 1
                    case "truncate":
                        held[layer] = held[layer][: rng.integers(len(held[layer]) + 1)]
                        sharded.truncate(len(held[layer]), layer=layer)
            except attnd.Unavailable:
                failures += 1
            assert sharded.length(layer) == len(held[layer])
    assert failures > 0
    assert checks > 0
