"""Keeping only some of a cache's tokens, from the Python client."""

import asyncio
from functools import partial

import numpy as np
import pytest
from relay import lose_reply
from support import assert_same, delta_inputs, sequences, tokens

import attnd
from attnd._caches import _cache_calls

pytestmark = pytest.mark.usefixtures("leaves_no_cache")
_, K, V = tokens(70)


def test_select_keeps_a_branch_in_every_layer_and_sends_no_tensor(relay):
    kept = [*range(60), 61, 64, 69]
    with relay.client.cache() as cache:
        for layer in 0, 3:
            cache.append(K + layer, V, layer=layer)
        relay.fail("Steps", lose_reply)
        cache.select(60, np.array(kept[60:]))
        assert relay.calls[-1].ByteSize() < 100
        exported = cache.export()
    for layer in 0, 3:
        assert_same(exported[f"k.{layer}"], K[kept] + layer)
        assert_same(exported[f"v.{layer}"], V[kept])


@pytest.mark.parametrize(
    ("start", "positions", "error"),
    [
        (-1, [], attnd.InvalidArgument),
        (60, [0, 1], attnd.InvalidArgument),
        (60, [62, 61], attnd.InvalidArgument),
        (60, 61, attnd.InvalidArgument),
        (60, [70], attnd.FailedPrecondition),
    ],
)
def test_a_bad_selection_changes_nothing(server, start, positions, error):
    async def select():
        async with attnd.aio.Client(server.address) as client, client.cache() as cache:
            await cache.append(K, V)
            with pytest.raises(error):
                await cache.select(start, positions)
            assert await cache.length() == 70

    asyncio.run(select())


def test_one_call_crops_layers_of_many_caches_to_their_own_lengths(relay):
    with relay.client.cache() as a, relay.client.cache() as b:
        for layer in range(3):
            relay.client.attention(*sequences([1, 1], [9, 9]), caches=[a, b], layer=layer)
        a.gated_delta(*delta_inputs(9), layer=3)
        relay.steps.clear()
        a._run(
            partial(_cache_calls.crop, handles=[a._handle, b._handle], lengths={2: 4, 0: 7}), None
        )
        assert [cache.length(i) for cache in (a, b) for i in range(4)] == [7, 9, 4, 9, 7, 9, 4, 0]
    assert relay.steps == ["truncate_cache"]
