"""Shared memory: through the clients, and as a careless caller uses the raw protocol."""

import asyncio
import contextlib
import errno
import fcntl
import json
import mmap
import os
import socket
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
import pytest
import wire
from support import (
    Server,
    assert_same,
    delta_inputs,
    eventually,
    normal,
    qkv,
    random_mask,
    run,
    run_load,
    server_binary,
)

import attnd
from attnd.v1 import attnd_pb2, shared_memory_pb2, softmax_pb2, tensor_pb2

BUDGET = 64 << 20
# A Python that was built for an old C library lacks these.
F_ADD_SEALS, F_SEAL_WRITE = 1033, 8


@pytest.fixture(scope="module")
def folder():
    """pytest's own may be too long for a socket's path."""
    with tempfile.TemporaryDirectory() as name:
        yield Path(name)


@contextlib.contextmanager
def sharing(path, *flags, **options):
    flags = "--shared-memory-socket", path, "--shared-memory", str(BUDGET), *flags
    with Server(*flags, *wire.WITH_METRICS, **options) as server:
        server.path = str(path)
        yield server


@pytest.fixture(scope="module")
def running(folder):
    with sharing(folder / "shared") as server:
        yield server


@pytest.fixture
def shared(running):
    yield running
    eventually(lambda: used(running) == 0)


def used(server):
    return wire.metrics(server)["shared_memory_used_bytes"]


def shared_calls(server, method="Mailbox"):
    return wire.metrics(server)[f'requests_total{{method="{method}",status="OK"}}']


class RawRegion(contextlib.ExitStack):
    def __init__(self, server, size, token=None):
        super().__init__()
        self.line = self.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
        self.line.connect(server.path)
        request = shared_memory_pb2.OpenRegionRequest(
            bytes=size, authorization=token and f"Bearer {token}"
        )
        self.line.send(request.SerializeToString())
        answer, files, _, _ = socket.recv_fds(self.line, 4096, 1)
        self.reply = shared_memory_pb2.OpenRegionReply.FromString(answer)
        if files:
            self.file = files[0]
            self.callback(os.close, self.file)
            self.memory = self.enter_context(mmap.mmap(self.file, size))

    def softmax(self, server, length=4, token=None, **fields):
        """Of x at the start, into the bytes after it. Gives the status and its message."""
        x = tensor_pb2.Tensor(dtype=tensor_pb2.DTYPE_FLOAT32, shape=[length])
        size = 4 * length
        usual = {
            "call": attnd_pb2.Call(softmax=softmax_pb2.SoftmaxRequest(x=x)),
            "region": self.reply.id,
            "input_offsets": [0],
            "input_bytes": [size],
            "reply_offset": size,
            "reply_bytes": size,
        }
        body = shared_memory_pb2.SharedCall(**usual | fields).SerializeToString()
        with wire.connect(server.address) as channel:
            try:
                channel.unary_unary("/attnd.v1.SharedMemory/Shared")(
                    body, metadata=token and [("authorization", f"Bearer {token}")], timeout=60
                )
            except grpc.RpcError as failure:
                return failure.code().name, failure.details()
        return "OK", ""


def assert_all_same(results, expected):
    if isinstance(expected, np.ndarray):
        results, expected = [results], [expected]
    for result, each in zip(results, expected, strict=True):
        assert_same(result, each)


def test_each_operation_gives_the_bits_that_it_gives_by_grpc(shared):
    q, k, v = qkv(2, 4, 300, 64)
    ragged = [normal(length, 4, 64, dtype=np.float16, seed=length) for length in (300, 0, 41)]
    masks = [random_mask((300, 300), bool), None, random_mask((4, 1, 41), np.float32)]
    calls = [
        lambda c: c.attention(q, k[:, :, ::-1], v, layout="bhld", causal=True, return_lse=True),
        lambda c: c.attention(ragged, ragged, ragged, mask=masks),
        lambda c: c.softmax(q.transpose(0, 1, 3, 2), mask=random_mask((64, 300), bool)),
        lambda c: c.gated_delta(*delta_inputs(500)),
    ]
    before = shared_calls(shared)
    with (
        attnd.Client(shared.address) as plain,
        attnd.Client(shared.address, shared_memory=Path(shared.path)) as client,
    ):
        # All first, as a result that still lay in a region would be overwritten.
        for call, result in zip(calls, [call(client) for call in calls], strict=True):
            assert_all_same(result, call(plain))
    assert shared_calls(shared) == before + len(calls)


def test_threads_and_tasks_each_get_their_own_result(shared):
    inputs = [normal(100, 300 + i, seed=i) for i in range(24)]

    async def all_at_once():
        async with attnd.aio.Client(shared.address, shared_memory=shared.path) as client:
            return await asyncio.gather(*map(client.softmax, inputs))

    with attnd.Client(shared.address) as plain:
        expected = [plain.softmax(x) for x in inputs]
    with (
        attnd.Client(shared.address, shared_memory=shared.path) as client,
        ThreadPoolExecutor(6) as pool,
    ):
        assert_all_same(list(pool.map(client.softmax, inputs)), expected)
    assert_all_same(asyncio.run(all_at_once()), expected)


def test_idle_clients_lock_nobody_out_and_give_their_regions_back(shared, monkeypatch):
    # Each region takes 18 of the 64 MiB.
    x = np.zeros((9 << 10, 256), np.float32)[8:]
    # The server frees an earlier test's regions a little after they are closed.
    eventually(lambda: used(shared) == 0)
    with contextlib.ExitStack() as stack:
        *idle, fourth = [
            stack.enter_context(attnd.Client(shared.address, shared_memory=shared.path))
            for _ in range(4)
        ]
        monkeypatch.setattr("attnd._transport._regions._IDLE_SECONDS", 1000)
        for client in idle:
            client.softmax(x)
        assert used(shared) == 54 << 20
        before = shared_calls(shared)
        assert (fourth.softmax(x) == 1 / 256).all()
        assert shared_calls(shared) == before

        monkeypatch.setattr("attnd._transport._regions._IDLE_SECONDS", 0.1)
        eventually(lambda: used(shared) == 0)
        fourth.softmax(x)
        assert shared_calls(shared) == before + 1


def test_a_call_past_the_whole_budget_goes_by_grpc(shared):
    with attnd.Client(shared.address, shared_memory=shared.path) as client:
        assert (client.softmax(np.zeros((33 << 10, 256), np.float32)) == 1 / 256).all()


def test_a_client_outlives_its_servers_crash_and_socket(folder):
    x = normal(200, 200)
    with sharing(folder / "restarted") as first:
        client = attnd.Client(first.address, shared_memory=first.path, attempts=30)
        expected = client.softmax(x)
        first.process.kill()
    with sharing(first.path, listen=first.address), client:
        assert_same(client.softmax(x), expected)
    assert not Path(first.path).exists()


def test_it_is_off_without_the_flag(server, folder):
    x = normal(200, 200)
    with (
        attnd.Client(server.address, shared_memory=folder / "absent") as client,
        pytest.raises(attnd.Unavailable, match=r"absent: No such file.*--shared-memory-socket"),
    ):
        client.softmax(x)


def test_calls_do_not_go_to_the_socket_of_another_server(relay, shared):
    with attnd.Client(relay.address, shared_memory=shared.path) as client:
        for _ in range(2):
            client.softmax(normal(5))
    assert relay.methods == ["Shared", "Softmax", "Softmax"]


def test_a_server_takes_neither_a_live_socket_nor_a_file(shared, folder):
    (folder / "file").write_text("kept")
    for path in shared.path, folder / "file":
        flags = "--listen=127.0.0.1:0", "--device=cpu", "--shared-memory-socket", path
        done = run(server_binary(), *flags)
        assert done.returncode == 1
        assert "cannot listen on" in done.stdout
    assert (folder / "file").read_text() == "kept"
    with RawRegion(shared, 32) as region:
        assert region.softmax(shared) == ("OK", "")


def test_regions_keep_to_the_budget_and_go_with_their_caller(shared):
    for size in 0, BUDGET + 1, 2**64 - 1:
        with RawRegion(shared, size) as region:
            assert region.reply.code == grpc.StatusCode.INVALID_ARGUMENT.value[0]
            assert "--shared-memory" in region.reply.message
    with RawRegion(shared, BUDGET) as whole:
        assert used(shared) == BUDGET
        with RawRegion(shared, 1) as more:
            assert more.reply.code == grpc.StatusCode.RESOURCE_EXHAUSTED.value[0]
        whole.line.close()
        eventually(lambda: used(shared) == 0)
        assert os.fstat(whole.file).st_blocks == 0
        assert whole.softmax(shared)[0] == "NOT_FOUND"


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"input_offsets": [4081]}, "x has 16 bytes at offset 4081, but the region has 4096"),
        ({"input_offsets": [2**64 - 8]}, "x has 16 bytes at offset"),
        ({"input_bytes": [2**64 - 1]}, "the region has 4096"),
        ({"input_bytes": [12]}, "x has 12 bytes"),
        ({"input_offsets": []}, "input_offsets has 0 entries"),
        ({"reply_offset": 4090}, "the reply's room has 16 bytes at offset 4090"),
        ({"reply_bytes": 15}, "reply_bytes is 15, but the reply's tensors have 16"),
        ({"reply_offset": 15}, "x overlaps"),
        ({"call": {"softmax": {"x": wire.ones(4)}}}, "x has data in the call"),
        ({"call": {}}, "names no operation"),
    ],
)
def test_bad_places_are_refused(shared, fields, words):
    with RawRegion(shared, 4096) as region:
        status, message = region.softmax(shared, **fields)
        assert status == "INVALID_ARGUMENT"
        assert words in message
        assert region.memory[:] == bytes(4096)


def test_a_region_cannot_be_resized_and_rewriting_it_harms_nothing(shared):
    length = 1 << 18
    with RawRegion(shared, 8 * length) as region, ThreadPoolExecutor(1) as pool:
        for size in 0, 16 * length:
            with pytest.raises(PermissionError):
                os.ftruncate(region.file, size)
        with pytest.raises(OSError, match=os.strerror(errno.EPERM)):
            fcntl.fcntl(region.file, F_ADD_SEALS, F_SEAL_WRITE)
        done = threading.Event()

        def meddle():
            while not done.is_set():
                region.memory[:] = b"\xff" * len(region.memory)
                region.memory.madvise(mmap.MADV_REMOVE)

        meddling = pool.submit(meddle)
        statuses = {region.softmax(shared, length) for _ in range(10)}
        done.set()
        meddling.result()
        assert statuses == {("OK", "")}
    with RawRegion(shared, 32) as region:
        assert region.softmax(shared) == ("OK", "")
        assert list(np.frombuffer(region.memory[16:], np.float32)) == [0.25] * 4


def test_a_region_needs_a_token_and_belongs_to_it(folder):
    ours, theirs = "a" * 32, "b" * 32
    (folder / "tokens").write_text(f"{ours}\n{theirs}\n")
    with sharing(folder / "guarded", "--token-file", folder / "tokens") as server:
        with RawRegion(server, 32) as region:
            assert region.reply.code == grpc.StatusCode.UNAUTHENTICATED.value[0]
        with RawRegion(server, 32, ours) as region:
            statuses = [region.softmax(server, token=token)[0] for token in (ours, theirs, None)]
            assert statuses == ["OK", "NOT_FOUND", "UNAUTHENTICATED"]
        with attnd.Client(server.address, token=ours, shared_memory=server.path) as client:
            client.softmax(normal(200, 200))
        assert shared_calls(server) == 1


def test_the_load_generator_verifies_what_comes_through_it(shared, tmp_path):
    before = shared_calls(shared) + shared_calls(shared, "Shared")
    load = "--preset", "mix", "--length", "16", "--concurrency", "2", "--verify"
    done = run_load(shared.address, *load, "--shared-memory", shared.path, "--json", tmp_path / "r")
    assert done.returncode == 0, done.stdout
    assert not json.loads((tmp_path / "r").read_text())["runs"][0]["total"]["failures"]
    assert shared_calls(shared) + shared_calls(shared, "Shared") > before
