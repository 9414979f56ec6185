"""Times a context's moves between the device, host memory and disk, and another caller meanwhile.

Each rate is printed beside its floor: a pinned copy, or one thread's plain reads or synced writes.
"""

import argparse
import contextlib
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
from servers import Server, serving

import attnd

GIB = 1 << 30
LAYERS, KV_HEADS, HEAD_SIZE = 32, 8, 128
TOKEN_BYTES = 2 * KV_HEADS * HEAD_SIZE * 2
# A context is so many caches that step together. They are sent the same keys, but share no page.
CACHES = 32
PIECE_BYTES = 8 << 20
# Plain reads and writes are timed on at most this much.
FLOOR_BYTES = 4 * GIB

Span = tuple[float, float]


def noise(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape, np.float32).astype(np.float16)


def timed(work: Callable[[], object]) -> Span:
    began = time.monotonic()
    work()
    return began, time.monotonic()


def rate_of(size: int, span: Span) -> float:
    return size / (span[1] - span[0])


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


def decode(address: str, socket: str, tokens: int, pipe: Connection) -> None:
    """Steps for ever. When asked, it sends when each step since the last time began and ended."""
    q, k = noise(1, 32, HEAD_SIZE), noise(tokens, KV_HEADS, HEAD_SIZE)
    steps = []
    with attnd.Client(address, shared_memory=socket) as client, client.cache() as cache:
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

    def __init__(self, server: Server, socket: str, tokens: int) -> None:
        spawn = multiprocessing.get_context("spawn")
        self.pipes, self.processes = [], []
        for way in ("", socket):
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
        self.idle = self.p99s(timed(lambda: time.sleep(0.7)))

    def __enter__(self) -> "Bystanders":
        return self

    def __exit__(self, *exception: object) -> None:
        for process in self.processes:
            process.kill()

    def p99s(self, span: Span) -> list[float]:
        found = []
        for pipe in self.pipes:
            pipe.send("report")
            began, ended = np.array(pipe.recv()).T
            during = (ended > span[0]) & (began < span[1])
            found.append(float(np.quantile((ended - began)[during], 0.99)))
        return found

    def report(self, name: str, size: int, span: Span, floor: float) -> None:
        rate = rate_of(size, span)
        others = [
            f"{way} {p99 * 1e6:.0f} us = {p99 / idle:.2f}x"
            for way, p99, idle in zip(("gRPC", "shared"), self.p99s(span), self.idle, strict=True)
        ]
        print(
            f"{name:42} {size / GIB:5.2f} GiB  {rate / 1e9:5.2f} GB/s of {floor / 1e9:5.2f}"
            f" = {rate / floor:.2f}x  others' p99 over idle: {', '.join(others)}",
            flush=True,
        )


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
    arguments: argparse.Namespace, size: int, memory: int = 0, disk: int = 0, data: str = "none"
) -> Iterator[tuple[Server, attnd.Client, Bystanders]]:
    """The server's pool holds one context and a little more."""
    with (
        tempfile.TemporaryDirectory() as folder,
        serving(
            *(arguments.server, "--listen=127.0.0.1:0", f"--device={arguments.device}"),
            *(f"--cache-memory={size * 17 // 16}", f"--spill-folder={arguments.folder}"),
            *(f"--spill-memory={memory}", f"--spill-disk={disk}", f"--data={data}"),
            f"--shared-memory-socket={folder}/regions",
        ) as server,
        attnd.Client(server.address, shared_memory=f"{folder}/regions") as client,
        Bystanders(server, f"{folder}/regions", 64 if arguments.device == "cpu" else 4096) as other,
    ):
        yield server, client, other


def measure_memory(arguments: argparse.Namespace, size: int) -> None:
    floor = copy_rate(arguments.device)
    if arguments.device != "cpu":
        rate = duplex_rate(arguments.device)
        print(f"plain copies both ways at once: {rate / 1e9:.2f} GB/s each = {rate / floor:.2f}x")
    with calling(arguments, size, memory=2 * size) as (_, client, other):

        def bring_back(context: Context, how: str) -> None:
            other.report(f"host memory, {how}", size, context.come_back(), floor)

        first, second = Context(client, size), Context(client, size)
        # Users pause, and the server copies pages out meanwhile.
        time.sleep(arguments.pause)
        for context in (first, second):
            bring_back(context, "pushing out a copied one")
        second.close()
        bring_back(first, "into free room")
        # Three fill both tiers, so the one on the device can have no copy.
        for context in (first, Context(client, size), Context(client, size)):
            bring_back(context, "changing places with one")


def measure_spill_file(arguments: argparse.Namespace, size: int) -> None:
    with calling(arguments, size, disk=2 * size) as (server, client, other):
        first = Context(client, size)
        Context(client, size).close()
        links = Path(f"/proc/{server.pid}/fd").iterdir()
        floor = read_rate([x for x in links if "attnd-spill-" in str(x.resolve())])
        other.report("spill file, into free room", size, first.come_back(), floor)


def measure_saving(arguments: argparse.Namespace, size: int) -> None:
    q = noise(1, KV_HEADS, HEAD_SIZE)
    k = noise(PIECE_BYTES // TOKEN_BYTES, KV_HEADS, HEAD_SIZE)
    with tempfile.TemporaryDirectory(dir=arguments.folder) as data:
        with calling(arguments, size, data=data) as (_, client, other), client.cache() as cache:
            for piece in range(size // PIECE_BYTES):
                cache.append(k, k, layer=piece % LAYERS)
            outs = [cache.attention(q, layer=layer).tobytes() for layer in range(LAYERS)]
            floor = write_rate(data, min(size, FLOOR_BYTES))
            other.report("saving", size, timed(lambda: cache.save("large")), floor)
        # On another server, which has none of its pages.
        with calling(arguments, size, data=data) as (_, client, other):
            floor = read_rate(list(Path(data).glob("blobs/*")))
            began = time.monotonic()
            with client.open("large") as cache:
                if [cache.attention(q, layer=layer).tobytes() for layer in range(LAYERS)] != outs:
                    sys.exit("the context was opened with other bits")
                other.report("saved context", size, (began, time.monotonic()), floor)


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
    parser.add_argument("--pause", type=float, default=5, help="seconds before one comes back")
    parser.add_argument("--disk-gib", type=float, default=16, help="likewise, in the spill file")
    parser.add_argument("--saved-gib", type=float, default=16, help="likewise, saved and opened")
    parser.add_argument("--folder", default="/var/tmp", help="on the disk to measure")
    parser.add_argument("--baseline", type=Path, help="an earlier attnd, to time steps beside")
    arguments = parser.parse_args()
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
