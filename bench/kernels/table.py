"""What the benchmark's rows and the sweeps share: flags, the table and the JSON file."""

import argparse
import json
import math
from collections.abc import Collection, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from library import SM80, Kernels
from measure import Result, measure
from peers import choose_peers
from row import OURS
from timing import Pace
from workloads import device_of


def add_flags(parser: argparse.ArgumentParser, pace: Pace) -> None:
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    peers = parser.add_mutually_exclusive_group()
    peers.add_argument(
        "--peers", type=_peers, metavar="NAME,...", help="such as cuDNN,FA3,FlashInfer-gdn"
    )
    peers.add_argument(
        "--no-peers", dest="peers", action="store_const", const=[], help="time attnd alone"
    )
    parser.add_argument(
        "--sm80",
        action="store_true",
        help="force the kernels of an sm_80 GPU, by default beside FlashAttention-2 and fla",
    )
    parser.add_argument(
        "--block",
        type=_seconds,
        default=pace.block_seconds,
        metavar="SECONDS",
        help="of each contender's turn on a GPU (default: %(default)s)",
    )
    parser.add_argument(
        "--rounds", type=count, default=pace.rounds, metavar="N", help="turns of each contender"
    )


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


def measure_all(
    rows: Sequence[dict[str, Any]], flags: argparse.Namespace, default_peers: Collection[str]
) -> list[Result]:
    """Prints and saves each row as it ends, so that a run that is cut short leaves its results."""
    if flags.sm80:
        # The other peers use the instructions of the GPU that they find. So does fla, but the gated
        # delta rule has no other.
        default_peers = choose_peers("FA2,fla")
    peers = default_peers if flags.peers is None else flags.peers
    kernels = {
        device: Kernels(device, **(SM80 if flags.sm80 else {}))
        for device in set(map(device_of, rows))
    }
    width = max(len(row["name"]) for row in rows)
    print(
        f"{'row':{width}} {'kernel':16} {'ms':>9} {'plan us':>7} {'of limit':>12} {'error':>7}"
        " speedup  peers, ms"
    )
    results, saved, said = [], [], set()
    for row in rows:
        result = measure(row, kernels[device_of(row)], peers, Pace(flags.block, flags.rounds))
        results.append(result)
        print(f"{result.row:{width}} {format_result(result)}", flush=True)
        for name, reason in result.absent.items():
            if (name, reason) not in said:
                said.add((name, reason))
                print(f"    {name} {reason}", flush=True)
        if flags.json:
            saved.append(json.dumps(asdict(result)))
            flags.json.write_text("[\n" + ",\n".join(saved) + "\n]\n")
    print(*dict.fromkeys(result.hardware for result in results), sep="\n")
    return results


def format_result(result: Result) -> str:
    if not result.passed:
        return f"{result.kernel:16} WRONG: error {result.errors[OURS]:.1e} against the reference"
    times = sorted((time, name) for name, time in result.milliseconds.items() if name != OURS)
    peers = [
        f"{name} {time:.4f}"
        + ("" if result.errors[name] < result.tolerance else f" (error {result.errors[name]:.0e})")
        for time, name in times
    ]
    peers += [f"{name} {reason.partition(':')[0]}" for name, reason in result.absent.items()]
    speedup = "" if result.speedup is None else f"{result.speedup:.2f}x"
    return (
        f"{result.kernel:16} {result.milliseconds[OURS]:9.4f} {result.planning_microseconds:7.0f}"
        f" {_nearer_limit(result):>12} {result.errors[OURS]:7.1e} {speedup:>7}  {', '.join(peers)}"
    )


def _nearer_limit(result: Result) -> str:
    if result.copy_share is None or result.product_share is None:
        return ""
    share, limit = max((result.copy_share, "copy"), (result.product_share, "product"))
    return f"{share:.0%} {limit:7}"


def _peers(text: str) -> list[str]:
    try:
        return choose_peers(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _seconds(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"must be a positive time, not {text}")
    return float(text)
