"""attnd.merge."""

import ml_dtypes
import numpy as np
import oracle
import pytest
import torch
from support import assert_matches, assert_same, normal, qkv, sequences, tokens

import attnd

OUT, LSE = normal(3, 2, 4), normal(3, 2)


def floats(*values):
    return np.array(values, np.float32)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_parts_merge_to_attention_over_all_keys(client, dtype):
    (q, k, v), sinks = tokens(50, dtype), normal(4)
    parts = [
        client.attention(q, k[keys], v[keys], return_lse=True, sinks=own_sinks)
        for keys, own_sinks in [(slice(7), None), (slice(0), None), (slice(7, 50), sinks)]
    ]
    out, lse = attnd.merge(parts)
    assert (out.dtype, lse.dtype) == (dtype, np.float32)
    assert_matches((out, lse), oracle.attention(q, k, v, sinks=sinks))


def test_lists_merge_item_by_item(client):
    q, k, v = sequences([2, 0, 5], [6, 4, 9])
    parts = (
        client.attention(q, [x[keys] for x in k], [x[keys] for x in v], return_lse=True)
        for keys in (slice(3), slice(3, None))
    )
    for i, results in enumerate(zip(*attnd.merge(parts), strict=True)):
        assert_matches(results, oracle.attention(q[i], k[i], v[i]))
    assert attnd.merge([([], [])]) == ([], [])


def test_padded_pytorch_tensors_keep_their_kind_and_padding(client):
    q, k, v = (torch.from_numpy(x).bfloat16() for x in qkv(2, 3, 8, 16))
    options = {"layout": "bhld", "q_lens": [8, 5], "kv_lens": [4, 4], "return_lse": True}
    out, lse = attnd.merge(
        [client.attention(q, k[:, :, s:], v[:, :, s:], **options) for s in (0, 4)]
    )
    assert (out.dtype, lse.dtype) == (torch.bfloat16, torch.float32)
    assert_matches((out, lse), oracle.padded_attention(q, k, v, q_lens=[8, 5]))


def test_other_dlpack_tensors_come_back_as_their_librarys():
    class Foreign:
        def __init__(self, array):
            self.array = array
            self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

        def __array_namespace__(self):
            return Foreign

        @staticmethod
        def from_dlpack(source):
            return Foreign(np.from_dlpack(source))

    out, lse = attnd.merge([(Foreign(OUT), Foreign(LSE))])
    assert_same(out.array, OUT)
    assert_same(lse.array, LSE)


def test_weights_follow_lse_at_any_magnitude():
    lse = floats(0, 1e4, -3e38, -np.inf, -np.inf)
    with np.errstate(all="raise"):
        out, merged = attnd.merge(
            [
                (floats(1, 1, 1, np.nan, np.nan)[:, None], lse),
                (floats(5, 5, 5, 5, np.nan)[:, None], floats(np.log(3), 0, -3e38, 2, -np.inf)),
            ]
        )
    assert out[:, 0].tolist() == pytest.approx([4, 1, 3, 5, 0])
    assert merged.tolist() == pytest.approx([np.log(4), 1e4, -3e38, 2, -np.inf])


def test_sums_are_float32():
    # In float16, the sum would stop growing at 2048.
    out, _ = attnd.merge(
        [(np.ones(1, np.float16), np.zeros((), np.float16))] * 2100
        + [(np.zeros(1, np.float16), np.log(np.float32(2100)))]
    )
    assert out.tolist() == [0.5]


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ([], "parts is empty"),
        (OUT, "parts is a ndarray"),
        ((OUT, LSE), r"parts\[0\] is not a pair.*return_lse"),
        ([(OUT, LSE), (OUT, LSE.T)], r"parts\[1\]'s lse has shape \[2, 3\].*\[3, 2, 4\]"),
        ([(OUT, LSE), (OUT[:1], LSE[:1])], r"parts\[1\]'s out is float32 \[1, 2, 4\]"),
        ([(OUT, LSE), (OUT.astype(np.float16), LSE)], r"parts\[1\]'s out is float16"),
        ([(OUT.astype(np.float64), LSE)], "out is float64"),
        ([(OUT, None)], "lse is a NoneType"),
        ([([OUT], [LSE]), (OUT, LSE)], r"is a list, but parts\[1\]'s out is not"),
        ([([OUT], [LSE]), ([OUT] * 2, [LSE] * 2)], "has 2 sequences"),
    ],
)
def test_the_cause_of_a_refusal_is_named(parts, message):
    with pytest.raises(attnd.InvalidArgument, match=message):
        attnd.merge(parts)


@pytest.mark.parametrize("junk", [0, np.nan, np.inf])
def test_an_lse_of_plus_infinity_marks_an_empty_row(junk):
    real = np.array([[3], [junk]], np.float32), np.array([2, np.inf], np.float32)
    empty = np.full((2, 1), junk, np.float32), np.full(2, np.inf, np.float32)
    for parts in [real, empty], [empty, real]:
        out, lse = attnd.merge(parts)
        assert (out.tolist(), lse.tolist()) == ([[3], [0]], [2, -np.inf])
