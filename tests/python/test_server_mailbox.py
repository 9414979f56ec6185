"""Mailboxes, as a caller uses them who has only the proto files."""

import contextlib
import mmap
import signal
import socket
import tempfile
import time
from pathlib import Path

import numpy as np
import pytest
import wire
from support import Server, eventually, normal

from attnd.v1 import attnd_pb2, cache_pb2, shared_memory_pb2, tensor_pb2

POSTED, CALL_BYTES, ASLEEP, ANSWERED, REPLY_BYTES, POLLING, HEARD = 0, 1, 2, 16, 17, 18, 19
INVALID_ARGUMENT, RESOURCE_EXHAUSTED, ABORTED, UNAVAILABLE = 3, 8, 10, 14


@contextlib.contextmanager
def with_mailboxes(*flags):
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/regions"
        with Server("--shared-memory-socket", path, *wire.WITH_METRICS, *flags) as server:
            server.path = path
            yield server


@pytest.fixture(scope="module")
def running():
    with with_mailboxes() as server:
        yield server


@pytest.fixture
def server(running):
    yield running
    eventually(lambda: wire.metrics(running)["shared_memory_used_bytes"] == 0)


class Mailbox(contextlib.closing):
    def __init__(self, server, size=1 << 16):
        self.line = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        super().__init__(self.line)
        self.line.settimeout(60)
        self.line.connect(server.path)
        request = shared_memory_pb2.OpenRegionRequest(bytes=size, mailbox=True)
        self.line.send(request.SerializeToString())
        answer, files, _, _ = socket.recv_fds(self.line, 4096, 1)
        self.opened = shared_memory_pb2.OpenRegionReply.FromString(answer)
        if files:
            with open(files[0], "r+b") as file:
                self.memory = memoryview(mmap.mmap(file.fileno(), size))
            self.words = self.memory[:128].cast("I")

    def __enter__(self):
        return self

    def post(self, call, *tensors, **fields):
        shared = shared_memory_pb2.SharedCall(call=call)
        end = 8192
        for tensor in tensors:
            shared.input_offsets.append(end)
            shared.input_bytes.append(tensor.nbytes)
            self.memory[end : end + tensor.nbytes] = tensor.tobytes()
            end += tensor.nbytes
        shared.reply_offset, shared.reply_bytes = end, len(self.memory) - end
        shared.MergeFrom(shared_memory_pb2.SharedCall(**fields))
        self.out = self.memory[end:]
        body = shared.SerializeToString()
        self.memory[4096 : 4096 + len(body)] = body
        self.words[CALL_BYTES] = len(body)
        self.words[POSTED] += 1

    def wait(self):
        self.words[ASLEEP] = 1
        self.line.send(b"?")
        while self.words[ANSWERED] != self.words[POSTED]:
            assert self.line.recv(1)
        self.words[ASLEEP] = 0
        return attnd_pb2.StepReply.FromString(self.memory[128 : 128 + self.words[REPLY_BYTES]])

    def call(self, *arguments, **fields):
        self.post(*arguments, **fields)
        return self.wait()

    def softmax(self, **fields):
        return self.call({"softmax": {"x": spec(4)}}, np.ones(4, np.float32), **fields)


def spec(*shape):
    return tensor_pb2.Tensor(dtype=tensor_pb2.DTYPE_FLOAT32, shape=shape)


def rpc(server, method, request=None):
    with wire.connect(server.address) as channel:
        return wire.call(channel, method, request)


def step(cache, keys, change=1):
    tensors = {"q": spec(1, 1, 64), "k": spec(keys, 1, 64), "v": spec(keys, 1, 64)}
    call = {"attention": tensors | {"caches": {"ids": cache, "changes": [change]}}}
    return call, normal(1, 1, 64), normal(keys, 1, 64, seed=1), normal(keys, 1, 64, seed=2)


# The hash of the second is left to other threads.
@pytest.mark.parametrize("keys", [3, 20_000])
def test_a_change_is_repeated_through_any_carrier_after_its_region_is_rewritten(server, keys):
    cache = rpc(server, "OpenCache")[0].id
    call, *tensors = step(cache, keys)
    with Mailbox(server, 16 << 20) as mailbox:
        assert cache.startswith(mailbox.opened.server)
        assert len(mailbox.opened.server) == 8
        assert mailbox.call(call, *tensors).result.attention.out == spec(1, 1, 64)
        out = bytes(mailbox.out[:256])
        mailbox.memory[4096:] = bytes(len(mailbox.memory) - 4096)

        request = attnd_pb2.Call(**call).attention
        request.q.data, request.k.data, request.v.data = (x.tobytes() for x in tensors)
        assert rpc(server, "Attention", request)[0].out.data == out
        assert mailbox.call(call, *tensors).code == 0
        assert mailbox.out[:256] == out
        tensors[2][-1] = 0
        assert mailbox.call(call, *tensors).code == ABORTED
    info = rpc(server, "DescribeCache", cache_pb2.CacheRequest(id=cache))[0]
    assert info.layers[0].length == keys


def test_bad_calls_are_answered_and_counted(server):
    refused = 'requests_total{method="Mailbox",status="INVALID_ARGUMENT"}'
    before = wire.metrics(server).get(refused, 0)
    with Mailbox(server, 8191) as small:
        assert small.opened.code == INVALID_ARGUMENT
        assert "8192" in small.opened.message
    with Mailbox(server) as mailbox:
        assert "the mailbox and its call" in mailbox.softmax(reply_offset=64).message
        assert "the reply's tensors have 16" in mailbox.softmax(reply_bytes=15).message
        for size, words in (2**32 - 1, "at most 61440"), (3, "cannot be parsed"):
            mailbox.words[CALL_BYTES] = size
            mailbox.words[POSTED] += 1
            assert words in mailbox.wait().message
        assert mailbox.softmax().code == 0
        assert list(mailbox.out[:16].cast("f")) == [0.25] * 4
    assert wire.metrics(server)[refused] == before + 4


def test_a_caller_who_always_sleeps_never_fills_the_socket(server):
    with Mailbox(server) as mailbox:
        assert not any(mailbox.softmax().code for _ in range(1000))


def test_an_idle_mailbox_sleeps_until_it_is_rung(server):
    with Mailbox(server) as mailbox:
        mailbox.softmax()

        def states():
            tasks = Path(f"/proc/{server.process.pid}/task").iterdir()
            with contextlib.suppress(OSError):
                return {(task / "stat").read_text().rsplit(") ")[1][0] for task in tasks}

        eventually(lambda: mailbox.words[HEARD] == 1 and states() == {"S"})
        assert mailbox.words[POLLING] == 0
        mailbox.post({"softmax": {"x": spec(4)}}, np.ones(4, np.float32))
        time.sleep(0.2)
        assert mailbox.words[ANSWERED] == 1
        assert mailbox.wait().code == 0


def test_a_mailbox_counts_as_a_connection():
    with with_mailboxes("--max-connections", "1") as server, Mailbox(server) as first:
        with Mailbox(server) as second:
            assert second.opened.code == RESOURCE_EXHAUSTED
            assert "--max-connections" in second.opened.message
        assert first.softmax().code == 0


def test_a_draining_server_serves_caches_only_and_then_hangs_up():
    with with_mailboxes("--drain-seconds", "60", "--data", "none") as server:
        cache = rpc(server, "OpenCache")[0].id
        with Mailbox(server) as early:
            server.process.send_signal(signal.SIGTERM)
            eventually(lambda: early.softmax().code == UNAVAILABLE)
            with Mailbox(server) as late:
                assert late.call(*step(cache, 2)).result.attention.stats.draining
            rpc(server, "CloseCache", cache_pb2.CacheRequest(id=cache))
            assert server.process.wait(timeout=30) == 0
            with contextlib.suppress(ConnectionResetError):
                eventually(lambda: early.line.recv(1) == b"")
