"""Times a context's moves between the device, host memory and disk, and another caller meanwhile.

Each rate is printed beside its floor: a pinned copy, or one thread's plain reads or synced writes.
"""

import argparse
import collections
import contextlib
import http.client
import multiprocessing
import os
import re
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
from servers import Server, serving

import attnd

MIB, GIB = 1 << 20, 1 << 30
LAYERS, KV_HEADS, HEAD_SIZE = 32, 8, 128
TOKEN_BYTES = 2 * KV_HEADS * HEAD_SIZE * 2
# A context is so many caches that step together. They are sent the same keys, but share no page.
CACHES = 32
PIECE_BYTES = 8 << 20
# Plain reads and writes are timed on at most this much.
FLOOR_BYTES = 4 * GIB
IDLE_SECONDS = 1.5
# Between two users' turns.
PAUSE_SECONDS = 1.0

Span = tuple[float, float]


def noise(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape, np.float32).astype(np.float16)


def timed(work: Callable[[], object]) -> Span:
    began = time.monotonic()
    work()
    return began, time.monotonic()


def rate_of(size: int, span: Span) -> float:
    return size / (span[1] - span[0])


def p99(steps: np.ndarray) -> float:
    return float(np.quantile(steps[:, 1] - steps[:, 0], 0.99))


class Context:
    def __init__(self, client: attnd.Client, size: int) -> None:
        self.client = client
        self.caches = [client.cache() for _ in range(CACHES)]
        self.q = noise(CACHES, 1, KV_HEADS, HEAD_SIZE)
        k = noise(1, size // (LAYERS * CACHES * TOKEN_BYTES), KV_HEADS, HEAD_SIZE)
        self.outs = [self.attend(layer, k, k) for layer in range(LAYERS)]

    def attend(self, layer: int, k: np.ndarray | None = None, v: np.ndarray | None = None) -> bytes:
        out = self.client.attention(self.q, k, v, layout="blhd", caches=self.caches, layer=layer)
        return out.tobytes()

    def come_back(self) -> Span:
        began = time.monotonic()
        outs = [self.attend(layer) for layer in range(LAYERS)]
        ended = time.monotonic()
        if outs != self.outs:
            sys.exit("the context came back with other bits")
        return began, ended

    def close(self) -> None:
        for cache in self.caches:
            cache.close()


def decode(address: str, regions: str, tokens: int, pipe: Connection) -> None:
    """Steps for ever. When asked, it sends when each step since the last time began and ended."""
    q, k = noise(1, 32, HEAD_SIZE), noise(tokens, KV_HEADS, HEAD_SIZE)
    steps = []
    with attnd.Client(address, shared_memory=regions) as client, client.cache() as cache:
        cache.append(k, k)
        pipe.send("ready")
        while True:
            for _ in range(128):
                began = time.monotonic()
                cache.attention(q, k[:1], k[:1])
                steps.append((began, time.monotonic()))
            cache.truncate(tokens)
            if pipe.poll() and pipe.recv():
                pipe.send(steps)
                steps = []


class Bystanders:
    """Two other callers, whose pages are all on the device. One has shared memory."""

    def __init__(self, server: Server, regions: str, tokens: int) -> None:
        spawn = multiprocessing.get_context("spawn")
        self.pipes, self.processes = [], []
        for way in ("", regions):
            ours, theirs = spawn.Pipe()
            process = spawn.Process(target=decode, args=(server.address, way, tokens, theirs))
            process.daemon = True
            process.start()
            theirs.close()
            self.pipes.append(ours)
            self.processes.append(process)
        for pipe in self.pipes:
            pipe.recv()
        time.sleep(0.2)
        idle = self.steps([timed(lambda: time.sleep(IDLE_SECONDS))])
        self.idle = [p99(steps) for steps in idle]

    def __enter__(self) -> "Bystanders":
        return self

    def __exit__(self, *exception: object) -> None:
        for process in self.processes:
            process.kill()

    def steps(self, spans: list[Span]) -> list[np.ndarray]:
        """Those of each caller that overlap any of the spans, which came after the last call."""
        found = []
        for pipe in self.pipes:
            pipe.send("report")
            steps = np.array(pipe.recv())
            during = [(steps[:, 1] > began) & (steps[:, 0] < ended) for began, ended in spans]
            found.append(steps[np.any(during, axis=0)])
        return found

    def describe(self, spans: list[Span]) -> str:
        each = zip(("gRPC", "shared"), self.steps(spans), self.idle, strict=True)
        return "others' p99 over idle: " + ", ".join(
            f"{way} {p99(steps) * 1e6:.0f} us = {p99(steps) / idle:.2f}x in {len(steps)} steps"
            for way, steps, idle in each
        )

    def report(self, name: str, size: int, spans: list[Span], floor: float) -> None:
        rates = [rate_of(size, span) for span in spans]
        print(
            f"{name}, {size / GIB:g} GiB: {np.median(rates) / 1e9:.2f} GB/s of {floor / 1e9:.2f}"
            f" = {' '.join(f'{rate / floor:.2f}' for rate in rates)}\n  {self.describe(spans)}",
            flush=True,
        )


class Traffic:
    """What a server's metrics say of its pages' moves."""

    def __init__(self) -> None:
        with socket.create_server(("127.0.0.1", 0)) as unused:
            self.port = unused.getsockname()[1]

    def read(self, series: str) -> float:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port)) as server:
            server.request("GET", "/metrics")
            text = server.getresponse().read().decode()
        return float(re.findall(rf"^attnd_{series}\S* (\S+)", text, re.MULTILINE)[0])

    def moved(self) -> np.ndarray:
        """Bytes that have come to the device, and that have been copied from it."""
        series = r'page_moved_bytes_total\S+direction="{}"'
        return np.array([self.read(series.format(way)) for way in ("in", "out")])

    def wait_until_still(self) -> None:
        before = None
        while before != (now := tuple(self.moved())):
            before = now
            time.sleep(PAUSE_SECONDS)


def copy_rate(device: str) -> float:
    if device == "cpu":
        source, target = np.ones((2, GIB // 4), np.uint8)
        return rate_of(source.size, timed(lambda: np.copyto(target, source)))
    # The other caller's process imports this file, and should not wait for PyTorch.
    import torch
    from machine import pinned_copy_rate

    return pinned_copy_rate(torch.device(device))


def duplex_rate(device: str) -> float:
    """Of a plain pinned copy to the GPU while another goes the other way, until both have ended."""
    import torch

    host = torch.zeros(2, GIB // 2, dtype=torch.uint8, pin_memory=True)
    there, streams = host.to(device), [torch.Stream(device) for _ in range(2)]

    def exchange() -> None:
        for stream, target, source in zip(
            streams, (there[0], host[1]), (host[0], there[1]), strict=True
        ):
            with stream:
                target.copy_(source, non_blocking=True)
        torch.cuda.synchronize(device)

    return float(np.median([rate_of(GIB // 2, timed(exchange)) for _ in range(7)]))


def uncache(paths: list[Path]) -> None:
    for path in paths:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read_rate(paths: list[Path]) -> float:
    """It leaves none of them in the page cache."""
    uncache(paths)
    buffer, done, began = bytearray(PIECE_BYTES), 0, time.monotonic()
    for path in paths:
        with path.open("rb", buffering=0) as file:
            while done < FLOOR_BYTES and (count := file.readinto(buffer)):
                done += count
    rate = done / (time.monotonic() - began)
    uncache(paths)
    return rate


def write_rate(folder: str, size: int) -> float:
    piece = os.urandom(PIECE_BYTES)
    with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
        began = time.monotonic()
        for _ in range(size // PIECE_BYTES):
            file.write(piece)
        os.fsync(file.fileno())
        return size / (time.monotonic() - began)


@contextlib.contextmanager
def calling(
    arguments: argparse.Namespace, pool: int, *flags: str
) -> Iterator[tuple[Server, attnd.Client, Bystanders]]:
    """The server's pool holds `pool` bytes, beside what it keeps free and the others' pages."""
    pool += min(pool // 31, 256 * MIB) + (40 * MIB if arguments.device != "cpu" else 2 * MIB)
    with (
        tempfile.TemporaryDirectory() as folder,
        serving(
            *(arguments.server, "--listen=127.0.0.1:0", f"--device={arguments.device}"),
            *(f"--cache-memory={pool}", f"--spill-folder={arguments.folder}", *flags),
            f"--shared-memory-socket={folder}/regions",
        ) as server,
        attnd.Client(server.address, shared_memory=f"{folder}/regions") as client,
        Bystanders(server, f"{folder}/regions", 64 if arguments.device == "cpu" else 4096) as other,
    ):
        yield server, client, other


def measure_memory(arguments: argparse.Namespace, size: int) -> None:
    """The pool holds four contexts. More take turns, so each has been evicted before its turn."""
    floor = copy_rate(arguments.device)
    both_ways = floor / 2 if arguments.device == "cpu" else duplex_rate(arguments.device)
    print(f"plain copies both ways at once: {both_ways / floor:.2f} of one way's rate")
    traffic = Traffic()
    flags = [f"--spill-memory={int(size * arguments.host_contexts)}", "--spill-disk=0"]
    flags += ["--data=none", f"--metrics-listen=127.0.0.1:{traffic.port}"]
    with calling(arguments, 4 * size, *flags) as (_, client, other):
        turns: collections.deque[Context] = collections.deque()

        def prefill(how: str, contexts: int) -> None:
            began = time.monotonic()
            while len(turns) < contexts:
                turns.append(Context(client, size))
            ended = time.monotonic()
            print(f"prefills {how}, {ended - began:.1f} s\n  {other.describe([(began, ended)])}")

        def bring_back(how: str, pause: float, rounds: int) -> None:
            spans, went = [], []
            for _ in range(rounds):
                time.sleep(pause)
                before = traffic.moved()
                spans.append(turns[0].come_back())
                came, gone = traffic.moved() - before
                if came < 0.99 * size:
                    sys.exit(f"only {came:.0f} bytes of a context had left the device")
                went.append(f"{gone / GIB:.1f}")
                turns.rotate(-1)
            other.report(f"host memory, one of {len(turns)} {how}", size, spans, floor)
            print(f"  GiB that went out meanwhile: {' '.join(went)}")

        prefill("that move no page", 3)
        prefill("that fill the pool and spill", 5)
        span = timed(traffic.wait_until_still)
        print(f"copying ahead, {span[1] - span[0]:.1f} s\n  {other.describe([span])}")
        bring_back("after a pause", PAUSE_SECONDS, arguments.rounds)
        # Each further context leaves the host less room for copies of resident pages.
        for contexts in range(5, int(4 + arguments.host_contexts) + 1):
            while len(turns) < contexts:
                turns.append(Context(client, size))
            bring_back("straight after another", 0, contexts + arguments.rounds)
        turns.pop().close()
        bring_back("into free room", 0, 1)


def measure_spill_file(arguments: argparse.Namespace, size: int) -> None:
    flags = ["--spill-memory=0", f"--spill-disk={2 * size}", "--data=none"]
    with calling(arguments, size, *flags) as (server, client, other):
        first = Context(client, size)
        Context(client, size).close()
        links = Path(f"/proc/{server.pid}/fd").iterdir()
        floor = read_rate([x for x in links if "attnd-spill-" in str(x.resolve())])
        other.report("spill file, into free room", size, [first.come_back()], floor)


def measure_saving(arguments: argparse.Namespace, size: int) -> None:
    q = noise(1, KV_HEADS, HEAD_SIZE)
    k = noise(PIECE_BYTES // TOKEN_BYTES, KV_HEADS, HEAD_SIZE)
    with tempfile.TemporaryDirectory(dir=arguments.folder) as data:
        flags = ["--spill-memory=0", "--spill-disk=0", f"--data={data}"]
        with calling(arguments, size, *flags) as (_, client, other), client.cache() as cache:
            for piece in range(size // PIECE_BYTES):
                cache.append(k, k, layer=piece % LAYERS)
            outs = [cache.attention(q, layer=layer).tobytes() for layer in range(LAYERS)]
            floor = write_rate(data, min(size, FLOOR_BYTES))
            other.report("saving", size, [timed(lambda: cache.save("large"))], floor)
        # On another server, which has none of its pages.
        with calling(arguments, size, *flags) as (_, client, other):
            floor = read_rate(list(Path(data).glob("blobs/*")))
            began = time.monotonic()
            with client.open("large") as cache:
                if [cache.attention(q, layer=layer).tobytes() for layer in range(LAYERS)] != outs:
                    sys.exit("the context was opened with other bits")
                other.report("saved context", size, [(began, time.monotonic())], floor)


def compare_steps(arguments: argparse.Namespace) -> None:
    """Steps on 32k resident tokens over gRPC. Two processes of each program take turns."""
    tokens = 256 if arguments.device == "cpu" else 32768
    q, k = noise(1, 32, HEAD_SIZE), noise(tokens, KV_HEADS, HEAD_SIZE)
    flags = ["--listen=127.0.0.1:0", f"--device={arguments.device}", "--cache-memory=1GiB"]
    programs = [arguments.server, arguments.baseline] * 2
    with contextlib.ExitStack() as stack:
        caches = []
        for program in programs:
            server = stack.enter_context(serving(program, *flags, "--device-memory=1GiB"))
            caches.append(stack.enter_context(attnd.Client(server.address)).cache())
            caches[-1].append(k, k)
        times = np.zeros((len(programs), 20, 50))
        for turn in range(times.shape[1]):
            for index in np.random.default_rng(turn).permutation(len(programs)):
                caches[index].truncate(tokens)
                for step in range(times.shape[2]):
                    began = time.perf_counter()
                    caches[index].attention(q, k[:1], k[:1])
                    times[index, turn, step] = time.perf_counter() - began
    for program, each in zip(programs, times * 1e6, strict=True):
        print(f"a step on {program}: {np.median(each):.0f} us, p99 {np.quantile(each, 0.99):.0f}")
    turns = np.median(times, axis=2)
    low, middle, high = np.quantile(turns[0::2].sum(0) / turns[1::2].sum(0), [0.25, 0.5, 0.75])
    print(
        f"it takes {middle:.3f} of the baseline's time; quartiles {low:.3f}, {high:.3f}", flush=True
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--server", type=Path, required=True, help="the attnd program")
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--memory-gib", type=float, default=16, help="the context; 0 skips it")
    parser.add_argument(
        "--host-contexts",
        type=float,
        default=3.4,
        help="how many the host tier holds; 3.4 of 16 GiB is its default on a host with 128 GiB",
    )
    parser.add_argument("--rounds", type=int, default=3, help="returns from host memory")
    parser.add_argument("--disk-gib", type=float, default=16, help="the one in the spill file")
    parser.add_argument("--saved-gib", type=float, default=16, help="the one saved and opened")
    parser.add_argument("--folder", default="/var/tmp", help="on the disk to measure")
    parser.add_argument("--baseline", type=Path, help="an earlier attnd, to time steps beside")
    arguments = parser.parse_args()
    # So that `timeout` ends the servers too.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))
    if arguments.baseline:
        compare_steps(arguments)
    for measure, gib in [
        (measure_memory, arguments.memory_gib),
        (measure_spill_file, arguments.disk_gib),
        (measure_saving, arguments.saved_gib),
    ]:
        if gib:
            measure(arguments, int(gib * GIB))


if __name__ == "__main__":
    main()
