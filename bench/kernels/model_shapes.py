"""Draws attention rows from the ranges that real models have."""

import math
import random
from typing import Any

MAX_QUERIES = 8192
MAX_KEYS = 256 << 10
MAX_SEQUENCES = 256
Q_HEADS = range(4, 129)
# Common values are listed more than once.
KV_HEADS = [1, 2, 4, 8, 8, 12, 16, 32]
GROUPS = [1, 1, 1, 2, 3, 4, 4, 5, 6, 7, 8, 8, 12, 16, 32, 64]
HEAD_SIZES = [40, 64, 64, 64, 72, 80, 96, 112, 128, 128, 128, 128, 160, 192, 256, 256]
# About 20 ms on an H100.
MAX_FLOPS = 1e13
# Of q, k, v and out. Paging and the peers' layouts make several copies.
MAX_BYTES = 2 << 30


def draw_shape(seed: int, index: int) -> dict[str, Any]:
    """The same seed and index give the same row."""
    dice = random.Random(f"{seed} {index}")
    step = dice.random() < 0.25
    prefill = not step and dice.random() < 0.25
    # Prompts and caches are more often long than short.
    queries = 1 if step else _length(dice, MAX_QUERIES, dice.random() ** (0.4 if prefill else 1))
    keys = queries if prefill else _length(dice, MAX_KEYS, dice.random() ** 0.7)
    # More queries than keys is cross attention. One query sees every key.
    paged = keys >= queries and dice.random() < (0.3 if prefill else 0.7)
    causal = keys >= queries > 1 and dice.random() < 0.7

    # Only the rest is drawn again, so that long queries on long keys are as common as any.
    while True:
        sequences = _length(dice, MAX_SEQUENCES, dice.random())
        kv_heads, size = dice.choice(KV_HEADS), dice.choice(HEAD_SIZES)
        q_heads = kv_heads * dice.choice(GROUPS)
        flops = 4 * sequences * queries * keys * q_heads * size
        size_in_bytes = 4 * sequences * (queries * q_heads + keys * kv_heads) * size
        if q_heads in Q_HEADS and flops <= MAX_FLOPS and size_in_bytes <= MAX_BYTES:
            break

    ragged = sequences > 1 and dice.random() < 0.3
    shares = draw_shares(dice, sequences, ragged=ragged)
    dtype = dice.choice(["f16", "bf16"])
    traits = "c" * causal + "p" * paged + "r" * ragged
    shape = f"{sequences}x{queries}x{keys} {q_heads}/{kv_heads}x{size} {dtype}"
    return {
        "name": f"{index} {shape} {traits}".strip(),
        "op": "attention",
        "q_lens": [math.ceil(queries * share) for share in shares],
        "kv_lens": [math.ceil(keys * share) for share in shares],
        "q_heads": q_heads,
        "kv_heads": kv_heads,
        "head_dim": size,
        "dtype": dtype,
        "causal": causal,
        "paged": paged,
    }


def draw_shares(dice: random.Random, sequences: int, *, ragged: bool) -> list[float]:
    """Each sequence's length as a share of the first's, which is the longest."""
    return [1, *(dice.uniform(0.1, 1) if ragged else 1 for _ in range(sequences - 1))]


def _length(dice: random.Random, most: int, place: float) -> int:
    """At `place` between 1 and `most` on a log scale, and a third of the time a power of two."""
    exponent = place * math.log2(most)
    return round(math.exp2(round(exponent) if dice.random() < 1 / 3 else exponent))
