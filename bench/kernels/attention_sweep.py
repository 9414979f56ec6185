"""Times attention on a GPU at random shapes. plots/attention_sweep.py draws the results.

A shape is named by its number, sequences x queries x keys, query heads / key heads x size and
dtype, and then c if it is causal, p if paged and r if ragged.
"""

from model_shapes import draw_shape
from sweep import run_sweep

# The others compile for seconds or minutes at each new kind of shape.
DEFAULT_PEERS = "cuDNN,FA2,FA3"
CLIFF = 0.85


def main() -> int:
    return run_sweep("attention-sweep", __doc__, draw_shape, DEFAULT_PEERS, CLIFF)
