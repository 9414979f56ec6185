"""Times a context's way back from host memory and from disk, and another caller's steps meanwhile.

Each rate is printed beside its floor: a pinned copy, or plain reads of the spill file.
"""

import argparse
import contextlib
import multiprocessing
import os
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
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
READ_BYTES = 8 << 20

Span = tuple[float, float]


def noise(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape, np.float32).astype(np.float16)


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
    """Steps until it is told to stop, and then sends when each step began and ended."""
    q, k = noise(1, 32, HEAD_SIZE), noise(tokens, KV_HEADS, HEAD_SIZE)
    steps = []
    with attnd.Client(address) as client, client.cache() as cache:
        cache.append(k, k)
        pipe.send("ready")
        while not pipe.poll():
            for _ in range(128):
                began = time.monotonic()
                cache.attention(q, k[:1], k[:1])
                steps.append((began, time.monotonic()))
            cache.truncate(tokens)
    pipe.send(steps)


@dataclass
class Row:
    name: str
    size: int
    span: Span
    floor: float
    target: float


@contextlib.contextmanager
def reporting(server: Server, tokens: int) -> Iterator[list[Row]]:
    """Runs the other caller, and at the end prints the rows."""
    spawn = multiprocessing.get_context("spawn")
    pipe, theirs = spawn.Pipe()
    other = spawn.Process(target=decode, args=(server.address, tokens, theirs), daemon=True)
    other.start()
    theirs.close()
    pipe.recv()
    time.sleep(0.2)
    idle = (time.monotonic(), time.monotonic() + 1)
    time.sleep(1)
    rows: list[Row] = []
    yield rows
    pipe.send("stop")
    began, ended = np.array(pipe.recv()).T
    other.join()

    def p99(span: Span) -> float:
        return float(np.quantile((ended - began)[(ended > span[0]) & (began < span[1])], 0.99))

    for row in rows:
        rate = row.size / (row.span[1] - row.span[0])
        print(
            f"{row.name:36} {row.size / GIB:5.2f} GiB  {rate / 1e9:5.1f} GB/s of"
            f" {row.floor / 1e9:5.1f} = {rate / row.floor:.2f}x (target {row.target}x)"
            f"  other's p99 {p99(row.span) * 1e6:.0f} us of {p99(idle) * 1e6:.0f} idle"
            f" = {p99(row.span) / p99(idle):.2f}x (target 2x)",
            flush=True,
        )


def copy_rate(device: str) -> float:
    if device == "cpu":
        source, target = np.ones((2, GIB // 4), np.uint8)
        began = time.monotonic()
        target[:] = source
        return source.size / (time.monotonic() - began)
    # The other caller's process imports this file, and should not wait for PyTorch.
    import torch
    from machine import pinned_copy_rate

    return pinned_copy_rate(torch.device(device))


def open_uncached(server: Server) -> int:
    """The server's spill file, with none of it in the page cache."""
    links = Path(f"/proc/{server.pid}/fd").iterdir()
    file = os.open(next(x for x in links if "attnd-spill-" in str(x.resolve())), os.O_RDONLY)
    os.fsync(file)
    os.posix_fadvise(file, 0, 0, os.POSIX_FADV_DONTNEED)
    return file


def read_rate(server: Server) -> float:
    buffer, done = bytearray(READ_BYTES), 0
    with open(open_uncached(server), "rb", buffering=0) as file:
        began = time.monotonic()
        while count := file.readinto(buffer):
            done += count
        return done / (time.monotonic() - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--server", type=Path, required=True, help="the attnd program")
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--memory-gib", type=float, default=16, help="the context; 0 skips it")
    parser.add_argument("--disk-gib", type=float, default=4, help="likewise")
    parser.add_argument("--folder", default="/var/tmp", help="for the spill file")
    arguments = parser.parse_args()
    tokens = 64 if arguments.device == "cpu" else 4096

    def start(size: int, memory: int, disk: int) -> contextlib.AbstractContextManager[Server]:
        """Its pool holds one context and a little more."""
        return serving(
            *(arguments.server, "--listen=127.0.0.1:0", f"--device={arguments.device}"),
            *(f"--cache-memory={size * 33 // 32}", f"--spill-folder={arguments.folder}"),
            *(f"--spill-memory={memory}", f"--spill-disk={disk}"),
        )

    if size := int(arguments.memory_gib * GIB):
        floor = copy_rate(arguments.device)
        with (
            start(size, size * 9 // 8, 0) as server,
            attnd.Client(server.address) as client,
            reporting(server, tokens) as rows,
        ):
            first, second = Context(client, size), Context(client, size)
            first.come_back()
            rows.append(
                Row("host memory, pushing another out", size, second.come_back(), floor, 0.8)
            )
            second.close()
            rows.append(Row("host memory, into free room", size, first.come_back(), floor, 0.8))

    if size := int(arguments.disk_gib * GIB):
        with (
            start(size, 0, 2 * size) as server,
            attnd.Client(server.address) as client,
            reporting(server, tokens) as rows,
        ):
            first = Context(client, size)
            Context(client, size).close()
            floor = read_rate(server)
            os.close(open_uncached(server))
            rows.append(Row("disk, into free room", size, first.come_back(), floor, 0.7))


if __name__ == "__main__":
    main()
