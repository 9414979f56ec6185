"""Draws shapes near a row's own, on which a kernel should be about as fast."""

import random
from typing import Any

MAX_SHIFT = 300


def draw_nearby(row: dict[str, Any], seed: int) -> dict[str, Any]:
    """An attention row with other lengths and head counts. The same seed gives the same row."""
    dice = random.Random(f"{row['name']} {seed}")
    key = "kv_lens" if "kv_lens" in row else "q_lens"
    lengths = _shift_lengths(row[key], dice)
    kv_heads = max(1, round(row["kv_heads"] * dice.uniform(0.6, 1.5)))
    group = row["q_heads"] // row["kv_heads"]
    q_heads = kv_heads * (1 if group == 1 else max(2, group + dice.randint(-1, 1)))
    drawn = row | {key: lengths, "q_heads": q_heads, "kv_heads": kv_heads}
    drawn["name"] = f"{row['name']}~{seed}"
    if "shared_keys" in row:
        # Each sequence keeps at least one key of its own.
        drawn["shared_keys"] = min(row["shared_keys"], min(lengths) - 1)
    if "mask" in row:
        drawn["mask"] = _fit_mask(row["mask"], q_heads, lengths[0])
    return drawn


def _shift_lengths(lengths: list[int], dice: random.Random) -> list[int]:
    """Equal lengths stay equal, or the fastest peers could not take them."""
    shifted = {}
    for length in dict.fromkeys(lengths):
        most = min(MAX_SHIFT, length // 2)
        shifted[length] = length + dice.randint(-most, most)
    return [shifted[length] for length in lengths]


def _fit_mask(mask: dict[str, Any], q_heads: int, length: int) -> dict[str, Any]:
    batches, heads, old_length, _ = mask["shape"]
    fitted = mask | {"shape": [batches, 1 if heads == 1 else q_heads, length, length]}
    if "documents" in mask:
        documents = [document * length // old_length for document in mask["documents"][:-1]]
        fitted["documents"] = [*documents, length - sum(documents)]
    return fitted
