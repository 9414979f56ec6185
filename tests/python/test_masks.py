"""Masks: what they mean, and how little of them is sent."""

import itertools

import ml_dtypes
import numpy as np
import oracle
import pytest
import torch
from support import assert_close, assert_matches, assert_same, normal, qkv, random_mask, sequences

from attnd.v1 import attention_pb2

SCORES = (4, 8, 5, 43)


def padded_inputs():
    return normal(4, 8, 5, 16, dtype=np.float16), *qkv(4, 2, 43, 16, dtype=np.float16)[1:]


def last_request(sent):
    method, [message] = sent[-1]
    assert method == "Attention"
    return attention_pb2.AttentionRequest.FromString(message)


@pytest.mark.parametrize("dtype", [bool, np.float32])
@pytest.mark.parametrize(
    "shape",
    [*itertools.product(*((1, n) for n in SCORES)), (2, 4, 5, 43), (2, 5, 43), (5, 43), (43,), ()],
    ids=str,
)
def test_padded_masks_broadcast(client, shape, dtype):
    inputs, mask = padded_inputs(), random_mask(shape, dtype)
    out = client.attention(*inputs, layout="bhld", mask=mask)
    assert_close(out, oracle.padded_attention(*inputs, mask=mask)[0])


@pytest.mark.parametrize("dtype", [bool, np.float16, ml_dtypes.bfloat16, ">f4", np.float64])
def test_transposed_masks_of_any_dtype_work_with_lengths(client, dtype):
    inputs = padded_inputs()
    options = {
        "mask": random_mask(SCORES[::-1], dtype).T,
        "q_lens": [5, 1, 3, 0],
        "kv_lens": [43, 9, 17, 2],
        "max_bias": 8,
    }
    out = client.attention(*inputs, layout="bhld", **options)
    assert_close(out, oracle.padded_attention(*inputs, **options)[0])


def test_each_sequence_has_its_own_mask_or_none(client):
    q, k, v = sequences([3, 4, 5, 2], [9, 4, 17, 3])
    masks = [
        random_mask((3, 9), bool),
        None,
        torch.from_numpy(random_mask((2, 1, 17), np.float32)).bfloat16(),
        random_mask((4, 2, 3), np.float64),
    ]
    out, lse = client.attention(q, k, v, mask=masks, return_lse=True)
    for i, mask in enumerate(masks):
        assert_matches((out[i], lse[i]), oracle.attention(q[i], k[i], v[i], mask=mask))
    packed = client.attention(
        *map(np.concatenate, (q, k, v)), q_lens=[3, 4, 5, 2], kv_lens=[9, 4, 17, 3], mask=masks
    )
    assert_same(packed, np.concatenate(out))


def test_float64_masks_hide_keys_only_with_minus_infinity(client):
    v = np.arange(4, dtype=np.float32).reshape(4, 1, 1)
    lowest = np.finfo(np.float64).min
    mask = np.array([[lowest] * 4, [-np.inf] * 4, [lowest, -np.inf, 0, 0]])
    out = client.attention(np.zeros_like(v[:3]), v, v, mask=mask)
    assert out.ravel().tolist() == pytest.approx([1.5, 0, 2.5])


@pytest.mark.parametrize("expand", [np.broadcast_to, lambda x, to: torch.from_numpy(x).expand(to)])
def test_an_expanded_bool_mask_travels_as_the_bits_it_stores(spied, expand):
    client, sent = spied
    inputs, mask = padded_inputs(), random_mask((4, 1, 1, 43), bool)
    out = client.attention(*inputs, layout="bhld", mask=expand(mask, SCORES))
    assert last_request(sent).mask.shape == [4, 1, 1, 43]
    assert len(last_request(sent).mask.data) == 4 * 6
    assert_close(out, oracle.padded_attention(*inputs, mask=mask)[0])


def test_a_mask_repeated_in_a_list_travels_once(spied):
    client, sent = spied
    q, k, v = sequences([3, 2, 5], [9, 9, 9])
    mask = torch.from_numpy(normal(9)).expand(4, 1, 9)
    out = client.attention(q, k, v, mask=[mask, None, mask])
    assert last_request(sent).masks.indices == [0, -1, 0]
    assert len(last_request(sent).masks.data) == 9 * 4
    assert_close(out[2], oracle.attention(q[2], k[2], v[2], mask=mask)[0])


@pytest.mark.parametrize(("v_batch", "sent_batch"), [(1, 1), (4, 4)])
def test_expanded_keys_travel_once_if_the_values_are_expanded_too(spied, v_batch, sent_batch):
    client, sent = spied
    q, k, v = padded_inputs()
    k, v = np.broadcast_to(k[:1], k.shape), np.broadcast_to(v[:v_batch], v.shape)
    out = client.attention(q, k, v, layout="bhld", kv_lens=[1, 43, 7, 20])
    assert last_request(sent).k.shape == [sent_batch, 2, 43, 16]
    assert_close(out, oracle.padded_attention(q, k, v, kv_lens=[1, 43, 7, 20])[0])
