"""Times attnd's kernels beside their peers on the rows of workloads.json."""

import argparse
import json
import random
import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import softmax_sweep
import torch
from attention_rows import AttentionRow
from gated_delta_rows import GatedDeltaRow
from library import Kernels
from nearby import draw_nearby
from row import DTYPES, OURS, Row
from softmax_rows import SoftmaxRow
from timing import copy_rate, describe, product_rate, race

ROW_TYPES: dict[str, Callable[[dict[str, Any], Kernels], Row[Any]]] = {
    "attention": AttentionRow,
    "softmax": SoftmaxRow,
    "gated_delta": GatedDeltaRow,
}
SWEEP = "softmax-sweep"
# As the server's --sm80 has it, with the shared memory of sm_86 and sm_89.
OLDER_GPU = {"capability": 80, "shared_bytes": 99 << 10, "cluster_blocks": 1}


@dataclass(frozen=True)
class Result:
    row: str
    hardware: str
    kernel: str
    # These two are by contender, attnd included.
    milliseconds: dict[str, float]
    errors: dict[str, float]
    tolerance: float
    teraflops: float
    terabytes_per_second: float
    # On a GPU, our rate over a copy's or a matrix product's, whichever is the larger share.
    limit_share: float | None
    # The fastest peer's time over ours.
    speedup: float | None
    remarks: dict[str, float | str]

    @property
    def passed(self) -> bool:
        return self.errors[OURS] < self.tolerance


def device_of(row: dict[str, Any]) -> torch.device:
    return torch.device(row.get("device", "cuda"))


def make_row(row: dict[str, Any], kernels: Kernels) -> Row[Any]:
    return ROW_TYPES[row["op"]](row, kernels)


def with_dtype(row: dict[str, Any], dtype: str) -> dict[str, Any]:
    """A mask of the row's own dtype follows it, as the attention peers need."""
    if row.get("mask", {}).get("dtype") == row["dtype"]:
        row = row | {"mask": row["mask"] | {"dtype": dtype}}
    return row | {"dtype": dtype}


def measure(row: dict[str, Any], *, with_peers: bool, sm80: bool) -> Result:
    kernels = Kernels(device_of(row), **(OLDER_GPU if sm80 else {}))
    workload = make_row(row, kernels)
    kernel, ours = workload.ours(kernels)
    builders = workload.peers() if with_peers else {}
    # The other peers use the instructions of the GPU that they find.
    peers = {name: build() for name, build in builders.items() if name == "FA2" or not sm80}
    timed = race({OURS: ours, **peers}, kernels.device)
    seconds = timed[OURS].seconds
    rate, flop_rate = workload.bytes() / seconds, workload.flops() / seconds
    device = kernels.device
    return Result(
        row=row["name"],
        hardware=describe(device),
        kernel=kernel,
        milliseconds={name: run.seconds * 1e3 for name, run in timed.items()},
        errors={name: workload.error(run.out) for name, run in timed.items()},
        tolerance=workload.tolerance,
        teraflops=flop_rate / 1e12,
        terabytes_per_second=rate / 1e12,
        limit_share=max(rate / copy_rate(device), flop_rate / product_rate(device))
        if device.type == "cuda"
        else None,
        speedup=min(timed[name].seconds for name in peers) / seconds if peers else None,
        remarks=workload.remarks({name: run.out for name, run in timed.items()}),
    )


def print_result(result: Result) -> None:
    if not result.passed:
        print(f"{result.row:24} WRONG: error {result.errors[OURS]:.1e} against the reference")
        print_remarks(result)
        return
    peers = ", ".join(
        f"{name} {time:.3f}"
        + ("" if result.errors[name] < result.tolerance else f" (error {result.errors[name]:.0e})")
        for name, time in result.milliseconds.items()
        if name != OURS
    )
    speedup = "" if result.speedup is None else f"{result.speedup:.2f}x"
    share = "" if result.limit_share is None else f"{result.limit_share:.0%}"
    print(
        f"{result.row:24} {result.kernel:16} {result.milliseconds[OURS]:9.3f}"
        f" {result.teraflops:8.2f} {result.terabytes_per_second:5.2f} {share:>8}"
        f" {result.errors[OURS]:8.1e} {speedup:>7}  {peers}",
        flush=True,
    )
    print_remarks(result)


def print_remarks(result: Result) -> None:
    if result.remarks:
        remarks = (
            f"{name}: {value if isinstance(value, str) else format(value, '.2g')}"
            for name, value in result.remarks.items()
        )
        print("   ", "; ".join(remarks), flush=True)


def main() -> int:
    rows = {
        row["name"]: row
        for row in json.loads(Path(__file__).with_name("workloads.json").read_bytes())
    }
    parser = argparse.ArgumentParser(
        prog="./run bench",
        description=__doc__,
        epilog=f"./run bench {SWEEP} times softmax over many row lengths, and has its own --help.",
    )
    parser.add_argument("rows", nargs="*", metavar="ROW", help="default: all that can run here")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    parser.add_argument("--dtype", choices=DTYPES, help="replaces each row's own")
    parser.add_argument("--threads", type=int, help="CPU threads, for attnd and PyTorch alike")
    parser.add_argument("--no-peers", action="store_true", help="time attnd alone")
    parser.add_argument(
        "--sm80",
        action="store_true",
        help="force the kernels of an sm_80 GPU, beside FlashAttention-2",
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
    arguments = parser.parse_intermixed_args()

    has_gpu = torch.cuda.is_available()
    runnable = [name for name, row in rows.items() if has_gpu or device_of(row).type == "cpu"]
    for name in arguments.rows:
        if name not in runnable:
            reason = "needs a GPU" if name in rows else "is not a row"
            parser.error(f"{name!r} {reason}; choose from {', '.join(runnable)}")
    if arguments.threads:
        torch.set_num_threads(arguments.threads)

    print(
        f"{'row':24} {'kernel':16} {'ms':>9} {'TFLOP/s':>8} {'TB/s':>5} of limit {'error':>8}"
        " speedup  peers, ms"
    )
    results = []
    for name in arguments.rows or runnable:
        row = with_dtype(rows[name], arguments.dtype) if arguments.dtype else rows[name]
        seeds = range(arguments.seed, arguments.seed + arguments.nearby)
        for each in row, *(draw_nearby(row, seed) for seed in seeds if row["op"] == "attention"):
            results.append(measure(each, with_peers=not arguments.no_peers, sm80=arguments.sm80))
            print_result(results[-1])
    print(*dict.fromkeys(result.hardware for result in results), sep="\n")
    if arguments.json:
        arguments.json.write_text(json.dumps([asdict(result) for result in results], indent=1))
    return 0 if all(result.passed for result in results) else 1


if __name__ == "__main__":
    if SWEEP in sys.argv:
        sys.argv.remove(SWEEP)
        sys.exit(softmax_sweep.main())
    sys.exit(main())
