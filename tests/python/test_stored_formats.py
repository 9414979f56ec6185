"""8-bit and latent caches, as the Python client offers them."""

from functools import partial

import ml_dtypes
import numpy as np
import oracle
import pytest
from support import assert_close, assert_same, delta_inputs, qkv, tokens
from test_export import assert_same_export

import attnd
from attnd.v1 import cache_pb2

pytestmark = pytest.mark.usefixtures("leaves_no_cache")
Q, K, V = tokens(70)


@pytest.mark.parametrize("bits", [(8, None), (None, 8), (8, 8)])
def test_8_bits_are_close_and_move_without_being_coded_again(client, other_client, tmp_path, bits):
    q, k, v = qkv(70, 2, 130, dtype=ml_dtypes.bfloat16)
    with client.cache(key_bits=bits[0], value_bits=bits[1]) as cache:
        out = cache.attention(q, k, v[..., :20])
        cache.append(k, value_size=7, layer=1)
        cache.gated_delta(*delta_inputs(2), layer=2)
        assert (cache.info().key_bits, cache.info().value_bits) == bits
        assert 0 < oracle.relative_error(out, client.attention(q, k, v[..., :20])) < 0.03

        exported = cache.export()
        widths = [exported[key].shape[-1] for key in ("k.0", "v.0", "k.1")]
        assert widths == [144 if bits[0] else 130, 28 if bits[1] else 20, widths[0]]
        np.savez(tmp_path / "cache.npz", **exported)
        for form in np.load(tmp_path / "cache.npz"), attnd.serialize_export(exported):
            with other_client.cache(form) as moved:
                assert_same_export(moved.export(), exported)
                for layer in 0, 1:
                    assert_same(moved.attention(q, layer=layer), cache.attention(q, layer=layer))


def test_an_import_may_code_floats(client, cache):
    cache.append(K, V)
    with client.cache(cache.export(), key_bits=8) as coded, client.cache(key_bits=8) as direct:
        direct.append(K, V)
        assert_same_export(coded.export(), direct.export())


def test_a_prefix_that_matches_nothing_has_the_bits_asked_for(client):
    cache, _ = client.open_prefix([1], model="none", value_bits=8)
    with cache:
        assert (cache.info().key_bits, cache.info().value_bits) == (None, 8)


@pytest.mark.parametrize("bits", [0, 4, 16, True, "8"])
def test_other_bits_are_refused(client, bits):
    with pytest.raises(attnd.InvalidArgument, match=r"value_bits.*8, or None"):
        client.cache(value_bits=bits)


def test_a_server_that_ignores_the_bits_is_found_out(relay):
    def ignore(forward, context):
        info = cache_pb2.CacheInfo.FromString(forward()[0])
        info.key_bits = 0
        return [info.SerializeToString()]

    relay.fail("OpenCache", ignore)
    with pytest.raises(attnd.FailedPrecondition, match="upgrade"):
        relay.client.cache(key_bits=8)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"k_coded.0": None}, r'no "k_coded\.0"'),
        ({"k_coded.0": np.array([4, 16])}, "a float's DType"),
        ({"k_coded.0": np.array([1, 40])}, "the size in k_coded, 40"),
        ({"key_bits": np.array(0)}, "not opened with key_bits of 8"),
        ({"key_bits": np.array(4)}, "key_bits is 4"),
        ({"version": np.array(1)}, r"k\.0.* is uint8"),
    ],
)
def test_codes_that_are_described_wrongly_are_refused(client, change, message):
    with client.cache(key_bits=8) as cache:
        cache.append(K, V)
        exported = {key: x for key, x in (cache.export() | change).items() if x is not None}
    with pytest.raises(attnd.InvalidArgument, match=message):
        client.cache(exported)


def test_latent_values_are_the_start_of_each_key(client, other_client, cache):
    q, k, _ = tokens(600)
    expected = oracle.attention(q[:2], k, k[..., :5])[0]
    assert_close(client.attention(q[:2], k, value_size=5), expected)
    assert client.attention([], [], value_size=5) == []
    with attnd.ShardedCache([client, other_client]) as sharded:
        for each in cache, sharded:
            each.append(k[:400], value_size=5)
            assert_close(each.attention(q[:2], k[400:], value_size=5), expected)
            assert_close(each.attention(q[:2]), expected)
    assert (cache.info().layers[0].latent, "v.0" in cache.export()) == (True, False)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"v": V, "value_size": 8}, "leave v out"),
        ({"value_size": 17}, "at most k's head size, 16"),
        ({"value_size": 0}, "value_size is 0"),
        ({}, "v is None"),
    ],
)
def test_values_are_given_in_one_way(client, cache, values, message):
    for call in partial(client.attention, Q), partial(cache.attention, Q), cache.append:
        with pytest.raises(attnd.InvalidArgument, match=message):
            call(K, **values)
