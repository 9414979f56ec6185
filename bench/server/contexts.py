"""Times opening and finding contexts among many, and prints each figure beside its target."""

import argparse
import contextlib
import itertools
import os
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from raw_calls import connect, zeros
from servers import serving

import attnd
from attnd.v1 import attention_pb2, cache_pb2, context_pb2, tensor_pb2

TOKENS = 131_072


class Caller:
    def __init__(self, address: str) -> None:
        self.address = address
        self.channel = connect(address)

    def send(self, method: str, request: Any = None) -> bytes:
        body = request if isinstance(request, bytes) else request.SerializeToString()
        call: Any = self.channel.unary_unary(f"/attnd.v1.Attnd/{method}")
        reply: bytes = call(body)
        return reply

    def cache(self, layers: int, rows: tensor_pb2.Tensor) -> bytes:
        cache: bytes = cache_pb2.CacheInfo.FromString(self.send("OpenCache", b"")).id
        for layer in range(layers):
            caches = cache_pb2.Caches(ids=cache, changes=[layer + 1], layer=layer)
            self.send("WriteCache", cache_pb2.WriteCacheRequest(k=rows, v=rows, caches=caches))
        return cache

    def save(self, cache: bytes, name: str, **fields: Any) -> None:
        self.send("SaveContext", context_pb2.SaveContextRequest(cache=cache, name=name, **fields))

    def open(self, method: str, request: Any) -> context_pb2.OpenedContext:
        return context_pb2.OpenedContext.FromString(self.send(method, request))

    def close(self, cache: bytes) -> None:
        self.send("CloseCache", cache_pb2.CacheRequest(id=cache))

    def touch(self, cache: bytes, layers: int, heads: int, size: int) -> None:
        """A step of each layer, which loads all its pages but computes with only one key."""
        for layer in range(layers):
            caches = cache_pb2.Caches(ids=cache, layer=layer)
            step = attention_pb2.AttentionRequest(
                q=zeros(1, heads, size), window_left=0, caches=caches
            )
            self.send("Attention", step)


@contextlib.contextmanager
def calling(arguments: argparse.Namespace, data: Path) -> Iterator[Caller]:
    flags = ["--listen=127.0.0.1:0", f"--device={arguments.device}", f"--data={data}"]
    with serving(arguments.server, *flags, *arguments.flags) as server:
        caller = Caller(server.address)
        with caller.channel:
            yield caller


def report(what: str, figure: str, target: str = "", met: bool = True) -> bool:
    print(f"{what:58}{figure:>34}   {target}{'' if met else '  MISSED'}", flush=True)
    return met


def evict(folder: Path) -> None:
    """From the kernel's cache."""
    os.sync()
    for path in folder.glob("*/*"):
        with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def time_opening(opening: Callable[[], attnd.Cache]) -> float:
    times = []
    for _ in range(31):
        began = time.perf_counter()
        with opening() as cache:
            times.append(time.perf_counter() - began)
            if cache.length() != TOKENS:
                sys.exit(f"the cache has {cache.length()} tokens, not {TOKENS}")
    return statistics.median(times)


def populate(caller: Caller, long: int, first: int, end: int, document: list[int]) -> None:
    """Each starts as the document does. The first `long` have all of it but their last token."""
    caches = {length: caller.cache(1, zeros(length, 1, 8)) for length in (256, TOKENS)}
    prefix = {
        length: context_pb2.SaveContextRequest(
            cache=cache, model="m", tokens=document[: length - 1]
        ).SerializeToString()
        for length, cache in caches.items()
    }

    def save(number: int) -> None:
        # Messages that are joined are merged.
        own = context_pb2.SaveContextRequest(name=str(number), tokens=[-number - 1])
        caller.send(
            "SaveContext", prefix[TOKENS if number < long else 256] + own.SerializeToString()
        )

    save(first)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(save, range(first + 1, end)))


def prepare(arguments: argparse.Namespace, root: Path, document: list[int]) -> None:
    """A folder for each count, unless it is there. Each starts as a copy of the one before."""
    for before, count in itertools.pairwise([0, *arguments.contexts]):
        data = root / str(count)
        if data.exists():
            continue
        if before:
            shutil.copytree(root / str(before), data, copy_function=os.link)
        with calling(arguments, data) as caller:
            if not before:
                cache = caller.cache(arguments.layers, zeros(TOKENS, 1, 8))
                caller.save(cache, "document", model="m", tokens=document)
            populate(caller, arguments.long, before, count, document)


def measure_start(arguments: argparse.Namespace, data: Path, document: list[int]) -> bool:
    request = context_pb2.OpenPrefixRequest(model="m", tokens=document).SerializeToString()
    # The targets are for 10,000. At more, only start-up has cause to take longer.
    met, limit = True, 2 * max(1, int(data.name) / 10_000)
    evict(data)
    for files in ("cold", "warm"):
        began = time.perf_counter()
        with calling(arguments, data) as caller:
            if caller.open("OpenPrefix", request).length != TOKENS:
                sys.exit("the document was not found")
            taken = time.perf_counter() - began
            what = f"{data.name} contexts: start to first match, {files} files"
            met &= report(what, f"{taken:.2f} s", f"under {limit:g} s", taken < limit)
            if files == "warm":
                met &= measure_opening(arguments, caller, document)
    return met


def measure_opening(arguments: argparse.Namespace, caller: Caller, document: list[int]) -> bool:
    met, array = True, np.array(document)
    other = caller.open("OpenContext", context_pb2.OpenContextRequest(name="document")).cache.id
    caller.touch(other, arguments.layers, 1, 8)
    with attnd.Client(caller.address) as client:
        openings = {
            "open": lambda: client.open("document"),
            "open_prefix of an array": lambda: client.open_prefix(array, model="m")[0],
            "open_prefix of a list": lambda: client.open_prefix(document, model="m")[0],
        }
        for state in ("open", "closed"):
            if state == "closed":
                caller.close(other)
            for name, opening in openings.items():
                taken = time_opening(opening)
                what = f"  {name}, 128k tokens, others {state}"
                met &= report(what, f"{taken * 1e3:.1f} ms", "under 10 ms", taken < 0.01)
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("server", type=Path, help="the attnd program")
    parser.add_argument("flags", nargs="*", help="more flags for it, after --")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--folder", type=Path, help="keeps the contexts for later runs")
    parser.add_argument("--contexts", type=int, nargs="+", default=[10_000, 100_000])
    parser.add_argument("--long", type=int, default=1000, help="how many have 128k tokens")
    parser.add_argument("--layers", type=int, default=32, help="of the one that is opened")
    arguments = parser.parse_args()
    document = np.random.default_rng(0).integers(0, 100_000, TOKENS).tolist()
    with tempfile.TemporaryDirectory() as temporary:
        root = arguments.folder or Path(temporary)
        prepare(arguments, root, document)
        met = [measure_start(arguments, root / str(n), document) for n in arguments.contexts]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
