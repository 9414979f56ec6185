"""A program that follows the manual of release 0.1.0. usage: smoke.py ADDRESS SOCKET FOLDER

It runs with that release's client and with today's, so it may use nothing newer.
"""

import asyncio
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import attnd
import attnd.aio

address, socket, folder = sys.argv[1:]
random = np.random.default_rng(0)
q, k, v = random.standard_normal((3, 1200, 4, 64), np.float32)


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def assert_close(result, expected):
    assert_allclose(result, expected, atol=2e-5)


scores = np.einsum("qhd,khd->hqk", q.astype(float), k, optimize=True) / 8
weights = softmax(np.where(np.tri(len(q), dtype=bool), scores, -np.inf))
causal = np.einsum("hqk,khd->qhd", weights, v, optimize=True)


async def attend_asynchronously():
    async with attnd.aio.Client(address) as client, client.cache() as cache:
        return await cache.attention(q[:5], k[:5], v[:5], causal=True)


with attnd.Client(address) as client, attnd.Client(address, shared_memory=socket) as near:
    assert client.info().limits.request_bytes == 2 << 30
    # In chunks, through shared memory, and in one message.
    assert_close(client.attention(q, k, v, causal=True), causal)
    assert_close(near.attention(q, k, v, causal=True), causal)
    out, report = client.attention(
        [q[:9]], [k[:9]], [v[:9]], causal=True, verify=True, return_report=True
    )
    assert_close(out[0], causal[:9])
    assert report.verification.passed
    assert_close(client.softmax(q[0]), softmax(q[0]))
    parts = [client.attention(q[8:9], k[s], v[s], return_lse=True) for s in (np.s_[:4], np.s_[4:9])]
    assert_close(attnd.merge(parts)[0], causal[8:9])
    assert_close(asyncio.run(attend_asynchronously()), causal[:5])
    with pytest.raises(attnd.InvalidArgument, match="heads"):
        client.attention(q[:1], k[:1, :3], v[:1, :3])

    # One token writes beta * k v^T into an empty state.
    token = q[:1], k[:1], v[:1], None, np.full((1, 4), 0.5, np.float32)
    out, state = client.gated_delta(*token)
    assert_close(state[0], 0.5 * np.einsum("hk,hv->hkv", k[0], v[0]))

    with client.cache(keep={2: 10}) as cache:
        assert_close(cache.attention(q[:1100], k[:1100], v[:1100], causal=True), causal[:1100])
        assert_array_equal(cache.gated_delta(*token, layer=1), out)
        cache.append(k[:70], v[:70], layer=2)
        with cache.fork() as branch:
            branch.truncate(100, layer=0)
            steps = ([x[1100:1101], x[100:101]] for x in (q, k, v))
            both = client.attention(*steps, caches=[cache, branch])
            assert_close(np.concatenate(both), causal[[1100, 100]])
        assert cache.length() == 1101
        np.savez(Path(folder) / "export.npz", **cache.export())

print(attnd.__file__)
