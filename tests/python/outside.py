"""What the comparisons with other libraries share."""

import importlib
import os

import numpy as np
import pytest
from support import assert_close


def absent(reason):
    """Skips the tests of a library that is not here, unless they have been asked for."""
    if os.environ.get("REQUIRE_ORACLES") == "1":
        pytest.fail(f"REQUIRE_ORACLES is 1, but {reason}", pytrace=False)
    pytest.skip(reason, allow_module_level=True)


def require(module):
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        return absent(f"{module} cannot be imported: {error}")


def draw_length(rng, longest=300):
    """As often short as long, so that both decoding and several tiles come up."""
    return int(np.exp(rng.uniform(0, np.log(longest))))


def draw_qkv(rng):
    """[B, H, L, D] in float32. Heads are often grouped, and v often has a size of its own."""
    batch, kv_heads, group = rng.integers(1, 5), rng.integers(1, 4), rng.choice([1, 2, 4])
    q_len, kv_len = draw_length(rng), 1 + draw_length(rng)
    size, other_size = rng.choice([3, 8, 40, 64, 80, 128], 2)
    shapes = (
        (batch, kv_heads * group, q_len, size),
        (batch, kv_heads, kv_len, size),
        (batch, kv_heads, kv_len, rng.choice([size, other_size])),
    )
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


def draw_mask(rng, shape, dtype):
    """Hides about a third of the keys and a tenth of the rows, but never the first key of all."""
    visible = (rng.random(shape) > 0.3) & (rng.random((*shape[:-1], 1)) > 0.1)
    visible.flat[0] = True
    if dtype is bool:
        return visible
    return np.where(visible, rng.standard_normal(shape), -np.inf).astype(dtype)


def rows_with_a_key(mask, shape):
    """For results whose leading axes are `shape`, [B, H, Lq]. Mask axes that fall short repeat."""
    if mask is None:
        return np.ones(shape, bool)
    rows = (mask if mask.dtype == bool else mask != -np.inf).any(-1)
    rows = rows[(None,) * (3 - rows.ndim)]
    return np.tile(rows, np.floor_divide(shape, rows.shape))


def assert_agree(out, reference, mask):
    """Libraries differ on rows with no visible key, so there `out` is held to our own 0."""
    assert out.shape == reference.shape
    rows = rows_with_a_key(mask, out.shape[:3])
    assert rows.any()
    assert_close(out[rows], reference[rows])
    assert not out[~rows].any()
