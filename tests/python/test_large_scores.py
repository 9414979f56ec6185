import numpy as np
import pytest
from support import DTYPES, assert_close, normal, qkv


@pytest.mark.parametrize("scale", [1e7, 1e8, 1e9, 1e12, 1e30])
@pytest.mark.parametrize("queries", [1, 100, 700])
@pytest.mark.parametrize("dtype", DTYPES)
def test_huge_scores_pick_the_best_key(client, dtype, queries, scale):
    # A score is one exact product, and no two keys are alike. The best comes late for some queries.
    q, k = np.zeros((queries, 2, 64), dtype), np.zeros((256, 2, 64), dtype)
    q[..., 0] = normal(queries, 2)
    k[..., 0] = np.random.default_rng(0).permutation(np.arange(-128, 128))[:, None]
    v = normal(256, 2, 64, dtype=dtype)
    best = (q[:, None, :, 0].astype(float) * k[..., 0].astype(float)).argmax(1)
    assert_close(client.attention(q, k, v, scale=scale), v[best, np.arange(2)])


@pytest.mark.parametrize("rise", [5, 9, 30, 200])
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_late_rise_in_some_rows_scores_changes_no_bit_of_the_others(client, dtype, rise):
    q, k, v = qkv(1200, 2, 128, dtype=dtype)
    q = q[:300]
    q[..., 0], k[..., 0] = 0, 0
    level = client.attention(q, k, v, scale=1 / 8)
    q[::7, :, 0] = 8
    k[500:, :, 0], k[900, :, 0] = rise, 2 * rise
    risen = client.attention(q, k, v, scale=1 / 8)
    others = np.arange(300) % 7 != 0
    assert risen[others].tobytes() == level[others].tobytes()
    assert_close(risen[::7], attend(q[::7], k, v, 0, scale=1 / 8))


@pytest.mark.parametrize("scale", [1, 30, 1000])
@pytest.mark.parametrize("queries", [1, 200])
@pytest.mark.parametrize("dtype", DTYPES)
def test_verify_passes_large_scores_on_8_bit_keys(client, dtype, queries, scale):
    q, k, v = qkv(300, 4, 128, dtype=dtype)
    q[..., 3], k[..., 70] = 20, -20
    with client.cache(key_bits=8, value_bits=8) as cache:
        cache.append(k, v)
        _, report = cache.attention(q[:queries], scale=scale, verify=True, return_report=True)
    assert report.verification.passed


def attend(q, k, v, mask, scale):
    scores = np.einsum("qhd,khd->hqk", q.astype(float), k.astype(float)) * scale + mask
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), v.astype(float))


@pytest.mark.parametrize("dtype", DTYPES)
class TestFaintTiles:
    """A GPU skips tiles that a large finite mask covers, but only where that changes nothing."""

    LENGTH = 1536

    def inputs(self, dtype):
        q, k, v = qkv(self.LENGTH, 1, 64, dtype=dtype)
        mask = np.triu(np.full((self.LENGTH, self.LENGTH), -60000, np.float32), 1).astype(dtype)
        return q, k, v, mask

    def test_they_weigh_nothing(self, client, dtype):
        q, k, v, mask = self.inputs(dtype)
        out = client.attention(q, k, v, mask=mask)
        assert_close(out, attend(q, k, v, mask.astype(float), 1 / 8))
        # One huge query spoils the proof, so that the other rows are computed in full.
        q[-1] *= 3000
        assert client.attention(q, k, v, mask=mask)[:-1].tobytes() == out[:-1].tobytes()

    def test_a_huge_score_outweighs_the_mask(self, client, dtype):
        q, k, v, mask = self.inputs(dtype)
        q[0], k[-1] = 128, 128
        assert_close(client.attention(q, k, v, mask=mask)[0], v[-1])

    @pytest.mark.parametrize("spoilt", [1, 2])
    def test_a_nan_under_the_mask_is_not_hidden(self, client, dtype, spoilt):
        *tensors, mask = self.inputs(dtype)
        tensors[spoilt][-1] = np.nan
        assert np.isnan(client.attention(*tensors, mask=mask).astype(np.float32)).all()

    def test_a_row_that_is_all_faint_sees_every_key(self, client, dtype):
        q, k, v, mask = self.inputs(dtype)
        q[5], mask[5] = 0, -60000
        assert_close(client.attention(q, k, v, mask=mask)[5], v.astype(float).mean(0))
