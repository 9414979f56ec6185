"""The C++ float64 reference, which judges every other kernel, against PyTorch in float64."""

import os
import random
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]
sys.path[:0] = [str(ROOT / "bench"), str(ROOT / "tests" / "python")]

import oracle  # noqa: E402
from attention_problem import Packed, Problem  # noqa: E402
from library import Kernels  # noqa: E402

CPU = torch.device("cpu")
FLOATS = [torch.float32, torch.float16, torch.bfloat16]


@pytest.fixture(scope="module")
def reference():
    kernels = Kernels(Path(os.environ["ATTND_BENCH_LIBRARY"]), CPU)

    def attend(q, k, v, mask=None, **options):
        mask = None if mask is None else mask[None]
        packed = Packed(Problem(q, k, v, [len(q)], [len(k)], mask, **options), CPU)
        rows = [
            kernels.reference_row(packed.batch, 0, query, head)
            for query in range(len(q))
            for head in range(q.shape[1])
        ]
        out = torch.stack([out for out, _ in rows]).unflatten(0, q.shape[:2])
        return out, torch.tensor([lse for _, lse in rows], dtype=torch.float64).view(q.shape[:2])

    return attend


def draw_tensors(draw):
    kv_heads, group = draw.randint(1, 3), draw.randint(1, 3)
    q_len, kv_len, key_size, value_size = (draw.randint(1, 20) for _ in range(4))
    dtype = draw.choice(FLOATS)
    torch.manual_seed(draw.getrandbits(32))
    return (
        torch.randn(q_len, kv_heads * group, key_size).to(dtype),
        torch.randn(kv_len, kv_heads, key_size).to(dtype),
        torch.randn(kv_len, kv_heads, value_size).to(dtype),
    )


def draw_mask(draw, q, k):
    shape = [draw.choice([1, full]) for full in (q.shape[1], len(q), len(k))]
    visible = torch.rand(shape) < 0.7
    if draw.random() < 0.5:
        return visible
    return torch.randn(shape).masked_fill(~visible, -torch.inf).to(draw.choice(FLOATS))


@pytest.mark.parametrize("seed", range(30))
def test_agrees_with_scaled_dot_product_attention(reference, seed):
    draw = random.Random(seed)
    q, k, v = draw_tensors(draw)
    causal = seed % 3 == 0
    mask = draw_mask(draw, q, k) if seed % 3 == 1 else None
    expected = torch.nn.functional.scaled_dot_product_attention(
        *(x.double().transpose(0, 1) for x in (q, k, v)),
        attn_mask=None if mask is None else oracle.exact(mask),
        is_causal=causal,
        scale=0.375,
        enable_gqa=True,
    )
    out, _ = reference(q, k, v, mask, causal=causal, q_offset=0, scale=0.375)
    torch.testing.assert_close(out, expected.transpose(0, 1), rtol=0, atol=1e-12)


@pytest.mark.parametrize("seed", range(100))
def test_every_option_agrees_with_the_formulas_in_pytorch(reference, seed):
    draw = random.Random(seed)
    q, k, v = draw_tensors(draw)
    candidates = {
        "mask": draw_mask(draw, q, k),
        "causal": True,
        "q_offset": draw.randint(-5, 20),
        "window": (draw.choice([None, 0, 4]), draw.choice([None, 0, 3])),
        "softcap": draw.choice([0.5, 30.0]),
        "alibi_slopes": torch.rand(q.shape[1]),
        "max_bias": 8.0,
        "sinks": torch.randn(q.shape[1]),
    }
    options = {name: value for name, value in candidates.items() if draw.random() < 0.5}
    # Exact in float32, which is how the kernels take it.
    options["scale"] = draw.randint(-2, 8) / 8
    torch.testing.assert_close(
        reference(q, k, v, **options), oracle.attention(q, k, v, **options), rtol=0, atol=1e-12
    )
