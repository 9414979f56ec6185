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


def decode(address: str, tokens: int, pipe: Connection) -> None:
    """Steps for ever. When asked, it sends when each step since the last time began and ended."""
    q, k = noise(1, 32, HEAD_SIZE), noise(tokens, KV_HEADS, HEAD_SIZE)
    steps = []
    with attnd.Client(address) as client, client.cache() as cache:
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


class Bystander:
    """Another caller, whose pages are all on the device."""

    def __init__(self, server: Server, tokens: int) -> None:
        spawn = multiprocessing.get_context("spawn")
        self.pipe, theirs = spawn.Pipe()
        self.process = spawn.Process(target=decode, args=(server.address, tokens, theirs))
        self.process.daemon = True
        self.process.start()
        theirs.close()
        self.pipe.recv()
        time.sleep(0.2)
        self.idle = self.p99(timed(lambda: time.sleep(1)))

    def __enter__(self) -> "Bystander":
        return self

    def __exit__(self, *exception: object) -> None:
        self.process.kill()

    def p99(self, span: Span) -> float:
        self.pipe.send("report")
        began, ended = np.array(self.pipe.recv()).T
        return float(np.quantile((ended - began)[(ended > span[0]) & (began < span[1])], 0.99))

    def report(self, name: str, size: int, span: Span, floor: float, target: float) -> None:
        rate, p99 = rate_of(size, span), self.p99(span)
        print(
            f"{name:40} {size / GIB:5.2f} GiB  {rate / 1e9:5.2f} GB/s of {floor / 1e9:5.2f}"
            f" = {rate / floor:.2f}x (target {target}x)  other's p99 {p99 * 1e6:.0f} us of"
            f" {self.idle * 1e6:.0f} idle = {p99 / self.idle:.2f}x (target 2x)",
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
            while count := file.readinto(buffer):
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
) -> Iterator[tuple[Server, attnd.Client, Bystander]]:
    """The server's pool holds one context and a little more."""
    with (
        serving(
            *(arguments.server, "--listen=127.0.0.1:0", f"--device={arguments.device}"),
            *(f"--cache-memory={size * 17 // 16}", f"--spill-folder={arguments.folder}"),
            *(f"--spill-memory={memory}", f"--spill-disk={disk}", f"--data={data}"),
        ) as server,
        attnd.Client(server.address) as client,
        Bystander(server, 64 if arguments.device == "cpu" else 4096) as other,
    ):
        yield server, client, other


def measure_memory(arguments: argparse.Namespace, size: int) -> None:
    floor = copy_rate(arguments.device)
    memory = int(size * arguments.host_room)
    with calling(arguments, size, memory=memory) as (_, client, other):
        first, second = Context(client, size), Context(client, size)
        # Users pause, and the server copies pages out meanwhile if the host has room.
        time.sleep(arguments.pause)
        for context in (first, second):
            other.report("host memory, pushing another out", size, context.come_back(), floor, 0.8)
        second.close()
        other.report("host memory, into free room", size, first.come_back(), floor, 0.8)


def measure_spill_file(arguments: argparse.Namespace, size: int) -> None:
    with calling(arguments, size, disk=2 * size) as (server, client, other):
        first = Context(client, size)
        Context(client, size).close()
        links = Path(f"/proc/{server.pid}/fd").iterdir()
        floor = read_rate([x for x in links if "attnd-spill-" in str(x.resolve())])
        other.report("spill file, into free room", size, first.come_back(), floor, 0.7)


def measure_saving(arguments: argparse.Namespace, size: int) -> None:
    q = noise(1, KV_HEADS, HEAD_SIZE)
    k = noise(size // (LAYERS * TOKEN_BYTES), KV_HEADS, HEAD_SIZE)
    with tempfile.TemporaryDirectory(dir=arguments.folder) as data:
        with calling(arguments, size, data=data) as (_, client, other), client.cache() as cache:
            outs = [cache.attention(q, k, k, layer=layer).tobytes() for layer in range(LAYERS)]
            floor = write_rate(data, size)
            other.report("saving", size, timed(lambda: cache.save("large")), floor, 0.7)
        # On another server, which has none of its pages.
        with calling(arguments, size, data=data) as (_, client, other):
            floor = read_rate(list(Path(data).glob("blobs/*")))
            began = time.monotonic()
            with client.open("large") as cache:
                if [cache.attention(q, layer=layer).tobytes() for layer in range(LAYERS)] != outs:
                    sys.exit("the context was opened with other bits")
                other.report("saved context", size, (began, time.monotonic()), floor, 0.7)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--server", type=Path, required=True, help="the attnd program")
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--memory-gib", type=float, default=16, help="the context; 0 skips it")
    parser.add_argument("--host-room", type=float, default=2, help="--spill-memory, in contexts")
    parser.add_argument("--pause", type=float, default=5, help="seconds before one comes back")
    parser.add_argument("--disk-gib", type=float, default=16, help="likewise, in the spill file")
    parser.add_argument("--saved-gib", type=float, default=16, help="likewise, saved and opened")
    parser.add_argument("--folder", default="/var/tmp", help="on the disk to measure")
    arguments = parser.parse_args()
    for measure, gib in [
        (measure_memory, arguments.memory_gib),
        (measure_spill_file, arguments.disk_gib),
        (measure_saving, arguments.saved_gib),
    ]:
        if gib:
            measure(arguments, int(gib * GIB))


if __name__ == "__main__":
    main()
