"""Times the gated delta rule on a GPU at random shapes, in 16 bits.

A shape is named by its number, sequences x tokens, key heads / value heads x key size / value size
and dtype, and then c for gates per channel, r if it is ragged and s if it has an initial state.
"""

import math
import random
from typing import Any

from model_shapes import draw_shares
from sweep import run_sweep

# Key heads, value heads, their sizes, whether gates are per channel, and dtype. They are few
# because flash-linear-attention tunes itself for over a minute on each.
MODELS = [
    (16, 32, 128, 128, False, "bf16"),
    (4, 8, 128, 128, False, "f16"),
    (16, 16, 64, 64, False, "f16"),
    (12, 12, 96, 192, False, "bf16"),
    (8, 8, 128, 256, False, "f16"),
    (4, 4, 256, 256, False, "bf16"),
    (6, 6, 192, 128, False, "bf16"),
    (32, 32, 128, 128, True, "bf16"),
    (8, 8, 64, 128, True, "f16"),
    (4, 4, 256, 256, True, "bf16"),
]
MAX_TOKENS = 32 << 10
MAX_SEQUENCES = 256
# Of q, k, v, g and the states.
MAX_ELEMENTS = 1 << 27
CLIFF = 0.9


def draw_shape(seed: int, index: int) -> dict[str, Any]:
    """The same seed and index give the same row. The models take turns."""
    dice = random.Random(f"{seed} {index}")
    qk_heads, v_heads, key_size, value_size, per_channel, dtype = MODELS[index % len(MODELS)]
    token = (2 * qk_heads + per_channel * v_heads) * key_size + v_heads * value_size
    while True:
        tokens, sequences = (round(most ** dice.random()) for most in (MAX_TOKENS, MAX_SEQUENCES))
        if sequences * (tokens * token + v_heads * key_size * value_size) <= MAX_ELEMENTS:
            break
    ragged = sequences > 1 and tokens > 1 and dice.random() < 0.3
    shares = draw_shares(dice, sequences, ragged=ragged)
    # A few tokens always continue a sequence.
    continues = tokens <= 64 or dice.random() < 0.5
    traits = "c" * per_channel + "r" * ragged + "s" * continues
    shape = f"{sequences}x{tokens} {qk_heads}/{v_heads}x{key_size}/{value_size} {dtype}"
    return {
        "name": f"{index} {shape} {traits}".strip(),
        "op": "gated_delta",
        "lens": [math.ceil(tokens * share) for share in shares],
        "qk_heads": qk_heads,
        "v_heads": v_heads,
        "head_dim": key_size,
        "value_dim": value_size,
        "dtype": dtype,
        "per_channel": per_channel,
    } | ({"initial_state": "f32"} if continues else {})


def main() -> int:
    return run_sweep("gated-delta-sweep", __doc__, draw_shape, "fla", CLIFF)
