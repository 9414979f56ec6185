"""Times attention on a GPU at random shapes. plots/attention_sweep.py draws the results.

A shape is named by its number, sequences x queries x keys, query heads / key heads x size and
dtype, and then c if it is causal, p if paged and r if ragged.
"""

import argparse
import statistics

import table
import torch
from measure import Result
from model_shapes import draw_shape
from peers import choose_peers
from timing import QUICK_PACE

# The others compile for seconds or minutes at each new kind of shape.
DEFAULT_PEERS = "cuDNN,FA2,FA3"
CLIFF = 0.85
LISTED_SLOWEST = 15


def summarize(results: list[Result]) -> str:
    ranked = sorted(
        ((result.speedup, result) for result in results if result.passed and result.speedup),
        key=lambda pair: pair[0],
    )
    wrong = [result for result in results if not result.passed]
    alone = len(results) - len(ranked) - len(wrong)
    lines = [f"{len(results)} shapes: {len(wrong)} wrong, {alone} with no peer"]
    if ranked:
        mean = statistics.geometric_mean(speedup for speedup, _ in ranked)
        under = sum(speedup < CLIFF for speedup, _ in ranked)
        lines.append(f"geometric mean {mean:.2f}x, and {under} under {CLIFF}x. The slowest:")
    listed = [*(result for _, result in ranked[:LISTED_SLOWEST]), *wrong]
    width = max((len(result.row) for result in listed), default=0)
    return "\n".join(lines + [f"{each.row:{width}} {table.format_result(each)}" for each in listed])


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="./run bench attention-sweep",
        description=__doc__,
        epilog=f"The default peers are {DEFAULT_PEERS}.",
    )
    parser.add_argument("--count", type=table.count, default=200, help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=0, help="default: %(default)s")
    parser.add_argument("--only", type=int, nargs="+", metavar="N", help="just these shapes")
    table.add_flags(parser, QUICK_PACE)
    flags = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("the sweep needs a GPU")

    rows = [draw_shape(flags.seed, index) for index in flags.only or range(flags.count)]
    results = table.measure_all(rows, flags, choose_peers(DEFAULT_PEERS))
    print(summarize(results))
    return 0 if all(result.passed for result in results) else 1
