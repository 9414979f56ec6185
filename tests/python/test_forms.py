"""The three batch forms, and every option in each."""

import numpy as np
import oracle
import pytest
from support import DTYPES, assert_close, assert_matches, assert_same, normal, pad, qkv, sequences

Q_LENS, KV_LENS = [3, 0, 17, 2], [9, 4, 17, 0]
OPTIONS = [
    {},
    {"causal": True},
    {"causal": True, "q_offset": 0},
    {"causal": True, "q_offset": -2},
    {"window": (2, 0)},
    {"window": (None, 1)},
    {"window": (0, None)},
    {"scale": 0.0},
    {"softcap": 0.5, "scale": -1.5},
    {"softcap": 0, "max_bias": 0},
    {"alibi_slopes": [0.5, 0.25, 0.0, 1.0]},
    {"sinks": [1.0, -np.inf, 0.0, -2.0]},
    {"causal": True, "window": (4, 3), "softcap": 2, "alibi_slopes": [0.1] * 4, "sinks": [0] * 4},
]


def as_list(client, q, k, v, **options):
    return client.attention(q, k, v, **options)


def as_packed(client, q, k, v, **options):
    results = client.attention(
        *map(np.concatenate, (q, k, v)), q_lens=Q_LENS, kv_lens=KV_LENS, **options
    )
    return [np.split(result, np.cumsum(Q_LENS)[:-1]) for result in results]


def as_padded(client, q, k, v, layout, **options):
    axes = (1, 2) if layout == "bhld" else (1, 1)
    tensors = [pad(x, length).swapaxes(*axes) for x, length in ((q, 18), (k, 20), (v, 20))]
    results = client.attention(*tensors, layout=layout, q_lens=Q_LENS, kv_lens=KV_LENS, **options)
    out, lse = (result.swapaxes(*axes) for result in results)
    padding = np.arange(18) >= np.array(Q_LENS)[:, None]
    assert (out[padding] == 0).all()
    assert (lse[padding] == -np.inf).all()
    return [[row[:n] for row, n in zip(result, Q_LENS, strict=True)] for result in (out, lse)]


@pytest.fixture(params=["list", "packed", "bhld", "blhd"])
def attend(request, client):
    """Attention over lists, sent in each form, as (out, lse) for each sequence."""
    form = request.param

    def attend(q, k, v, **options):
        if form in ("bhld", "blhd"):
            options["layout"] = form
        send = {"list": as_list, "packed": as_packed}.get(form, as_padded)
        return list(zip(*send(client, q, k, v, return_lse=True, **options), strict=True))

    return attend


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_options_match_the_oracle(attend, options):
    q, k, v = sequences(Q_LENS, KV_LENS)
    for results, *sequence in zip(attend(q, k, v, **options), q, k, v, strict=True):
        assert_matches(results, oracle.attention(*sequence, **options))


@pytest.mark.parametrize("dtype", DTYPES)
def test_out_has_the_dtype_of_q_and_lse_is_float32(attend, dtype):
    q, k, v = sequences(Q_LENS, KV_LENS, dtype)
    for (out, lse), *sequence in zip(attend(q, k, v), q, k, v, strict=True):
        assert (out.dtype, lse.dtype) == (dtype, np.float32)
        assert_close(out, oracle.attention(*sequence)[0])


def test_each_sequence_has_its_own_offset(attend):
    q, k, v = sequences(Q_LENS, KV_LENS)
    offsets = np.array([1, 0, -3, 5])
    answers = attend(q, k, v, causal=True, q_offset=offsets)
    for results, offset, *sequence in zip(answers, offsets, q, k, v, strict=True):
        assert_matches(results, oracle.attention(*sequence, causal=True, q_offset=offset))


def test_packed_tensors_without_lengths_are_one_sequence(client):
    [q], [k], [v] = sequences([5], [11])
    assert_close(client.attention(q, k, v), oracle.attention(q, k, v)[0])
    assert_close(client.attention(q, k, v, kv_lens=[4]), oracle.attention(q, k[:4], v[:4])[0])


def test_packed_kv_lens_default_to_q_lens_and_the_rest_is_padding(client):
    q, k, v = qkv(10, 2, 8)
    q[7:] = k[7:] = v[7:] = np.nan
    out, lse = client.attention(q, k, v, q_lens=[3, 4], return_lse=True)
    assert_close(out[3:7], oracle.attention(q[3:7], k[3:7], v[3:7])[0])
    assert (out[7:] == 0).all()
    assert (lse[7:] == -np.inf).all()


@pytest.mark.parametrize("kv_lens", [None, [2, 6, 0]])
@pytest.mark.parametrize("kv_batch", [1, 3])
def test_padded_rows_are_whole_by_default_and_may_share_keys(client, kv_batch, kv_lens):
    q, (_, k, v) = normal(3, 2, 4, 8), qkv(kv_batch, 2, 6, 8)
    results = client.attention(q, k, v, layout="bhld", kv_lens=kv_lens, return_lse=True)
    assert_matches(results, oracle.padded_attention(q, k, v, kv_lens=kv_lens))


def test_empty_lists_give_empty_lists(client):
    assert client.attention([], [], []) == []
    assert client.attention([], [], [], mask=[], sinks=[0, 0], return_lse=True) == ([], [])


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((0, 2, 8), {}),
        ((0, 2, 8), {"q_lens": [], "mask": [], "q_offset": []}),
        ((0, 2, 8), {"mask": np.ones((0, 0), bool)}),
        ((0, 2, 5, 8), {"layout": "bhld", "kv_lens": [], "mask": np.ones((0, 1, 1, 5), bool)}),
        ((3, 0, 2, 8), {"layout": "blhd"}),
    ],
)
def test_empty_tensors_give_empty_results(client, shape, options):
    out, lse = client.attention(*qkv(*shape), return_lse=True, **options)
    assert (out.shape, lse.shape) == (shape, shape[:-1])


def test_no_sequences_make_every_packed_row_padding(client):
    assert_same(client.attention(*qkv(5, 2, 8), q_lens=[]), np.zeros((5, 2, 8)))


@pytest.mark.parametrize("bound", [2**31 - 1, 2**31, 10**30, np.inf, np.float32(np.inf)])
def test_a_window_wider_than_any_sequence_hides_nothing(client, bound):
    q, k, v = qkv(6, 2, 8)
    assert_close(client.attention(q, k, v, window=(bound, bound)), oracle.attention(q, k, v)[0])


def test_the_lowest_float32_is_accepted_as_it_prints(client):
    q, k, v = qkv(6, 1, 8)
    assert_close(client.attention(q, k, v, sinks=[-3.4028235e38]), oracle.attention(q, k, v)[0])


def test_many_one_token_sequences_return_their_values(client):
    q, k, v = qkv(65536, 1, 8)
    assert_close(client.attention(q, k, v, q_lens=np.ones(65536, np.int64)), v)
