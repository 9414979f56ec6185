"""verify=True passes right results whose scores are too large for float32 to hold exactly."""

import numpy as np
import pytest
from support import DTYPES

LOWEST = np.finfo(np.float32).min
OFFSETS = [-100, -1e3, -1e4, -1e6, -3e7, -1e9, -1e30, LOWEST]
LENGTH, HEADS, PADDING = 24, 6, 5
SLOPES = 2.0 ** -np.linspace(0.3, 4, HEADS)


def normal(dtype, *shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def qkv(dtype, queries=LENGTH, keys=LENGTH, size=64):
    lengths = enumerate([queries, keys, keys])
    return [normal(dtype, length, HEADS, size, seed=seed) for seed, length in lengths]


def left_padded(offset):
    """A causal mask as Transformers adds it. The padding's own rows see only `offset`."""
    visible = np.tri(LENGTH, dtype=bool) & (np.arange(LENGTH) >= PADDING)
    return np.where(visible, 0, offset).astype(np.float32)


def assert_passes(call, *tensors, **options):
    check = call(*tensors, verify=True, return_report=True, **options)[-1].verification
    assert check.passed, (check, options)
    assert check.rows_checked == check.rows_total


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("offset", OFFSETS)
def test_attention_with_left_padding(client, dtype, offset):
    mask = left_padded(offset)
    for options in [{}, {"max_bias": 8}, {"softcap": 5}, {"sinks": [offset] * HEADS}]:
        assert_passes(client.attention, *qkv(dtype), mask=mask, return_lse=True, **options)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("offset", OFFSETS)
def test_softmax_with_left_padding(client, dtype, offset):
    x, mask = normal(dtype, HEADS, LENGTH, LENGTH), left_padded(offset)
    for options in [{}, {"axis": -2}, {"max_bias": 8}, {"sinks": [offset] * HEADS}]:
        assert_passes(client.softmax, x, mask=mask, **options)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("offset", [-1e4, -1e9, LOWEST])
def test_cached_steps_with_left_padding(cache, dtype, offset):
    q, k, v = qkv(dtype)
    for start, end in [(0, 3), (3, 4), (4, 20), (20, 21)]:
        step = (x[start:end] for x in (q, k, v))
        mask = left_padded(offset)[start:end, :end]
        assert_passes(cache.attention, *step, mask=mask, return_lse=True)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_large_positive_mask(client, dtype):
    assert_passes(client.attention, *qkv(dtype), mask=-left_padded(-1e5), return_lse=True)


@pytest.mark.parametrize("dtype", DTYPES)
def test_alibi_at_large_distances(client, dtype):
    tensors = qkv(dtype, queries=2, keys=8000, size=8)
    options = {"alibi_slopes": SLOPES, "return_lse": True}
    assert_passes(client.attention, *tensors, mask=np.arange(8000) < 30, **options)
    far = 10**6
    sinks = -SLOPES * (far - LENGTH)
    assert_passes(client.attention, *qkv(dtype, 4), q_offset=far, sinks=sinks, **options)
    distances = -np.arange(far, far + LENGTH, dtype=np.float32)
    assert_passes(client.attention, *qkv(dtype), mask=distances, max_bias=8, return_lse=True)


@pytest.mark.parametrize("size", [8, 128, 576])
@pytest.mark.parametrize("offset", [10, 100, 1e4])
def test_keys_that_share_one_large_channel(client, size, offset):
    q, k, v = qkv(np.float32, size=size)
    q[..., 0], k[..., 0] = 30, offset
    assert_passes(client.attention, q, k, v, return_lse=True)


@pytest.mark.parametrize("scale", [0.3, 1.1, 7, 300])
def test_large_scales(client, scale):
    assert_passes(client.attention, *qkv(np.float32, size=128), scale=scale, return_lse=True)
    assert_passes(client.softmax, normal(np.float32, 50, 100) + 1e4, scale=scale)


@pytest.mark.parametrize("layout", ["bhld", "blhd"])
def test_padded_batches_with_lse_and_rows_that_see_nothing(client, layout):
    q, k, v = (normal(np.float32, 2, LENGTH, LENGTH, 8, seed=seed) for seed in range(3))
    mask = np.stack([left_padded(-1e9), left_padded(-np.inf)])[:, None]
    lengths = {"q_lens": [LENGTH, 9], "kv_lens": [LENGTH, 9]}
    assert_passes(client.attention, q, k, v, layout=layout, mask=mask, return_lse=True, **lengths)
