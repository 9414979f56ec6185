"""What the sweeps of seeded shapes share: their flags, and a summary of the slowest."""

import argparse
import statistics
from collections.abc import Callable
from typing import Any

import table
import torch
from measure import Result
from peers import choose_peers
from timing import QUICK_PACE

LISTED_SLOWEST = 15


def summarize(results: list[Result], cliff: float) -> str:
    ranked = sorted(
        ((result.speedup, result) for result in results if result.passed and result.speedup),
        key=lambda pair: pair[0],
    )
    wrong = [result for result in results if not result.passed]
    alone = len(results) - len(ranked) - len(wrong)
    lines = [f"{len(results)} shapes: {len(wrong)} wrong, {alone} with no peer"]
    if ranked:
        mean = statistics.geometric_mean(speedup for speedup, _ in ranked)
        under = sum(speedup < cliff for speedup, _ in ranked)
        lines.append(f"geometric mean {mean:.2f}x, and {under} under {cliff}x. The slowest:")
    listed = [*(result for _, result in ranked[:LISTED_SLOWEST]), *wrong]
    width = max((len(result.row) for result in listed), default=0)
    return "\n".join(lines + [f"{each.row:{width}} {table.format_result(each)}" for each in listed])


def run_sweep(
    command: str,
    description: str | None,
    draw_shape: Callable[[int, int], dict[str, Any]],
    default_peers: str,
    cliff: float,
) -> int:
    """`draw_shape` takes a seed and an index. Shapes whose speed is under `cliff` are counted."""
    parser = argparse.ArgumentParser(
        prog=f"./run bench {command}",
        description=description,
        epilog=f"The default peers are {default_peers}.",
    )
    parser.add_argument("--count", type=table.count, default=200, help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=0, help="default: %(default)s")
    parser.add_argument("--only", type=int, nargs="+", metavar="N", help="just these shapes")
    table.add_flags(parser, QUICK_PACE)
    flags = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("the sweep needs a GPU")

    rows = [draw_shape(flags.seed, index) for index in flags.only or range(flags.count)]
    results = table.measure_all(rows, flags, choose_peers(default_peers))
    print(summarize(results, cliff))
    return 0 if all(result.passed for result in results) else 1
