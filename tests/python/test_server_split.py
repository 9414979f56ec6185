"""Split, as a caller uses it who has only gRPC and the proto files."""

import contextlib
import queue

import grpc
import numpy as np
import pytest
import wire
from support import Server, eventually, normal

from attnd.v1 import attnd_pb2, cache_pb2, tensor_pb2

MIB = 1 << 20


@pytest.fixture(scope="module")
def running():
    with Server(*wire.WITH_METRICS, "--max-in-flight-bytes", "256MiB") as server:
        yield server


@pytest.fixture
def server(running):
    yield running
    eventually(lambda: in_flight(running) == 0)


@pytest.fixture
def stack(server):
    with contextlib.ExitStack() as stack:
        yield stack


def in_flight(server):
    return wire.metrics(server)["in_flight_bytes"]


class Stream:
    """On a connection of its own."""

    def __init__(self, stack, server, metadata=(), **first):
        self._unsent = queue.SimpleQueue()
        stack.callback(self._unsent.put, None)
        self._unsent.put(attnd_pb2.ChunkedRequest(**first))
        channel = stack.enter_context(wire.connect(server.address))
        self.rpc = wire.stream(channel, "Split", iter(self._unsent.get, None), metadata)

    def go_ahead(self):
        return attnd_pb2.ChunkedReply.FromString(next(self.rpc)).go_ahead

    def finish(self, share):
        self._unsent.put(attnd_pb2.ChunkedRequest(chunk=share))
        self._unsent.put(None)

    def reply(self):
        header, *chunks = map(attnd_pb2.ChunkedReply.FromString, self.rpc)
        return header.header, b"".join(chunk.chunk for chunk in chunks)

    def failure(self):
        with pytest.raises(grpc.RpcError) as failure:
            self.reply()
        return f"{failure.value.code().name}: {failure.value.details()}"


def shares(data, count):
    return [data[len(data) * i // count : len(data) * (i + 1) // count] for i in range(count)]


def spec(*shape):
    return tensor_pb2.Tensor(dtype=tensor_pb2.DTYPE_FLOAT32, shape=shape)


def begin(stack, server, header, count):
    first = Stream(stack, server, header=header, streams=count)
    name = first.go_ahead()
    others = [Stream(stack, server, join={"call": name, "stream": i}) for i in range(1, count)]
    return [first, *others]


def open_cache(server):
    with wire.connect(server.address) as channel:
        return wire.call(channel, "OpenCache")[0].id


def describe(server, cache):
    with wire.connect(server.address) as channel:
        return wire.call(channel, "DescribeCache", cache_pb2.CacheRequest(id=cache))[0]


def step(cache, keys):
    """Its payload has 12 * (7 + 2 * keys) bytes."""
    tensors = {"q": spec(7, 1, 3), "k": spec(keys, 1, 3), "v": spec(keys, 1, 3)}
    return {"attention": tensors | {"caches": {"ids": cache, "changes": [1]}}}


def test_a_change_is_one_request_and_the_same_however_it_is_cut(server, stack):
    # Past the size from which it is hashed in blocks.
    keys = 200_000
    cache = open_cache(server)
    payload = normal(7 + 2 * keys, 3).tobytes()
    counted = 'requests_total{method="Split",status="OK"}'
    before = wire.metrics(server).get(counted, 0)
    outs = []
    for count in 5, 2, 16:
        streams = begin(stack, server, step(cache, keys), count)
        for stream, share in reversed(list(zip(streams, shares(payload, count), strict=True))):
            stream.finish(share)
        headers, parts = zip(*[stream.reply() for stream in streams], strict=True)
        assert all(header.attention.out == spec(7, 1, 3) for header in headers)
        assert list(parts) == shares(b"".join(parts), count)
        outs.append(b"".join(parts))
    assert wire.metrics(server)[counted] == before + 3
    assert describe(server, cache).layers[0].length == keys

    whole = attnd_pb2.Call(**step(cache, keys)).attention
    whole.q.data, rest = payload[:84], payload[84:]
    whole.k.data, whole.v.data = shares(rest, 2)
    with wire.connect(server.address) as channel:
        assert outs == 3 * [wire.call(channel, "Attention", whole)[0].out.data]
        whole.v.data = whole.v.data[:-4] + np.float32(9).tobytes()
        assert wire.status(channel, "Attention", whole) == "ABORTED"


@pytest.mark.parametrize("culprit", [0, 2])
@pytest.mark.parametrize("fault", ["cancelled", "cancelled when done", "short"])
def test_one_stream_ends_them_all_and_nothing_changes(server, stack, culprit, fault):
    cache = open_cache(server)
    keys = MIB // 8
    streams = begin(stack, server, step(cache, keys), 4)
    parts = shares(bytes(12 * (7 + 2 * keys)), 4)
    # Each takes its room as it joins. One then waits for the rest, and another is still sending.
    eventually(lambda: in_flight(server) > 3 * MIB)
    streams[1].finish(parts[1])
    if fault != "cancelled":
        streams[culprit].finish(parts[culprit][fault == "short" :])
    if fault != "short":
        describe(server, cache)
        streams[culprit].rpc.cancel()
    cause = f"stream {culprit} " + ("ended after" if fault == "short" else "of the call was cut")
    for stream in streams:
        if stream is not streams[culprit]:
            assert cause in stream.failure()
    eventually(lambda: not describe(server, cache).busy)
    assert describe(server, cache).change == 0


def test_a_call_that_nobody_joins_gives_its_room_back_and_times_out():
    with (
        Server(*wire.WITH_METRICS, "--stall-seconds", "2") as server,
        contextlib.ExitStack() as stack,
    ):
        header = {"attention": {"q": spec(MIB, 1, 1), "k": spec(1, 1, 1), "v": spec(1, 1, 64)}}
        first = Stream(stack, server, header=header, streams=4)
        first.go_ahead()
        first.finish(bytes(MIB + 65))
        eventually(lambda: MIB < in_flight(server) < 2 * MIB)
        assert first.failure().startswith("DEADLINE_EXCEEDED: the upload stalled")
        eventually(lambda: in_flight(server) == 0)


def test_bad_beginnings_are_refused(server, stack):
    header = {"softmax": {"x": spec(8)}}
    for count in 0, 17:
        assert (
            f"streams is {count}" in Stream(stack, server, header=header, streams=count).failure()
        )
    assert "header or a join" in Stream(stack, server, chunk=b"x").failure()
    huge = {"softmax": {"x": spec(64 * MIB)}}
    assert "--max-in-flight-bytes" in Stream(stack, server, header=huge, streams=1).failure()

    first = Stream(stack, server, header=header, streams=2)
    name = first.go_ahead()
    assert "NOT_FOUND" in Stream(stack, server, join={"call": b"x" * 16, "stream": 1}).failure()
    for index in 0, 2:
        refusal = Stream(stack, server, join={"call": name, "stream": index}).failure()
        assert f"join.stream is {index}" in refusal
    second = Stream(stack, server, join={"call": name, "stream": 1})
    for stream in first, second:
        stream.finish(bytes(16))
    assert first.reply()[1] + second.reply()[1] == np.full(8, 1 / 8, np.float32).tobytes()


def test_another_owner_cannot_join(tmp_path):
    (tmp_path / "tokens").write_text(f"{'a' * 32}\n{'b' * 32}\n")
    ours, theirs = ([("authorization", f"Bearer {letter * 32}")] for letter in "ab")
    with Server("--token-file", tmp_path / "tokens") as server, contextlib.ExitStack() as stack:
        first = Stream(stack, server, ours, header={"softmax": {"x": spec(8)}}, streams=2)
        join = {"call": first.go_ahead(), "stream": 1}
        assert "NOT_FOUND" in Stream(stack, server, theirs, join=join).failure()
