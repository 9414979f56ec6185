"""Requests and replies past gRPC's default message limit, with default settings."""

import numpy as np
import oracle
import pytest
from support import assert_close, assert_matches, normal, qkv, sequences


@pytest.mark.parametrize("megabytes", [5, 200])
def test_large_requests_and_replies_arrive_whole(client, megabytes):
    # A stride that divides no chunk size, so that a chunk out of place would show.
    period = normal(1009, 1, 250)
    q = np.tile(period, (megabytes, 1, 1))
    _, k, v = qkv(3, 1, 250)
    out = client.attention(q, k, v).reshape(megabytes, 1009, 1, 250)
    assert out.flags.writeable
    assert_close(out[0], oracle.attention(period, k, v)[0])
    assert all(np.allclose(repeat, out[0], rtol=0, atol=1e-5) for repeat in out)


def test_a_small_request_may_have_a_large_reply(client):
    q, k, v = normal(4000, 1, 1), normal(2, 1, 1), normal(2, 1, 500)
    assert_matches(client.attention(q, k, v, return_lse=True), oracle.attention(q, k, v))


@pytest.mark.parametrize("dtype", [bool, np.float64])
def test_large_strided_tensors_and_masks_are_chunked(spied, dtype):
    client, sent = spied
    q, k, v = (x.swapaxes(1, 2) for x in qkv(1, 1101, 2, 128))
    mask = (normal(1101, 1101).T > 0).astype(dtype)
    results = client.attention(q, k, v, layout="bhld", mask=mask, return_lse=True)
    assert [method for method, _ in sent] == ["Chunked"]
    assert_matches(results, oracle.padded_attention(q, k, v, mask=mask))


def test_a_long_row_of_mask_bits_is_cut_between_bytes(client, monkeypatch):
    monkeypatch.setattr("attnd._tensors._payload.BLOCK_BYTES", (1 << 20) - 4096)
    keys = 2**20 + 11
    k = np.zeros((keys, 1, 1), np.float32)
    v = np.arange(keys, dtype=np.float32).reshape(k.shape)
    out = client.attention(k[:1], k, v, mask=np.arange(keys) == keys - 2)
    assert out.item() == pytest.approx(keys - 2, abs=0.25)


def test_many_sequences_and_their_masks_share_chunks(client):
    kv_lens = list(range(100, 300))
    q, k, v = sequences([3] * 200, kv_lens)
    masks = [normal(3, n) > 0 if n % 3 else normal(n) for n in kv_lens]
    out = client.attention(q, k, v, mask=masks)
    for i in range(0, 200, 7):
        assert_close(out[i], oracle.attention(q[i], k[i], v[i], mask=masks[i])[0])
