"""Caches as plain arrays, and back."""

from pathlib import Path

import ml_dtypes
import numpy as np
import oracle
import pytest
from relay import Hold, lose_request
from support import DTYPES, Server, assert_close, assert_same, delta_inputs, qkv, rows, tokens

import attnd

pytestmark = pytest.mark.usefixtures("leaves_no_cache")

# Written by the first release. It must open for good, so never write it anew.
VERSION_1 = Path(__file__).parent / "cache-version-1.npz"


def assert_same_export(exported, expected):
    assert set(exported) == set(expected)
    for key, array in expected.items():
        np.testing.assert_array_equal(exported[key], array, strict=True)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_cache_moves_between_servers_through_a_file(client, other_client, tmp_path, dtype):
    inputs, recurrent = tokens(101, dtype), delta_inputs(6, dtype=dtype)
    with client.cache(keep={4: 10, 5: 10, 9: 3}) as cache:
        for layer in (0, 4, 5, 6):
            cache.append(*rows(inputs[1:], 0, 100), layer=layer)
        cache.truncate(50, layer=5)
        cache.truncate(0, layer=6)
        cache.gated_delta(*rows(recurrent, 0, 5), layer=1)
        np.savez(tmp_path / "cache.npz", **cache.export(), callers_own=np.arange(3))

        with np.load(tmp_path / "cache.npz") as file, other_client.cache(file) as moved:
            assert (moved.info().layers, moved.info().keep) == (
                cache.info().layers,
                cache.info().keep,
            )
            assert_same_export(moved.export(), cache.export())
            for step in (
                lambda c: c.attention(*rows(inputs, 100, 101)),
                lambda c: c.attention(*rows(inputs, 100, 101), layer=4, window=(10, 0)),
                lambda c: c.gated_delta(*rows(recurrent, 5, 6), layer=1),
            ):
                assert_same(step(moved), step(cache))


def test_an_empty_cache_moves(client, cache):
    with client.cache(cache.export()) as copy:
        assert copy.info() == cache.info()


def test_version_1_opens_and_gives_the_same_arrays_back(client):
    with np.load(VERSION_1) as file, client.cache(file) as cache:
        layers = cache.info().layers
        assert cache.info().keep == {2: 2}
        assert [(n, x.length, x.first_kept, x.dtype.name) for n, x in layers.items()] == [
            (0, 3, 0, "float16"),
            (1, 7, 0, "float32"),
            (2, 5, 3, "bfloat16"),
        ]
        # Zero queries weigh all keys alike, and each value is its position.
        assert cache.attention(np.zeros((1, 1, 2), np.float16)).item() == 1
        q = np.zeros((1, 1, 2), ml_dtypes.bfloat16)
        assert cache.attention(q, layer=2, window=(1, 0)).item() == 3.5
        added = {"version": np.int64(2), "key_bits": np.int64(0), "value_bits": np.int64(0)}
        assert_same_export(cache.export(), dict(file) | added)
        # The state is the column (3, 4), which a zero key leaves as it is.
        q, k, v = (np.array([[x]], np.float32) for x in ([1, 10], [0, 0], [0]))
        assert cache.gated_delta(q, k, v, None, None, layer=1, scale=1).item() == 43


def test_keep_replaces_that_of_the_export(client):
    with np.load(VERSION_1) as file, client.cache(file, keep={0: 1}) as cache:
        info = cache.info()
    assert (info.keep, info.layers[0].first_kept, info.layers[2].first_kept) == ({0: 1}, 2, 3)


def test_a_cache_may_be_larger_than_any_request_or_reply():
    q, k, v = tokens(3000)
    limits = ["--max-request-bytes", "50000", "--max-reply-bytes", "30000"]
    with Server(*limits) as server, attnd.Client(server.address) as client:
        with client.cache() as cache:
            for start in range(0, 3000, 250):
                cache.append(*rows([k, v], start, start + 250))
            exported = cache.export()
        assert_same(exported["k.0"], k)
        with client.cache(exported) as copy:
            assert_close(copy.attention(q[:2]), oracle.attention(q[:2], k, v)[0])


def test_the_pieces_under_way_leave_a_small_server_room():
    _, k, v = qkv(6000, 4, 128)
    with Server("--max-in-flight-bytes", "16MiB") as server, attnd.Client(server.address) as client:
        index = {"version": 1, "keep": np.zeros((0, 2), int), "layers": [0], "lengths": [6000]}
        given = index | {"first_kept": [0], "k.0": k, "v.0": v}
        with client.cache({key: np.asarray(x) for key, x in given.items()}) as cache:
            assert np.array_equal(cache.export()["v.0"], v)


def test_a_cache_may_be_larger_than_any_message(cache, other_client):
    _, k, v = qkv(9001, 8, 128)
    cache.append(k, v)
    with other_client.cache(cache.export()) as moved:
        exported = moved.export()
    assert np.array_equal(exported["k.0"], k)
    assert np.array_equal(exported["v.0"], v)


def test_an_export_is_of_one_moment(relay):
    _, k, v = tokens(5)
    with relay.client.cache() as cache:
        for layer in range(2):
            cache.append(k, v, layer=layer)
        expected = cache.export()

        def change_meanwhile(forward, context):
            cache.truncate(2)
            cache.append(-k, -v, layer=1)
            return forward()

        relay.fail("Steps", change_meanwhile)
        assert_same_export(cache.export(), expected)
        assert cache.length(1) == 7


def test_a_failed_export_leaves_no_fork(relay):
    with relay.client.cache() as cache:
        relay.fail("Info", lose_request)
        with pytest.raises(attnd.Unavailable):
            cache.export()


def test_an_import_that_runs_out_of_time_leaves_no_cache(relay):
    relay.fail("Steps", None, Hold())
    with np.load(VERSION_1) as file, pytest.raises(attnd.DeadlineExceeded):
        relay.client.cache(file, timeout=1)


MALFORMED = [
    ({"version": np.array(3)}, "version 3.*reads versions 1 to 2; upgrade"),
    ({"version": None}, 'no "version"'),
    ({"version": np.array(1.0)}, "version.* is float64"),
    ({"layers": np.array([0, 2, 2])}, "repeats"),
    ({"lengths": np.array([3, 7])}, r"lengths.*\[2\].*shape \[3\]"),
    ({"first_kept": np.array([0, 0, -1])}, r"first_kept.*\[2\] is -1"),
    ({"first_kept": np.array([0, 0, 6])}, r"k\.2.*5 - 6"),
    ({"keep": np.array([2, 2])}, r"keep.*shape \[n, 2\]"),
    ({"v.2": None}, r'no "v\.2"'),
    ({"k.2": np.zeros((2, 1, 2))}, r"k\.2.* is float64"),
    ({"k.2": [1, 2]}, r"k\.2.* is a list"),
    ({"v.2": np.zeros((2, 3, 1), np.uint16)}, r"\[2, 3, 1\]"),
    ({"state.1": np.zeros((1, 1, 2, 1), np.float32)}, r"state\.1.*\[heads,"),
    ({"state.0": np.zeros((1, 2, 1), np.float32)}, "both"),
]


@pytest.mark.parametrize(("change", "message"), MALFORMED, ids=[x[1] for x in MALFORMED])
def test_a_malformed_export_is_refused(client, change, message):
    with np.load(VERSION_1) as file:
        exported = {key: x for key, x in (dict(file) | change).items() if x is not None}
    with pytest.raises(attnd.InvalidArgument, match=message):
        client.cache(exported)


def test_what_is_not_an_open_export_is_refused(client):
    with pytest.raises(attnd.InvalidArgument, match=r"np\.load"):
        client.cache(VERSION_1)
    with np.load(VERSION_1) as file:
        pass
    with pytest.raises(attnd.InvalidArgument, match="closed"):
        client.cache(file)


def test_the_cpp_clients_export_opens_and_can_be_made(client):
    """cache_export_test.cc shows that the C++ client reads and writes these very bytes."""
    message = VERSION_1.with_suffix(".binpb").read_bytes()
    with np.load(VERSION_1) as file, client.cache(message) as cache, client.cache(file) as same:
        assert attnd.serialize_export(file) == message
        assert_same_export(cache.export(), same.export())


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda message: message[:-9], "no whole CacheExport"),
        (lambda message: VERSION_1.read_bytes(), "no whole CacheExport"),
        (lambda message: b"", "version 0"),
        (lambda message: message + b"\x08\x03", "version 3.*upgrade"),
        (lambda message: message + b"\x22\x00", "no whole CacheExport"),
    ],
)
def test_bytes_that_are_no_export_are_refused(client, spoil, words):
    with pytest.raises(attnd.InvalidArgument, match=words):
        client.cache(spoil(VERSION_1.with_suffix(".binpb").read_bytes()))
