"""Softmax and attention against ggml's soft_max_ext and flash_attn_ext, on seeded random shapes."""

import os

import numpy as np
import pytest
from ggml import Ggml
from outside import absent, assert_agree, draw_length, draw_mask, draw_qkv

SEEDS = range(12)


@pytest.fixture(scope="module")
def ggml():
    if "ATTND_GGML_LIBRARY" not in os.environ:
        absent("ATTND_GGML_LIBRARY does not give the path of libggml-cpu.so")
    return Ggml(os.environ["ATTND_GGML_LIBRARY"])


def draw_options(rng, names, shape, mask_dtype):
    """For scores of `shape`. A mask's batch and head axes are any divisors of theirs."""
    divisors = [rng.choice([d for d in range(1, n + 1) if n % d == 0]) for n in shape[:2]]
    options = {
        "mask": draw_mask(rng, (*divisors, *shape[2:]), mask_dtype),
        "max_bias": rng.uniform(1, 8),
        "softcap": rng.uniform(0.5, 5),
        "sinks": 2 * rng.standard_normal(shape[1], np.float32),
    }
    return {name: options[name] for name in names.split("+") if name != "plain"}


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    "names", ["plain", "mask", "mask+max_bias", "sinks", "mask+max_bias+sinks"]
)
def test_soft_max_ext(client, ggml, names, seed):
    rng = np.random.default_rng([seed, *names.encode()])
    shape = (
        rng.integers(1, 7),
        rng.integers(1, 13),
        draw_length(rng, 20),
        1 + draw_length(rng, 3000),
    )
    x = rng.standard_normal(shape, np.float32)
    options = draw_options(rng, names, shape, np.float16 if seed % 2 else np.float32)
    options["scale"] = rng.uniform(0.1, 2)
    assert_agree(client.softmax(x, **options), ggml.soft_max_ext(x, **options), options.get("mask"))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    "names",
    ["plain", "mask", "mask+max_bias", "softcap", "sinks", "mask+max_bias+softcap+sinks"],
)
def test_flash_attn_ext(client, ggml, names, seed):
    rng = np.random.default_rng([seed, *names.encode()])
    # With float16 values, ggml would sum in float16. It takes no other dtype of mask.
    q, k, v = draw_qkv(rng)
    options = draw_options(rng, names, (*q.shape[:3], k.shape[2]), np.float16)
    options["scale"] = rng.uniform(0.5, 1.5) * q.shape[3] ** -0.5
    out = client.attention(q, k, v, layout="bhld", **options)
    assert_agree(out, ggml.flash_attn_ext(q, k, v, **options).swapaxes(1, 2), options.get("mask"))
