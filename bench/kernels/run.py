"""Times attnd's kernels beside their peers on the rows of workloads.json."""

import argparse
import fnmatch
import random
import sys

import attention_sweep
import gated_delta_sweep
import softmax_sweep
import table
import torch
from nearby import draw_nearby
from peers import PACKAGES
from row import DTYPES
from timing import FULL_PACE
from workloads import device_of, load_rows, with_dtype

SWEEPS = {
    "attention-sweep": attention_sweep.main,
    "softmax-sweep": softmax_sweep.main,
    "gated-delta-sweep": gated_delta_sweep.main,
}


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="./run bench",
        description=__doc__,
        epilog=f"The peers are {', '.join(PACKAGES)}. The sweeps, ./run bench"
        f" {' or '.join(SWEEPS)}, time many more shapes and have their own --help.",
    )
    parser.add_argument(
        "rows",
        nargs="*",
        default=["*"],
        metavar="ROW",
        help="a name or a shell pattern (default: all that can run here)",
    )
    table.add_flags(parser, FULL_PACE)
    parser.add_argument("--dtype", choices=DTYPES, help="replaces each row's own")
    parser.add_argument(
        "--threads", type=table.count, help="CPU threads, for attnd and PyTorch alike"
    )
    parser.add_argument(
        "--nearby",
        type=int,
        default=0,
        metavar="N",
        help="also time N random shapes near each attention row",
    )
    parser.add_argument(
        "--seed", type=int, default=random.randrange(1000), help="of the first of those"
    )
    flags = parser.parse_intermixed_args()

    known = load_rows()
    has_gpu = torch.cuda.is_available()
    runnable = [name for name, row in known.items() if has_gpu or device_of(row).type == "cpu"]
    names = []
    for pattern in flags.rows:
        if not (matches := fnmatch.filter(runnable, pattern)):
            reason = "needs a GPU" if fnmatch.filter(known, pattern) else "matches no row"
            parser.error(f"{pattern!r} {reason}; choose from {', '.join(runnable)}")
        names += matches
    if flags.threads:
        torch.set_num_threads(flags.threads)

    rows = []
    for name in dict.fromkeys(names):
        row = with_dtype(known[name], flags.dtype) if flags.dtype else known[name]
        seeds = range(flags.seed, flags.seed + flags.nearby)
        rows += [row, *(draw_nearby(row, seed) for seed in seeds if row["op"] == "attention")]
    return 0 if all(result.passed for result in table.measure_all(rows, flags, PACKAGES)) else 1


if __name__ == "__main__":
    for command, sweep in SWEEPS.items():
        if command in sys.argv:
            sys.argv.remove(command)
            sys.exit(sweep())
    sys.exit(main())
