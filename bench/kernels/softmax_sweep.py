"""Times softmax on a GPU at many row lengths. plots/softmax_sweep.py draws the results."""

import argparse
import json
import math
import multiprocessing
import os
from collections.abc import Mapping
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from library import Kernels
from row import DTYPES, OURS
from softmax_peers import compiled
from softmax_rows import SoftmaxRow, make_softmax
from timing import QUICK_PACE, Contender, copy_rate, describe, race
from torch._inductor import config as inductor_config

ODD_LENGTHS = [
    33,
    77,
    197,
    781,
    1501,
    3001,
    6001,
    12_289,
    25_001,
    60_000,
    100_003,
    200_001,
    400_001,
]
LENGTHS = sorted([2**power for power in range(5, 20)] + ODD_LENGTHS)
POINT_BYTES = 256 << 20
# What a block may have unless its kernel asks for more.
DEFAULT_SHARED_BYTES = 48 << 10
# Our kernel, on the GPU as it is and as if it had less.
LIMITS: dict[str, dict[str, int]] = {
    OURS: {},
    f"{OURS}, 48 KB": {"shared_bytes": DEFAULT_SHARED_BYTES},
    f"{OURS}, no clusters": {"cluster_blocks": 1},
    f"{OURS}, 48 KB, no clusters": {"shared_bytes": DEFAULT_SHARED_BYTES, "cluster_blocks": 1},
}
# Each takes about 2 GB of the GPU's memory.
MAX_COMPILERS = 16
GPU = torch.device("cuda")


def make_point(length: int, dtype: str) -> dict[str, Any]:
    rows = math.ceil(POINT_BYTES / (length * DTYPES[dtype].itemsize))
    return {"shape": [rows, length], "dtype": dtype}


def compile_ahead(points: list[dict[str, Any]]) -> None:
    """Fills Inductor's cache on disk, from which this process will load each peer."""
    free_bytes, _ = torch.cuda.mem_get_info()
    workers = min(MAX_COMPILERS, len(os.sched_getaffinity(0)), len(points), free_bytes >> 31)
    with ProcessPoolExecutor(max(workers, 1), multiprocessing.get_context("spawn")) as pool:
        list(pool.map(_compile, points))


def _compile(point: dict[str, Any]) -> None:
    # Inductor times its candidates on the first run, and here other workers share the GPU.
    with inductor_config.patch(autotune_local_cache=False):
        compiled(make_softmax(point, GPU)).run()
    torch.cuda.empty_cache()


def measure(
    point: dict[str, Any], variants: Mapping[str, Kernels], *, with_peers: bool
) -> dict[str, Any]:
    row = SoftmaxRow(point, variants[OURS])
    strategies, contenders = {}, {}
    for name, kernels in variants.items():
        launches = row.launches(kernels)
        strategies[name], contenders[name] = launches.kernel, Contender(launches)
    if with_peers:
        contenders |= {name: build() for name, build in row.peers().items()}
    timed = race(contenders, variants[OURS].device, QUICK_PACE)
    errors = {name: row.error(run.out) for name, run in timed.items()}
    return point | {
        "strategies": strategies,
        "terabytes_per_second": {
            name: row.bytes() / run.seconds / 1e12 for name, run in timed.items()
        },
        "errors": errors,
        "wrong": [name for name in variants if not errors[name] < row.tolerance],
    }


def print_point(result: dict[str, Any], copy: float) -> None:
    label = f"{result['dtype']:5} {result['shape'][1]:7} {result['strategies'][OURS]:12}"
    if result["wrong"]:
        errors = (f"{name} {result['errors'][name]:.1e}" for name in result["wrong"])
        print(label, "WRONG against the reference:", "; ".join(errors), flush=True)
        return
    rates = result["terabytes_per_second"]
    peers = [rate for name, rate in rates.items() if name not in LIMITS]
    speedup = f"{rates[OURS] / max(peers):.2f}x" if peers else ""
    columns = " ".join(f"{rate:5.2f}" for rate in rates.values())
    print(f"{label} {rates[OURS] / copy:6.2f}x {speedup:>7}  {columns}", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(prog="./run bench softmax-sweep", description=__doc__)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    parser.add_argument("--lengths", type=int, nargs="+", default=LENGTHS, metavar="N")
    parser.add_argument("--dtypes", choices=DTYPES, nargs="+", default=["f32", "bf16"])
    parser.add_argument("--no-peers", action="store_true", help="time attnd alone")
    arguments = parser.parse_args()
    if min(arguments.lengths) < 1:
        parser.error("a row's length must be at least 1")
    if not torch.cuda.is_available():
        parser.error("the sweep needs a GPU")

    variants = {name: Kernels(GPU, **limits) for name, limits in LIMITS.items()}
    points = [make_point(n, dtype) for dtype in arguments.dtypes for n in arguments.lengths]
    if not arguments.no_peers:
        compile_ahead(points)
    copy = copy_rate(GPU) / 1e12
    results: list[dict[str, Any]] = []
    sweep = {"hardware": describe(GPU), "copy_terabytes_per_second": copy, "points": results}
    print(f"{sweep['hardware']}; a copy moves {copy:.2f} TB/s")
    for point in points:
        results.append(measure(point, variants, with_peers=not arguments.no_peers))
        if len(results) == 1:
            names = " | ".join(results[0]["errors"])
            print(f"dtype  length {'strategy':12} of copy speedup  TB/s: {names}")
        print_point(results[-1], copy)
        # After each point, so that a run that is cut short leaves what it measured.
        if arguments.json:
            arguments.json.write_text(json.dumps(sweep, indent=1))
    return 1 if any(result["wrong"] for result in results) else 0
