"""Times attnd's kernels beside their peers on the rows of workloads.json."""

import argparse
import json
import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from attention_rows import AttentionRow
from library import Kernels
from timing import race

TOLERANCES = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 5e-3}
OURS = "attnd"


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
    # The fastest peer's time over ours.
    speedup: float | None

    @property
    def passed(self) -> bool:
        return self.errors[OURS] < self.tolerance


def device_of(row: dict[str, Any]) -> torch.device:
    return torch.device(row.get("device", "cuda"))


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name()}, cuDNN {torch.backends.cudnn.version()}"  # type: ignore[no-untyped-call]
    return f"{torch.get_num_threads()} CPU threads, {torch.backends.cpu.get_cpu_capability()}"


def measure(row: dict[str, Any], library: Path, *, with_peers: bool) -> Result:
    kernels = Kernels(library, device_of(row))
    workload = AttentionRow(row, kernels)
    kernel, ours = workload.ours(kernels)
    peers = {name: build() for name, build in workload.peers().items()} if with_peers else {}
    timed = race({OURS: ours, **peers}, kernels.device)
    seconds = timed[OURS].seconds
    return Result(
        row=row["name"],
        hardware=f"{describe(kernels.device)}, PyTorch {torch.__version__}",
        kernel=kernel,
        milliseconds={name: run.seconds * 1e3 for name, run in timed.items()},
        errors={name: workload.error(run.out) for name, run in timed.items()},
        tolerance=TOLERANCES[workload.dtype],
        teraflops=workload.flops() / seconds / 1e12,
        terabytes_per_second=workload.bytes() / seconds / 1e12,
        speedup=min(timed[name].seconds for name in peers) / seconds if peers else None,
    )


def print_result(result: Result) -> None:
    if not result.passed:
        print(f"{result.row:16} WRONG: error {result.errors[OURS]:.1e} against the reference")
        return
    peers = ", ".join(
        f"{name} {time:.3f}"
        + ("" if result.errors[name] < result.tolerance else f" (error {result.errors[name]:.0e})")
        for name, time in result.milliseconds.items()
        if name != OURS
    )
    speedup = "" if result.speedup is None else f"{result.speedup:.2f}x"
    print(
        f"{result.row:16} {result.kernel:8} {result.milliseconds[OURS]:9.3f}"
        f" {result.teraflops:8.2f} {result.terabytes_per_second:5.2f}"
        f" {result.errors[OURS]:8.1e} {speedup:>7}  {peers}",
        flush=True,
    )


def main() -> int:
    rows = {
        row["name"]: row
        for row in json.loads(Path(__file__).with_name("workloads.json").read_bytes())
    }
    parser = argparse.ArgumentParser(prog="./run bench", description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help="default: all that can run here")
    parser.add_argument("--library", type=Path, required=True, help="libattnd_bench.so")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    parser.add_argument("--dtype", choices=("f32", "f16", "bf16"), help="replaces each row's own")
    parser.add_argument("--threads", type=int, help="CPU threads, for attnd and PyTorch alike")
    parser.add_argument("--no-peers", action="store_true", help="time attnd alone")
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
        f"{'row':16} {'kernel':8} {'ms':>9} {'TFLOP/s':>8} {'TB/s':>5} {'error':>8} speedup  peers, ms"
    )
    results = []
    for name in arguments.rows or runnable:
        row = rows[name] | ({"dtype": arguments.dtype} if arguments.dtype else {})
        results.append(measure(row, arguments.library, with_peers=not arguments.no_peers))
        print_result(results[-1])
    print(*dict.fromkeys(result.hardware for result in results), sep="\n")
    if arguments.json:
        arguments.json.write_text(json.dumps([asdict(result) for result in results], indent=1))
    return 0 if all(result.passed for result in results) else 1


if __name__ == "__main__":
    sys.exit(main())
