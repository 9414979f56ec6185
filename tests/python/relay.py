"""A way to a real server that counts calls, and fails those that a test tells it to."""

import collections
import contextlib
import itertools
import threading

import grpc
from support import stub_server

import attnd
from attnd.v1 import attnd_pb2


class Relay:
    """`client` goes through it. `methods` has each RPC's name, and `steps` each step's operation.

    `calls` has the steps themselves.

    A fault is called as fault(forward, context) in place of one RPC or step, and gives its replies.
    With none, it ends the stream.
    """

    def __init__(self, target):
        self.methods, self.steps, self.calls = [], [], []
        self._faults = collections.defaultdict(collections.deque)
        self._stack = contextlib.ExitStack()
        self._channel = self._stack.enter_context(grpc.insecure_channel(target))
        self.address = self._stack.enter_context(stub_server(self._answer))
        self.client = self._stack.enter_context(attnd.Client(self.address))
        self._streams = set()

    def fail(self, method, *faults):
        """The next calls of `method` meet these, in turn. None lets a call through."""
        self._faults[method].extend(faults)

    def fail_any(self, *faults):
        """Likewise for the next calls that carry attention, however they travel."""
        shared = collections.deque(faults)
        self._faults.update(Steps=shared, Attention=shared, Chunked=shared)
        return shared

    def end_streams(self):
        for context in self._streams.copy():
            context.cancel()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._stack.close()

    def _answer(self, path, messages, context):
        method = path.rpartition("/")[2]
        self.methods.append(method)
        if method == "Split":
            yield from self._split(path, messages, context)
            return
        if method != "Steps":
            yield from self._carry(path, method, list(messages), context)
            return
        self._streams.add(context)
        for message in messages:
            self.calls.append(attnd_pb2.Call.FromString(message))
            self.steps.append(self.calls[-1].WhichOneof("operation"))
            if not (replies := self._carry(path, method, [message], context)):
                return
            yield from replies

    def _split(self, path, messages, context):
        """A fault meets one stream, and begins after its go-ahead."""
        first = next(messages)
        call = self._channel.stream_stream(path)(itertools.chain([first], messages))
        context.add_callback(call.cancel)
        if attnd_pb2.ChunkedRequest.FromString(first).HasField("header"):
            yield from _relayed(itertools.islice(call, 1), context)
        yield from self._meet_fault("Split", lambda: call, context)

    def _carry(self, path, method, messages, context):
        start = self._channel.stream_stream(path)
        return self._meet_fault(method, lambda: start(iter(messages)), context)

    def _meet_fault(self, method, replies, context):
        def forward():
            return _relayed(replies(), context)

        fault = self._faults[method].popleft() if self._faults[method] else None
        return forward() if fault is None else fault(forward, context)


def _relayed(replies, context):
    try:
        return list(replies)
    except grpc.RpcError as failure:
        context.abort(failure.code(), failure.details())


def refuse(code):
    return lambda forward, context: context.abort(code, "refused")


def lose_request(forward, context):
    context.abort(grpc.StatusCode.UNAVAILABLE, "the request was lost")


def lose_reply(forward, context):
    forward()
    context.abort(grpc.StatusCode.UNAVAILABLE, "the reply was lost")


def refuse_as_busy(forward, context):
    """What a step gets while an earlier attempt is still ending."""
    reply = attnd_pb2.StepReply(code=grpc.StatusCode.ABORTED.value[0], message="busy")
    return [reply.SerializeToString()]


def refuse_as_full(forward, context):
    reply = attnd_pb2.StepReply(code=grpc.StatusCode.RESOURCE_EXHAUSTED.value[0], message="full")
    return [reply.SerializeToString()]


class Hold:
    """A fault that keeps the server's reply back until `release` is set, or the call has ended."""

    def __init__(self):
        self.reached, self.release, self.ended = (threading.Event() for _ in range(3))

    def __call__(self, forward, context):
        replies = forward()
        self.reached.set()
        if context.add_callback(self._end):
            self.release.wait()
        else:
            self._end()
        return replies

    def _end(self):
        self.ended.set()
        self.release.set()
