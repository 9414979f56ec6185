"""Times what a Python caller waits for, each beside its floor in the same run.

`steps`: one step on 32k tokens through shared memory and over gRPC, and one step of 64 caches.
`bulk`: append, import and export of 1 GiB. `cpu`: a small step on a CPU server, and a health check.
"""

import argparse
import contextlib
import itertools
import queue
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import grpc
import machine
import ml_dtypes
import numpy as np
import raw_calls
import torch
from servers import serving

import attnd
from attnd.v1 import attention_pb2, attnd_pb2, cache_pb2

HEADS, KV_HEADS, HEAD_SIZE = 32, 8, 128
TOKEN_BYTES = 2 * KV_HEADS * HEAD_SIZE * 2
CACHES = 64
CONNECTIONS = 4
MESSAGE_BYTES = 4 << 20
ROUNDS = 20

Call = Callable[[], object]


@contextlib.contextmanager
def clients(server: Path, *flags: str) -> Iterator[tuple[attnd.Client, attnd.Client]]:
    """Of one new server: through shared memory, and over gRPC."""
    with tempfile.TemporaryDirectory() as folder:
        socket = f"{folder}/regions"
        own = "--listen", "127.0.0.1:0", "--data", folder, "--shared-memory-socket", socket
        with (
            serving(server, *own, *flags) as running,
            attnd.Client(running.address, shared_memory=socket) as near,
            attnd.Client(running.address, shared_memory="") as far,
        ):
            yield near, far


def medians(calls: Mapping[str, Call], seconds: float) -> dict[str, float]:
    """In milliseconds. Each runs for that long in all, in turns with the others."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _, (name, call) in itertools.product(range(ROUNDS), calls.items()):
        call()
        now = time.perf_counter()
        end = now + seconds / ROUNDS
        while now < end:
            call()
            before, now = now, time.perf_counter()
            times[name].append(now - before)
    return {name: 1e3 * statistics.median(each) for name, each in times.items()}


def noise(*shape: int) -> np.ndarray:
    """Of bfloat16. Its rows repeat with a period that divides no piece of a transfer."""
    period = np.random.default_rng(0).standard_normal((min(shape[0], 1009), *shape[1:]), np.float32)
    bits = period.astype(ml_dtypes.bfloat16).view(np.uint16)
    return np.asarray(np.resize(bits, shape).view(ml_dtypes.bfloat16))


def kinds(sequences: int, device: torch.device) -> dict[str, list[Any]]:
    """A step's q, k and v, in each kind of tensor."""
    shapes = [(sequences, 1, heads, HEAD_SIZE) for heads in (HEADS, KV_HEADS, KV_HEADS)]
    arrays = [noise(*shape) for shape in shapes]
    tensors = [torch.from_numpy(x.view(np.int16)).view(torch.bfloat16) for x in arrays]
    found: dict[str, list[Any]] = {"NumPy": arrays, "PyTorch": tensors}
    return found | ({"GPU": [x.to(device) for x in tensors]} if device.type == "cuda" else {})


def step(client: attnd.Client, caches: list[attnd.Cache], inputs: list[Any], **more: Any) -> Any:
    layout: Any = None if isinstance(inputs[0], list) else "blhd"
    return client.attention(*inputs, caches=caches, layout=layout, causal=True, **more)


def server_times(call: Callable[..., Any]) -> tuple[float, float]:
    """Its kernels, and those with its copies and its wait for a slot, in milliseconds."""
    reports = [call(return_report=True)[1] for _ in range(21)]
    totals = [x.queue_seconds + x.copy_seconds + x.compute_seconds for x in reports]
    return 1e3 * statistics.median(x.compute_seconds for x in reports), 1e3 * statistics.median(
        totals
    )


def raw_step(q: tuple[int, ...], k: tuple[int, ...], cache: bytes = bytes(24)) -> bytes:
    """It ends with its change number. The echo answers with its q."""
    keys, caches = raw_calls.zeros(*k), cache_pb2.Caches(ids=cache, changes=[1])
    request = attention_pb2.AttentionRequest(
        q=raw_calls.zeros(*q), k=keys, v=keys, layout="LAYOUT_BLHD", causal=True, caches=caches
    )
    return attnd_pb2.Call(attention=request).SerializeToString()


def raw_steps(q: tuple[int, ...], k: tuple[int, ...], cache: bytes) -> Iterator[bytes]:
    start = raw_step(q, k, cache)[:-8]
    return (start + change.to_bytes(8, "little") for change in itertools.count(1))


@contextlib.contextmanager
def bare_stream(address: str, messages: Iterator[bytes]) -> Iterator[Call]:
    outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
    with raw_calls.connect(address) as channel:
        replies = raw_calls.start(channel, "Steps", iter(outbox.get, None), timeout=3600)

        def exchange() -> Any:
            outbox.put(next(messages))
            return next(replies)

        yield exchange
        if refusal := attnd_pb2.StepReply.FromString(exchange()).message:
            sys.exit(refusal)
        outbox.put(None)


def steps(near: attnd.Client, far: attnd.Client, echo: str, options: argparse.Namespace) -> None:
    context, inputs = near.cache(), kinds(1, options.device)
    context.append(*[noise(options.tokens, KV_HEADS, HEAD_SIZE)] * 2)
    calls: dict[str, Call] = {
        f"{way}, {kind}": partial(step, client, [context.fork()], tensors)
        for way, client in (("same host", near), ("gRPC", far))
        for kind, tensors in inputs.items()
    }
    outs: list[Any] = [call() for call in calls.values()]
    bits = [x if isinstance(x, np.ndarray) else x.cpu().view(torch.int16).numpy() for x in outs]
    if len({x.tobytes() for x in bits}) > 1:
        sys.exit("the steps differ in their bits")
    kernels, own = server_times(calls["same host, NumPy"])
    if on_gpu := inputs.get("GPU"):
        # The driver then switches between the two processes, as it does for any model on that GPU.
        busy, gpu_step = on_gpu[0].clone(), calls["same host, GPU"]
        calls["GPU, after a kernel"] = lambda: (busy.neg_(), gpu_step())
    q, k = (x.shape for x in inputs["NumPy"][:2])
    with (
        context.fork() as fork,
        bare_stream(echo, itertools.repeat(raw_step(q, k))) as bare,
        bare_stream(far.address, raw_steps(q, k, fork._handle.id)) as raw,
    ):
        times = medians({**calls, "bare": bare, "raw": raw}, options.seconds)
    print(f"A step on {options.tokens} tokens, in ms. Kernels {kernels:.3f}, the server's own time")
    print(f"{own:.3f}, and a bare grpcio stream to the echo {times['bare']:.3f}")
    print(f"  {'bare stream to attnd':21} {times['raw']:7.3f}")
    for name in calls:
        ratio = f"  less the server's time, {(times[name] - own) / times['bare']:.2f}x the stream"
        print(f"  {name:21} {times[name]:7.3f}{ratio * name.startswith('gRPC')}")

    forms = kinds(CACHES, options.device)
    # Each item has memory of its own.
    forms |= {
        f"{kind} lists": [[item + item for item in x] for x in tensors]
        for kind, tensors in forms.items()
    }
    forks = [context.fork() for _ in range(CACHES)]
    calls = {f"same host, {form}": partial(step, near, forks, x) for form, x in forms.items()}
    calls["gRPC, NumPy"] = partial(step, far, forks, forms["NumPy"])
    kernels, own = server_times(calls["same host, NumPy"])
    print(
        f"A step of {CACHES} forks of that. Kernels {kernels:.3f}, the server's own time {own:.3f}"
    )
    q, k = (x.shape for x in forms["NumPy"][:2])
    with bare_stream(echo, itertools.repeat(raw_step(q, k))) as bare:
        times = medians({**calls, "bare stream to the echo": bare}, options.seconds / 2)
    for name, taken in times.items():
        more = f"  {taken - kernels:.3f} more than its kernels"
        print(f"  {name:26} {taken:7.3f}{more * (name in calls)}")
    for cache in context, *forks:
        cache.close()


def rate(size: int, call: Call, runs: int) -> str:
    """The median, and the first, which opens the connections or the regions."""
    rates = []
    for _ in range(runs + 1):
        began = time.perf_counter()
        result = call()
        rates.append(size / (time.perf_counter() - began) / 1e9)
        if isinstance(result, attnd.Cache):
            result.close()
        del result
    return f"{statistics.median(rates[1:]):6.2f} (first {rates[0]:.2f})"


def on_each(channels: list[grpc.Channel], method: str, sent: list[list[list[bytes]]]) -> None:
    """Each channel makes its calls in turn, and drops what comes back."""

    def work(channel: grpc.Channel, calls: list[list[bytes]]) -> None:
        for messages in calls:
            for _ in raw_calls.start(channel, method, messages):
                pass

    with ThreadPoolExecutor(len(channels)) as pool:
        list(pool.map(work, channels, sent))


def raw_reads(cache: bytes, tokens: int, count: int) -> list[bytes]:
    caches = cache_pb2.Caches(ids=cache)
    spans = ({"caches": caches, "first": i, "count": count} for i in range(0, tokens, count))
    return [attnd_pb2.ChunkedRequest(header={"read_cache": x}).SerializeToString() for x in spans]


def bulk(near: attnd.Client, far: attnd.Client, echo: str, options: argparse.Namespace) -> None:
    size, tokens = options.bulk_mib << 20, (options.bulk_mib << 20) // TOKEN_BYTES
    k = noise(tokens, KV_HEADS, HEAD_SIZE)
    v = k[::-1].copy()
    timed = partial(rate, size, runs=options.runs)

    def append(client: attnd.Client, *tensors: Any) -> attnd.Cache:
        cache = client.cache()
        cache.append(*tensors)
        return cache

    print(f"{options.bulk_mib} MiB, in GB/s")
    for way, client in ("same host", near), ("gRPC", far):
        print(f"  {way + ', append':21} {timed(partial(append, client, k, v))}")
        with append(client, k, v) as cache:
            print(f"  {way + ', export':21} {timed(cache.export)}")
            exported = cache.export()
        print(f"  {way + ', import':21} {timed(partial(client.cache, exported))}", flush=True)
        with client.cache(exported) as cache:
            back = cache.export()
        if not all(
            np.array_equal(back[f"{n}.0"], x.view(np.uint16)) for n, x in (("k", k), ("v", v))
        ):
            sys.exit("the keys and values came back with other bits")
        del exported, back

    with contextlib.ExitStack() as stack, append(near, k, v) as cache:
        up, down = (
            [stack.enter_context(raw_calls.connect(address)) for _ in range(CONNECTIONS)]
            for address in (echo, far.address)
        )
        messages = [raw_step((1,), (MESSAGE_BYTES // 4,))] * (size // MESSAGE_BYTES // CONNECTIONS)
        send = partial(on_each, up, "Steps", [[messages]] * CONNECTIONS)
        print(f"  bare grpcio, up       {timed(send)}")
        for reads in 2 * CONNECTIONS, 8 * CONNECTIONS:
            messages = raw_reads(cache._handle.id, tokens, tokens // reads)
            sent = [[[x] for x in messages[i::CONNECTIONS]] for i in range(CONNECTIONS)]
            receive = partial(on_each, down, "Chunked", sent)
            print(f"  bare grpcio, down     {timed(receive)}  in {reads} reads", flush=True)
    print(f"  one thread's copy     {rate(k.nbytes, partial(np.copyto, v, k), options.runs)}")


def cpu(server: Path, options: argparse.Namespace) -> None:
    with clients(server, "--device", "cpu") as (near, far), raw_calls.connect(far.address) as bare:
        x = np.ones((1, 4, 64), np.float32)
        calls: dict[str, Call] = {
            way: partial(client.cache(keep={0: 64}).attention, x, x, x, window=(64, 0))
            for way, client in (("same host", near), ("gRPC", far))
        }
        check: Any = bare.unary_unary("/grpc.health.v1.Health/Check")
        times = medians(calls | {"health": partial(check, b"")}, options.seconds)
    print(f"A step on 64 keys, on a CPU server. A bare health check {times['health']:.3f}")
    for name in calls:
        print(f"  {name:21} {times[name]:7.3f}  {times[name] / times['health']:.2f}x the check")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help="any of steps, bulk and cpu; default: all")
    parser.add_argument("--programs", type=Path, required=True, help="such as build/test/bin")
    parser.add_argument("--device", type=torch.device, default="cuda:0")
    parser.add_argument("--tokens", type=int, default=32768)
    parser.add_argument("--bulk-mib", type=int, default=1024)
    parser.add_argument("--seconds", type=float, default=1, help="for each kind of step")
    parser.add_argument("--runs", type=int, default=5, help="of each transfer")
    options = parser.parse_args()
    rows, server = options.rows or ["steps", "bulk", "cpu"], options.programs / "attnd"
    if unknown := set(rows) - {"steps", "bulk", "cpu"}:
        parser.error(f"there is no row {unknown.pop()}")

    print(f"{machine.describe(options.device)}, grpcio {grpc.__version__}")
    if chosen := [measure for measure in (steps, bulk) if measure.__name__ in rows]:
        flags = "--device", str(options.device), "--cache-memory", f"{4 * options.bulk_mib}MiB"
        with (
            clients(server, *flags) as (near, far),
            serving(options.programs / "echo_server") as echo,
        ):
            for measure in chosen:
                measure(near, far, echo.address, options)
    if "cpu" in rows:
        cpu(server, options)


if __name__ == "__main__":
    main()
