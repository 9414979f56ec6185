"""Measures a server idle, refusing, after a burst, overloaded and soaked. A miss exits with 1."""

import argparse
import json
import multiprocessing
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import grpc
import soak_traffic
from raw_calls import chunked_header, connect, self_attention, start, zeros
from servers import Server, serving

from attnd.v1 import attention_pb2


def start_attnd(arguments: argparse.Namespace, *flags: str) -> AbstractContextManager[Server]:
    program = arguments.programs / "attnd"
    return serving(program, "--listen=127.0.0.1:0", "--device", arguments.device, *flags)


def check(what: str, value: float, *, high: float | None = None, low: float = -1e9) -> bool:
    met = value >= low and (high is None or value <= high)
    target = f"at least {low:g}" if high is None else f"at most {high:g}"
    print(f"  {what:<58}{value:10.2f}   {target}{'' if met else '   MISSED'}", flush=True)
    return met


def idle(arguments: argparse.Namespace) -> list[bool]:
    with start_attnd(arguments) as server:
        time.sleep(1)
        return [
            check("seconds until ready", server.seconds_to_ready, high=1),
            check("resident MB", server.megabytes(), high=60),
        ]


def refusal(arguments: argparse.Namespace) -> list[bool]:
    """Requests that would each need more than the process may map, or hours."""
    rows = 1 << 22
    wide = attention_pb2.AttentionRequest(q=zeros(rows, 1, 1), k=zeros(1, 1, 1), v=zeros(1, 1, 576))
    many = self_attention(1 << 30, 0, 1, 1, layout="LAYOUT_BLHD")
    too_much = {
        "sizes that overflow": self_attention(*[(1 << 31) - 1] * 3, data=False).SerializeToString(),
        "8 MB that ask for 4.8 GB": wide.SerializeToString(),
        "6 MB that ask for hours": self_attention(rows // 4, 1, 1).SerializeToString(),
        "2^30 sequences": many.SerializeToString(),
    }
    calls = {name: ("Attention", message) for name, message in too_much.items()}
    huge = chunked_header(self_attention(1 << 20, 8, 64, data=False))
    calls["the header of 3.2 GB"] = ("Chunked", huge)
    flags = ["--device-memory=128MiB", "--cache-memory=16MiB"]
    results = []
    with start_attnd(arguments, *flags) as server, connect(server.address) as channel:
        resource.prlimit(server.pid, resource.RLIMIT_DATA, (2 << 30, 2 << 30))
        list(start(channel, "Info", [b""]))
        for name, (method, message) in calls.items():
            seconds = []
            for _ in range(20):
                began = time.perf_counter()
                call = start(channel, method, [message])
                if call.code() != grpc.StatusCode.INVALID_ARGUMENT or "--max" not in call.details():
                    sys.exit(f"{name}: {call.code()}, {call.details()}")
                seconds.append(time.perf_counter() - began)
            results.append(check(f"slowest of 20, ms: {name}", max(seconds) * 1e3, high=50))
        print(f"  under a cap of 2 GiB, the peak was {server.megabytes('VmHWM'):.0f} MB resident")
    return results


def load(
    arguments: argparse.Namespace, server: Server, kind: dict[str, int], *flags: str
) -> dict[str, Any]:
    with tempfile.NamedTemporaryFile("w") as workload:
        json.dump({"requests": [kind]}, workload)
        workload.flush()
        command = [arguments.programs / "attnd-load", "--address", server.address, "--json"]
        command += ["--workload", workload.name, "--verify", "--timeout=5", "--warm-up=3"]
        command += [f"--seconds={arguments.seconds}", *flags]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        sys.exit(f"attnd-load exited with {done.returncode}:\n{done.stderr}")
    figures: dict[str, Any] = json.loads(done.stdout)["runs"][0]["total"]
    return figures


def burst(arguments: argparse.Namespace) -> list[bool]:
    """Short sequences make a request many bytes and little arithmetic: 25 MB with its reply."""
    kind = {"sequences": 256, "length": 16, "heads": 12, "head_size": 64}
    with start_attnd(arguments, "--device-memory=32MB") as server:
        at_rest = server.megabytes()
        load(arguments, server, kind, "--concurrency=32")
        time.sleep(4)
        print(f"  the peak was {server.megabytes('VmHWM'):.0f} MB resident")
        return [check("growth of resident MB, 4 s later", server.megabytes() - at_rest, high=100)]


def time_refusals(server: Server, tokens: int, stop: Callable[[], bool]) -> list[float]:
    """Of calls on a connection that already has one waiting. All are cancelled soon after."""
    message = self_attention(tokens, 1, 16).SerializeToString()
    seconds = []
    with connect(server.address) as channel:
        while not stop():
            first = start(channel, "Attention", [message])
            time.sleep(0.02)
            began = time.perf_counter()
            second = start(channel, "Attention", [message], timeout=0.2)
            if second.code() == grpc.StatusCode.RESOURCE_EXHAUSTED:
                seconds.append(time.perf_counter() - began)
            first.cancel()
            time.sleep(2)
    return seconds


@contextmanager
def running_on(cores: list[int]) -> Iterator[None]:
    """Threads and programs that are started within stay there."""
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


def overload(arguments: argparse.Namespace) -> list[bool]:
    """The callers get a quarter of the cores, or their sending would count against the server."""
    cores = sorted(os.sched_getaffinity(0))
    servers, callers = cores, cores
    if not arguments.share_cores:
        if len(cores) < 2:
            sys.exit("overload needs two cores, or --share-cores")
        split = max(1, len(cores) // 4)
        servers, callers = cores[split:], cores[:split]
    print(f"  the server is on cores {servers}, its callers on {callers}")
    # Narrow heads make a request much arithmetic and few bytes.
    kind = {"length": arguments.tokens, "head_size": 16}
    budget = ["--max-in-flight-bytes=256MB", "--device-memory=128MB", "--max-queue-seconds=1"]
    with (
        running_on(servers),
        start_attnd(arguments, *budget) as server,
        running_on(callers),
        ThreadPoolExecutor(1) as pool,
    ):
        at_rest = server.megabytes()
        peak = load(arguments, server, kind, "--concurrency=4")["requests_per_second"]
        flood = pool.submit(load, arguments, server, kind, f"--rate={10 * peak}")
        refusals = time_refusals(server, arguments.tokens, flood.done)
        figures = flood.result()
        failures = {x["status"]: int(x["count"]) for x in figures["failures"]}
        print(f"  peak {peak:.1f} a second; offered ten times that, it failed {failures}")
        print(
            f"  and answered {figures['succeeded']:.0f}, p99 {figures['latency_ms']['p99']:.0f} ms"
        )
        median = statistics.median(refusals) if refusals else float("inf")
        return [
            check(
                "useful throughput over the peak", figures["requests_per_second"] / peak, low=0.9
            ),
            check(f"median of {len(refusals)} refusals, ms", median * 1e3, high=50),
            check("growth of resident MB", server.megabytes("VmHWM") - at_rest, high=256 + 128),
        ]


def soak(arguments: argparse.Namespace) -> list[bool]:
    """A twentieth of the requests warm it up, and then all of them are sent, in twenty rounds."""
    rounds, callers = 20, arguments.callers
    each = -(-arguments.requests // (rounds * callers))
    sent: Counter[str] = Counter()
    levels = []
    spawn = multiprocessing.get_context("spawn")
    with start_attnd(arguments) as server, ProcessPoolExecutor(callers, spawn) as pool:
        for number in range(rounds + 1):
            seeds = range(number * callers, (number + 1) * callers)
            shares = [pool.submit(soak_traffic.send, server.address, each, x) for x in seeds]
            counts = sum((share.result() for share in shares), Counter[str]())
            sent += counts if number > 0 else Counter()
            levels.append(server.megabytes())
            print(f"  {sent.total():>9} requests  {levels[-1]:7.1f} MB", flush=True)
    print(f"  {dict(sent)}")
    return [
        check("most resident MB above the level after warm-up", max(levels) - levels[0], high=20)
    ]


def main() -> int:
    measurements = {each.__name__: each for each in (idle, refusal, burst, overload, soak)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(measurements)}; default: all")
    parser.add_argument("--programs", type=Path, required=True, help="has attnd and attnd-load")
    parser.add_argument("--device", default="cpu", help="the targets for idle are the CPU's")
    parser.add_argument(
        "--seconds", type=float, default=30, help="of each load in burst and overload"
    )
    parser.add_argument("--tokens", type=int, default=8192, help="of a request in overload")
    parser.add_argument("--share-cores", action="store_true", help="with the callers in overload")
    parser.add_argument("--requests", type=int, default=1_000_000, help="in the soak")
    parser.add_argument("--callers", type=int, default=4, help="processes in the soak")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(measurements):
        parser.error(f"no measurement is named {', '.join(unknown)}")

    results = []
    for name in arguments.names or measurements:
        print(name, flush=True)
        results += measurements[name](arguments)
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
