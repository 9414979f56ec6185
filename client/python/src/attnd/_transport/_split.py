"""One large call over several connections at once, by the Split RPC."""

import itertools
import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import grpc

from attnd import _errors
from attnd._tensors._payload import Block
from attnd._transport import _replies, _wire
from attnd._transport._streams import NotSent, StreamLost
from attnd._transport._worker import Job, start_thread
from attnd.v1 import attnd_pb2


class Scattered(StreamLost):
    """A balancer has sent the call's streams to different servers."""


class SplitCall:
    """Each stream packs, sends, receives and unpacks its share on threads of its own."""

    def __init__(
        self, request: _wire.Request, first: bytes, blocks: Sequence[Block], address: str, job: Job
    ) -> None:
        """`first` is a ChunkedRequest with the header."""
        self._request, self._first, self._blocks = request, first, blocks
        self._address, self._job = address, job
        self._lock = threading.Lock()
        self._calls: list[Any] = []
        self._cancelled = False
        self._receiver: _replies.Receiver | None = None
        self._failures: dict[int, Exception] = {}

    def start(self, methods: Sequence[Callable[..., Any]], end: Callable[[Any], None]) -> None:
        """Runs on the worker. `end` gets the reply or an exception, once every stream has ended."""
        self._streams = len(methods)
        count = attnd_pb2.ChunkedRequest(streams=self._streams).SerializeToString()
        admitted: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._calls.append(methods[0](self._messages(0, self._first + count, admitted.get)))
        self._job.cancel = self._cancel
        start_thread(lambda: end(self._lead(methods, admitted.put)), "attnd-chunks")

    def _lead(self, methods: Sequence[Callable[..., Any]], admit: Callable[[bool], None]) -> Any:
        call, others = self._calls[0], []
        try:
            name = attnd_pb2.ChunkedReply.FromString(next(call, b"")).go_ahead
            if not name:
                raise _errors.ServerError("the reply to a split call does not start with go_ahead")
            admit(True)
            for stream in range(1, self._streams):
                follow = partial(self._follow, stream, methods[stream], name)
                others.append(start_thread(follow, "attnd-chunks"))
            self._receive(0, call)
        except Exception as failure:
            self._fail(0, failure)
        admit(False)
        for thread in others:
            thread.join()
        return self._outcome()

    def _follow(self, stream: int, method: Callable[..., Any], name: bytes) -> None:
        join = attnd_pb2.ChunkedRequest(join=attnd_pb2.Join(call=name, stream=stream))
        try:
            call = method(self._messages(stream, join.SerializeToString(), lambda: True))
            with self._lock:
                self._calls.append(call)
            if self._cancelled:
                call.cancel()
            self._receive(stream, call)
        except Exception as failure:
            self._fail(stream, failure)

    def _messages(self, stream: int, first: bytes, admitted: Callable[[], bool]) -> Iterator[bytes]:
        yield first
        if admitted():
            share = self._share(stream, self._request.header.payload_bytes)
            # Once the caller has returned, it may be changing the arrays that the chunks come from.
            chunks = _wire.encode_chunks(self._blocks, *share)
            yield from itertools.takewhile(lambda _: not self._job.abandoned, chunks)

    def _receive(self, stream: int, call: Any) -> None:
        header = _replies.decode_chunked_header(self._request, call)
        with self._lock:
            receiver = self._receiver = self._receiver or _replies.Receiver(self._request, header)
        receiver.write_chunks(call, *self._share(stream, receiver.size))

    def _share(self, stream: int, size: int) -> tuple[int, int]:
        return size * stream // self._streams, size * (stream + 1) // self._streams

    def _fail(self, stream: int, failure: Exception) -> None:
        self._failures[stream] = failure.with_traceback(None)
        self._cancel()

    def _cancel(self) -> None:
        with self._lock:
            self._cancelled = True
            calls = self._calls.copy()
        for call in calls:
            call.cancel()

    def _outcome(self) -> Any:
        failures, self._failures = self._failures, {}
        receiver, self._receiver = self._receiver, None
        if receiver and not failures:
            return receiver.reply
        # Stream 0 has the cause, unless the failure of another has cancelled it first.
        stream, failure = next(iter(failures.items()))
        if 0 in failures and not self._calls[0].cancelled():
            stream, failure = 0, failures[0]
        if not isinstance(failure, grpc.RpcError):
            return failure
        error = _errors.from_rpc_error(failure, self._address)
        if stream:
            return (Scattered if isinstance(error, _errors.NotFound) else StreamLost)(*error.args)
        return NotSent() if error.code == grpc.StatusCode.UNIMPLEMENTED else error
