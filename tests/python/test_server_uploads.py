"""Uploads count for the bytes that have really come, on every kind of call."""

import contextlib
import queue
import re
from pathlib import Path

import certificates
import grpc
import pytest
from support import Server, eventually
from wire import WITH_METRICS, Tap, attention, call, connect, metrics, status, stream

from attnd.v1 import attnd_pb2, tensor_pb2

KIB, MIB = 1 << 10, 1 << 20
UNARY = "/attnd.v1.Attnd/Attention"
STEPS = "/attnd.v1.Attnd/Steps"
CHUNKED = "/attnd.v1.Attnd/Chunked"
KSERVE = "/inference.GRPCInferenceService/ModelStreamInfer"
HEALTH = "/grpc.health.v1.Health/Check"


def budgeted(size, *flags):
    return Server(*WITH_METRICS, "--max-in-flight-bytes", size, *flags)


def in_flight(server):
    return metrics(server)["in_flight_bytes"]


def resident(server, field="VmHWM"):
    text = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.search(rf"{field}:\s*(\d+) kB", text)[1]) * KIB


def pause(stack, server, path, messages, after):
    """A call, on a connection of its own, of which only `after` bytes reach the server."""
    tap = stack.enter_context(Tap(server.address, upstream=after))
    return stack.enter_context(connect(tap.address)).stream_stream(path)(iter(messages), timeout=60)


def header(keys):
    """Of a chunked call whose payload has 4 + 8 * keys bytes."""

    def tensor(rows):
        return tensor_pb2.Tensor(dtype=tensor_pb2.DTYPE_FLOAT32, shape=[rows, 1, 1])

    request = {"q": tensor(1), "k": tensor(keys), "v": tensor(keys)}
    return attnd_pb2.ChunkedRequest(header={"attention": request}).SerializeToString()


def chunk(size):
    return attnd_pb2.ChunkedRequest(chunk=bytes(size)).SerializeToString()


def is_served(server, keys):
    with connect(server.address) as channel:
        return status(channel, "Attention", attention(keys=keys)) == "OK"


@pytest.mark.parametrize(("callers", "flags"), [(16, ["--max-in-flight-bytes", "1GiB"]), (132, [])])
def test_paused_small_uploads_count_for_what_they_sent_and_lock_nobody_out(callers, flags):
    with Server(*WITH_METRICS, *flags) as server, contextlib.ExitStack() as stack:
        sent = 400 * KIB
        calls = [pause(stack, server, UNARY, [bytes(768 * KIB)], sent) for _ in range(callers)]
        eventually(lambda: in_flight(server) > 0.9 * callers * sent)
        assert is_served(server, 1)
        assert is_served(server, 5 * MIB)
        eventually(lambda: in_flight(server) <= callers * sent)
        assert not any(each.done() for each in calls)
        stack.close()
        eventually(lambda: in_flight(server) == 0)


@pytest.mark.parametrize("path", [KSERVE, STEPS, UNARY, CHUNKED, HEALTH])
def test_paused_large_uploads_stay_within_the_budget(path):
    callers = 24 if path == KSERVE else 10
    message = bytes(41 * MIB)
    with budgeted("256MiB") as server, contextlib.ExitStack() as stack:
        idle = resident(server)
        calls = []
        for _ in range(callers):
            before = in_flight(server)
            calls.append(pause(stack, server, path, [message], 40 * MIB))
            eventually(
                lambda before=before: calls[-1].done() or in_flight(server) >= before + 39 * MIB
            )
        refused = [each for each in calls if each.done()]
        # Four fit in the three quarters that are open to all.
        assert len(refused) == callers - 4
        if path != HEALTH:
            assert {each.code().name for each in refused} == {"RESOURCE_EXHAUSTED"}
            assert "--max-in-flight-bytes" in refused[0].details()
        assert is_served(server, 100_000)
        eventually(lambda: in_flight(server) == 160 * MIB)
        assert resident(server) - idle < 256 * MIB
        stack.close()
        eventually(lambda: in_flight(server) == 0)


def test_a_message_that_stalls_late_in_a_stream_is_counted_and_timed_out():
    step = attnd_pb2.Call(attention=attention()).SerializeToString()
    with budgeted("256MiB", "--stall-seconds", "1") as server, contextlib.ExitStack() as stack:
        replies = pause(stack, server, STEPS, [step, bytes(8 * MIB)], 4 * MIB)
        assert attnd_pb2.StepReply.FromString(next(replies)).code == 0
        eventually(lambda: in_flight(server) > 3 * MIB)
        assert replies.code().name == "UNAVAILABLE"
        assert "--stall-seconds" in replies.details()
        eventually(lambda: in_flight(server) == 0)


@pytest.mark.parametrize("tls", [False, True])
def test_a_long_lived_stream_is_charged_nothing_for_what_it_has_finished(tls, tmp_path):
    own = certificates.make(tmp_path, "server", hosts="IP:127.0.0.1")
    flags = ["--tls-cert", own.cert, "--tls-key", own.key] if tls else []
    trust = grpc.ssl_channel_credentials(own.cert.read_bytes()) if tls else None
    outbox = queue.SimpleQueue()
    with budgeted("256MiB", *flags) as server, connect(server.address, trust) as channel:
        replies = stream(channel, "Steps", iter(outbox.get, None))
        for keys in [1] * 2000 + [MIB] * 10:
            outbox.put(attnd_pb2.Call(attention=attention(keys=keys)))
            assert attnd_pb2.StepReply.FromString(next(replies)).code == 0
        eventually(lambda: in_flight(server) == 0)
        assert metrics(server)["open_calls"] == 1
        outbox.put(None)


def test_a_paused_chunked_upload_gives_back_what_it_has_not_sent_and_can_go_on():
    keys = 5 * MIB
    outbox = queue.SimpleQueue()
    with budgeted("64MiB") as server, connect(server.address) as channel:
        replies = stream(channel, "Chunked", iter(outbox.get, None))
        outbox.put(header(keys))
        outbox.put(chunk(MIB))
        eventually(lambda: in_flight(server) == MIB)
        assert is_served(server, keys)
        for message in [chunk(MIB)] * 39 + [chunk(4), None]:
            outbox.put(message)
        assert len(list(replies)) == 2


@pytest.mark.parametrize("path", [STEPS, UNARY])
def test_a_cancelled_upload_soon_stops_counting_beside_another_open_call(path):
    """One that is idle, or one whose reply is unread. Neither has timed out by then."""
    outbox = queue.SimpleQueue()
    if path == UNARY:
        outbox.put(attention(queries=4000, size=576).SerializeToString())
    with (
        budgeted("256MiB", "--stall-seconds", "600") as server,
        Tap(server.address, upstream=30 * MIB) as tap,
        connect(tap.address) as channel,
    ):
        other = channel.stream_stream(path)(iter(outbox.get, None))
        eventually(lambda: metrics(server)["open_calls"] == 1)
        upload = channel.stream_stream(UNARY)(iter([bytes(40 * MIB)]))
        eventually(lambda: in_flight(server) > 29 * MIB)
        upload.cancel()
        eventually(lambda: in_flight(server) < 10 * MIB)
        outbox.put(None)
        other.cancel()


def test_of_many_large_uploads_on_one_connection_some_are_served():
    body = attention(keys=4 * MIB).SerializeToString()
    with budgeted("128MiB") as server, connect(server.address) as channel:
        calls = [channel.unary_unary(UNARY).future(body, timeout=60) for _ in range(12)]
        assert {each.code().name for each in calls} == {"OK", "RESOURCE_EXHAUSTED"}


def test_a_connection_that_ran_out_of_room_has_its_next_upload_refused_unread():
    with (
        budgeted("128MiB") as server,
        connect(server.address) as channel,
        contextlib.ExitStack() as stack,
    ):
        paused = pause(stack, server, UNARY, [bytes(61 * MIB)], 60 * MIB)
        eventually(lambda: in_flight(server) == 60 * MIB)
        request = attention(keys=5 * MIB)
        first, second = (call(channel, "Attention", request)[1] for _ in range(2))
        assert first.code().name == second.code().name == "RESOURCE_EXHAUSTED"
        assert "unfinished messages" in first.details()
        assert "no room for another upload" in second.details()
        assert status(channel, "Info") == "OK"
        assert is_served(server, 100_000)
        assert not paused.done()
        stack.close()
        eventually(lambda: in_flight(server) == 0)
        assert status(channel, "Attention", request) == "OK"


def test_a_message_that_can_never_fit_a_small_budget_is_told_so():
    with budgeted("1MiB") as server, connect(server.address) as channel:
        refusal = call(channel, "Attention", attention(keys=MIB))[1]
        assert refusal.code().name == "INVALID_ARGUMENT"
        assert "--max-in-flight-bytes" in refusal.details()
