import numpy as np
import pytest
from support import DTYPES, assert_close, normal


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
