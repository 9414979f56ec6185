"""Carries any operation over a gRPC channel, as a job of the worker.

Blocking and awaited calls both use grpcio's threaded channel. grpc.aio's is bound to one event
loop, and reports INTERNAL in place of the server's status when a write fails, as it does when an
upload is refused.
"""

import itertools
import os
import time
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

import grpc

from attnd import _errors
from attnd._transport import _streams, _wire
from attnd._transport._address import Destination
from attnd._transport._channels import SERVICE, Channels, PooledChannel
from attnd._transport._settings import Settings
from attnd._transport._streams import Stream
from attnd._transport._worker import WORKER, Job

T = TypeVar("T")

_METHOD_BY_REQUEST = {method.input_type: method.name for method in SERVICE.methods}

# A stream costs a thread and a few more messages, which pays once there are chunks to overlap.
_MAX_UNARY_BYTES = 2 << 20
# A step's reply is sized by its worst case, which is several times what most turn out to be.
_MAX_STEP_REPLY_BYTES = 16 << 20
# Each costs two threads. Further callers make unary calls, so none waits for a stream.
_MAX_STREAMS = 16


@dataclass(frozen=True)
class Exchange(Generic[T]):
    """An RPC: its message or a generator of messages, and the parser of its reply."""

    method: str
    send: bytes | Callable[[], Iterator[bytes]]
    read: Callable[[Any], T]
    # Roughly, both ways. It decides which connection is the least busy.
    size: int = 0
    # Whether it should go only to a replica that says it is serving.
    wants_healthy: bool = False
    # Whether it opens a cache. Its reply is then read even if the caller has given up, since only
    # the reply says what to close.
    opens: bool = False
    # What it gets if an earlier attempt took effect. After one that got no answer, that is success.
    repeated_gets: type[_errors.Error] | None = None


def exchange(request: _wire.Request) -> Exchange[_wire.Reply]:
    small = max(request.size, request.reply_bytes) <= _MAX_UNARY_BYTES
    return unary(request) if small else chunked(request)


def unary(request: _wire.Request) -> Exchange[_wire.Reply]:
    return Exchange(
        _METHOD_BY_REQUEST[request.header.DESCRIPTOR],
        _wire.encode_whole(request),
        partial(_wire.decode_whole, request.operation),
        request.size + request.reply_bytes,
    )


def step(request: _wire.Request, address: str) -> Exchange[_wire.Reply]:
    if request.size > _MAX_UNARY_BYTES or request.reply_bytes > _MAX_STEP_REPLY_BYTES:
        return chunked(request)
    read = partial(_wire.decode_step, request.operation, address=address)
    return Exchange("Steps", _wire.encode_step(request), read)


def chunked(request: _wire.Request) -> Exchange[_wire.Reply]:
    return Exchange(
        "Chunked",
        partial(_wire.encode_chunks, request),
        partial(_wire.decode_chunks, request.operation),
        request.size + request.reply_bytes,
    )


class NoStream(Exception):
    """All streams of steps are in use. Nothing was sent."""


class Rpc(Generic[T]):
    """One attempt at an exchange."""

    def __init__(
        self, transport: "Transport", exchange: Exchange[T], deadline: float | None
    ) -> None:
        # The server logs this id. Chosen here, it is known even for a call that gets no answer.
        self.request_id = os.urandom(8).hex()
        self._transport = transport
        self._exchange = exchange
        self._deadline = None if exchange.opens else deadline
        # A reply is otherwise read on the caller's thread, where it blocks no other call.
        self._read_early = exchange.opens or not isinstance(exchange.send, bytes)
        # Whether gRPC ends it at the deadline, which also tells the server why.
        self.expires = not exchange.opens and exchange.method != "Steps"

    def start(self, job: Job) -> None:
        exchange, channels = self._exchange, self._transport.channels
        if exchange.method == "Steps":
            self._start_step(job, channels)
            return
        entry = channels.for_call(exchange.wants_healthy)
        timeout = None if self._deadline is None else self._deadline - time.monotonic()
        method, options = entry.methods[exchange.method], self._options(timeout=timeout)
        end = partial(self._end, job, entry)
        if isinstance(exchange.send, bytes):
            call = method.future(exchange.send, **options)
        else:
            # Once the caller has returned, it may be changing the arrays that the chunks come from.
            chunks = itertools.takewhile(lambda _: not job.abandoned, exchange.send())
            call = method(chunks, **options)
        entry.calls[self], job.cancel = exchange.size, call.cancel
        if isinstance(exchange.send, bytes):
            call.add_done_callback(end)
        else:
            # Not a pool's thread: a reply that waited for one would hold the server's memory.
            _streams.start_reader(partial(end, call), "attnd-chunks")

    def reply(self, outcome: Any) -> T:
        """Turns the job's outcome into a reply or an exception, on the caller's thread."""
        try:
            if isinstance(outcome, Exception):
                raise outcome
            reply: T = outcome if self._read_early else self._exchange.read(outcome)
        except (_errors.Error, ValueError) as failure:
            # ValueError is what grpcio raises for a read on a closed channel.
            if self._transport.channels.closed:
                raise _errors.Cancelled("the client is closed") from None
            if isinstance(failure, _errors.Error):
                failure.request_id = self.request_id
            raise
        finally:
            # Or the exception and this frame would keep each other, and the caller's, alive.
            del outcome
        if isinstance(reply, _wire.Reply):
            reply.request_id = self.request_id
        return reply

    def _options(self, **more: Any) -> dict[str, Any]:
        metadata = (*self._transport.settings.metadata, ("x-request-id", self.request_id))
        return {"metadata": metadata, **more}

    def _start_step(self, job: Job, channels: Channels) -> None:
        message = self._exchange.send
        assert isinstance(message, bytes)
        channels.streams = [stream for stream in channels.streams if not stream.ended]
        for stream in channels.streams:
            if stream.take(job):
                self.request_id = stream.request_id
                stream.send(message)
                return
        if len(channels.streams) >= _MAX_STREAMS:
            raise NoStream
        method = partial(channels.for_stream().methods["Steps"], **self._options())
        channels.streams.append(Stream(method, self._transport.address, self.request_id, job))
        channels.streams[-1].send(message)

    def _end(self, job: Job, entry: PooledChannel, call: Any) -> None:
        try:
            outcome = call.result() if isinstance(self._exchange.send, bytes) else call
            if self._read_early:
                outcome = self._exchange.read(outcome)
        except grpc.RpcError as failure:
            outcome = _errors.from_rpc_error(failure.with_traceback(None), self._transport.address)
        except Exception as failure:
            outcome = failure
        call.cancel()
        del entry.calls[self]
        job.finish(outcome)


class Transport:
    """The channels and settings for one address."""

    def __init__(self, address: str, destination: Destination, settings: Settings) -> None:
        self.address = address
        self.settings = settings
        self.channels = Channels(destination, settings)
        # An idle stream's threads would keep the channel of a dropped client open for good.
        weakref.finalize(self, WORKER.submit, self.channels.close).atexit = False


class Connections:
    """A client's transports: its own, and one for each address that a cache has named."""

    def __init__(self, settings: Settings) -> None:
        self.own = Transport(settings.address, settings.destination, settings)
        self._by_address = {settings.address: self.own}

    def to(self, address: str) -> Transport:
        """An empty address stands for the client's own."""
        if address and address not in self._by_address:
            transport = Transport(address, Destination(address), self.own.settings)
            self._by_address.setdefault(address, transport)
        return self._by_address[address] if address and not self.own.channels.closed else self.own

    def transports(self) -> list[Transport]:
        return list(self._by_address.values())

    def close(self) -> None:
        """Runs on the worker."""
        self.own.channels.close()
        for transport in self.transports():
            transport.channels.close()
