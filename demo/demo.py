"""Sends tensors recorded from GPT-2 and MiniLM to attnd, and prints errors and timings."""

import argparse
import statistics
import sys
import time
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import attnd

CALLERS_PER_RECORDING = 2
CALLS_PER_CALLER = 10


# The arrays of one .npz file.
Recording = dict[str, Any]


@dataclass(frozen=True)
class Answer:
    out: Any
    report: attnd.Report
    seconds: float


def send(client: attnd.Client, recording: Recording, *, verify: bool) -> Answer:
    start = time.perf_counter()
    out, report = client.attention(
        *(recording[name] for name in "qkv"),
        layout="bhld",
        mask=recording.get("mask"),
        causal=recording["causal"],
        verify=verify,
        return_report=True,
        timeout=60,
    )
    return Answer(out, report, time.perf_counter() - start)


def send_concurrently(
    client: attnd.Client, recordings: Collection[Recording]
) -> list[list[Answer]]:
    """Every answer for each recording. Verification is off, as it would count as latency."""

    def caller(recording: Recording) -> list[Answer]:
        return [send(client, recording, verify=False) for _ in range(CALLS_PER_CALLER)]

    with ThreadPoolExecutor(len(recordings) * CALLERS_PER_RECORDING) as pool:
        callers = [
            [pool.submit(caller, x) for _ in range(CALLERS_PER_RECORDING)] for x in recordings
        ]
    return [[answer for each in group for answer in each.result()] for group in callers]


def accuracy_row(
    name: str, recording: Recording, verified: Answer, others: list[Answer]
) -> list[str]:
    check = verified.report.verification
    assert check is not None
    expected = recording["out"].astype(np.float64)
    errors = [np.linalg.norm(answer.out - expected) for answer in (verified, *others)]
    error = np.max(errors) / np.linalg.norm(expected)
    return [
        name,
        "x".join(map(str, recording["q"].shape)),
        f"{recording['mask'].dtype.name} padding" if "mask" in recording else "causal",
        verified.report.device,
        verified.report.kernel,
        f"{error:.1e}",
        f"{check.relative_error:.1e}",
        f"{check.tolerance:.0e}",
        "ok" if check.passed and error < check.tolerance else "FAILED",
    ]


def timing_row(name: str, answers: list[Answer]) -> list[str]:
    reports = [answer.report for answer in answers]
    sizes = [report.batch_size for report in reports]
    times = (
        [answer.seconds for answer in answers],
        [report.queue_seconds for report in reports],
        [report.copy_seconds for report in reports],
        [report.compute_seconds for report in reports],
    )
    milliseconds = [f"{statistics.median(seconds) * 1e3:.3f}" for seconds in times]
    return [name, f"{statistics.mean(sizes):.1f}", str(max(sizes)), *milliseconds]


def print_table(title: str, headings: str, rows: Sequence[list[str]], *, text_columns: int) -> None:
    table = [headings.split("|"), *rows]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    print(f"\n{title}\n")
    for row in table:
        cells = (
            cell.ljust(width) if i < text_columns else cell.rjust(width)
            for i, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        print("  ".join(cells))


def run(client: attnd.Client, recordings: dict[str, Recording]) -> bool:
    """Whether every result was within tolerance."""
    info = client.info(timeout=10)
    for device in info.devices:
        print(f"attnd {info.version} on {device.name}: {device.description}")
    verified = [send(client, recording, verify=True) for recording in recordings.values()]
    answers = send_concurrently(client, recordings.values())

    accuracy = list(map(accuracy_row, recordings, recordings.values(), verified, answers))
    print_table(
        "Relative error of attnd's float16 results against each model's own float32 attention on\n"
        "the same inputs (the worst of all replies), and against the server's float64 reference:",
        "recording|BxHxLxD|mask|device|kernel|model|float64|limit|result",
        accuracy,
        text_columns=5,
    )
    print_table(
        f"{sum(map(len, answers))} requests from {len(recordings) * CALLERS_PER_RECORDING} "
        "concurrent callers. Times are medians in ms. Latency is the caller's\n"
        "round trip, which includes gRPC and this Python process; the rest is the server's share:",
        "recording|mean batch|largest|latency|queue|copy|compute",
        list(map(timing_row, recordings, answers)),
        text_columns=1,
    )
    return all(row[-1] == "ok" for row in accuracy)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    target = parser.add_mutually_exclusive_group(required=True)
    target.add_argument("--server", metavar="PATH", help="an attnd binary to start")
    target.add_argument("--address", metavar="HOST:PORT", help="a server that is running")
    parser.add_argument("--device", help="the device of the server to start (default: auto)")
    parser.add_argument(
        "--recordings",
        metavar="FOLDER",
        type=Path,
        default=Path(__file__).parent / "recordings",
        help="the .npz files to send (default: those beside this script)",
    )
    arguments = parser.parse_args()
    if arguments.address and arguments.device:
        parser.error("--device needs --server: a running server has chosen its device")
    recordings = {x.stem: dict(np.load(x)) for x in sorted(arguments.recordings.glob("*.npz"))}
    if not recordings:
        sys.exit(f"there are no recordings in {arguments.recordings}")

    try:
        with (
            attnd.serve("--device", arguments.device or "auto", executable=arguments.server)
            if arguments.server
            else attnd.Client(arguments.address)
        ) as client:
            passed = run(client, recordings)
    except (attnd.Error, OSError) as error:
        sys.exit(f"demo failed: {error}")
    if not passed:
        sys.exit("demo failed: a result is out of tolerance")
    print("\nEvery result is within tolerance.")


if __name__ == "__main__":
    main()
