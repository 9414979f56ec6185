"""Servers and inputs for the tests."""

import asyncio
import contextlib
import os
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import ml_dtypes
import numpy as np
import oracle
import torch

ROOT = Path(__file__).resolve().parents[2]
DEVICE = os.environ.get("ATTND_TEST_DEVICE", "cpu")
DTYPES = [np.float32, np.float16, ml_dtypes.bfloat16]
NO_SPILL = ["--spill-memory", "0", "--spill-disk", "0"]
HAS_GPU = Path("/dev/nvidiactl").exists()


def server_binary():
    assert "ATTND_SERVER" in os.environ, "set ATTND_SERVER to the path of the attnd binary"
    return os.environ["ATTND_SERVER"]


class Server:
    """The real server on a free loopback port. `output` is what it printed until it was ready."""

    def __init__(self, *flags, device=DEVICE, listen="127.0.0.1:0", prefix=(), env=None):
        command = [*prefix, server_binary(), "--listen", listen, "--device", device, *flags]
        # Or each cache that a test leaves open would hold up the server's end.
        environment = {"ATTND_DRAIN_SECONDS": "0"} | dict(os.environ) | (env or {})
        if device != "cpu":
            # Several servers share the card.
            environment.setdefault("ATTND_CACHE_MEMORY", "4GiB")
        self.process = subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=environment
        )
        self.output = ""
        for line in self.process.stdout:
            self.output += line
            if line.startswith("listening on "):
                self.address = line.split()[-1]
                break
        else:
            raise AssertionError(f"attnd exited with {self.process.wait()}:\n{self.output}")
        # Keeps the pipe from filling, and shows the server's log beside a failed test.
        self._reader = ThreadPoolExecutor(1)
        self._reader.submit(lambda: [print(line, end="") for line in self.process.stdout])

    def stop(self):
        self.process.terminate()
        try:
            return self.process.wait(timeout=30)
        finally:
            self.process.kill()
            self._reader.shutdown()
            self.process.stdout.close()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.stop()


def hang(path, messages, context):
    """An answer for stub_server that never comes."""
    ended = threading.Event()
    if context.add_callback(ended.set):
        ended.wait()
    return iter(())


@contextlib.contextmanager
def stub_server(answer, options=()):
    """Gives the address of a server whose attnd methods are answer(path, messages, context)."""

    class Handler(grpc.GenericRpcHandler):
        def service(self, call):
            if call.method.startswith("/grpc.health."):
                return None
            return grpc.stream_stream_rpc_method_handler(
                lambda messages, context: answer(call.method, messages, context)
            )

    with ThreadPoolExecutor(64) as pool:
        server = grpc.server(pool, [Handler()], options=options)
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        try:
            yield f"127.0.0.1:{port}"
        finally:
            server.stop(None).wait()


def run(*command, timeout=120, **environment):
    return subprocess.run(
        command,
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=timeout,
        check=False,
    )


def program(name):
    return Path(server_binary()).with_name(name)


def run_load(address, *flags, **environment):
    """A brief run of attnd-load."""
    briefly = ["--seconds", "0.3", "--warm-up", "0"]
    return run(program("attnd-load"), "--address", address, *briefly, *flags, **environment)


def eventually(condition, seconds=30):
    """For what another thread or process does in its own time."""
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def done(result):
    """Of a call of either client."""
    return asyncio.run(result) if asyncio.iscoroutine(result) else result


def cache_use(client):
    """The server's open caches, and the bytes that they take."""
    devices = client.info().devices
    return sum(d.caches for d in devices), sum(d.cache_bytes_used for d in devices)


def normal(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32).astype(dtype)


def qkv(*shape, dtype=np.float32):
    return [normal(*shape, dtype=dtype, seed=seed) for seed in range(3)]


def sequences(q_lens, kv_lens, dtype=np.float32):
    """Lists of q, k and v, with 4 query heads to 2, and head sizes 16 and 8."""
    return [
        [normal(length, *tail, dtype=dtype, seed=i) for i, length in enumerate(lengths)]
        for lengths, tail in ((q_lens, (4, 16)), (kv_lens, (2, 16)), (kv_lens, (2, 8)))
    ]


def tokens(length, dtype=np.float32):
    """One sequence's q, k and v, with the heads and sizes of `sequences`."""
    return [x[0] for x in sequences([length], [length], dtype)]


def rows(arrays, start, stop):
    return [array[start:stop] for array in arrays]


def random_mask(shape, dtype):
    values = normal(*shape, seed=7)
    return (
        values > -0.5 if dtype is bool else np.where(values > -0.5, values, -np.inf).astype(dtype)
    )


def delta_inputs(length, heads=(2, 2, 4), sizes=(16, 8), dtype=np.float32, seed=0):
    """One sequence's q, k, v, g and beta, with unit-length k. `heads` are q's, k's and v's."""
    q, k, v = (
        normal(length, count, size, seed=3 * seed + i)
        for i, (count, size) in enumerate(zip(heads, (sizes[0], *sizes), strict=True))
    )
    k /= np.linalg.norm(k, axis=-1, keepdims=True)
    fall, beta = np.random.default_rng(seed).random((2, length, max(heads[1:])), np.float32)
    return [q.astype(dtype), k.astype(dtype), v.astype(dtype), -0.2 * fall, beta]


def pad(arrays, length):
    """A [batch, length, ...] array whose padding is NaN, or True."""
    padded = np.full((len(arrays), length, *arrays[0].shape[1:]), np.nan, arrays[0].dtype)
    for row, array in zip(padded, arrays, strict=True):
        row[: len(array)] = array
    return padded


def tolerance(out):
    return oracle.TOLERANCES[str(out.dtype).removeprefix("torch.")]


def assert_close(out, reference):
    assert oracle.relative_error(out, reference) < tolerance(out)


def assert_delta_close(results, references):
    """For pairs of out and state, which are both promised twice the tolerance of out's dtype."""
    for result, reference in zip(results, references, strict=True):
        assert oracle.relative_error(result, reference) < 2 * tolerance(results[0])


def assert_matches(results, references):
    """For pairs of out and lse."""
    assert_close(results[0], references[0])
    torch.testing.assert_close(oracle.exact(results[1]), references[1], rtol=1e-4, atol=1e-4)


def assert_same(result, expected):
    assert torch.equal(oracle.exact(result), oracle.exact(expected))
