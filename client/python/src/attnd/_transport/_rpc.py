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
from attnd._transport import _wire
from attnd._transport._address import Destination
from attnd._transport._channels import Channels, PooledChannel
from attnd._transport._settings import Settings
from attnd._transport._split import SplitCall
from attnd._transport._streams import NotSent, Stream
from attnd._transport._worker import WORKER, Job, start_thread

T = TypeVar("T")

# A stream costs a thread. Callers past this many make unary calls, so none waits for a stream.
_MAX_STREAMS = 16


@dataclass(slots=True)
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
    # For Split, in place of `read`: what makes the call for a job, and its number of streams.
    split: tuple[Callable[[Job], SplitCall], int] | None = None
    # For Steps: what can be done towards `read` while the server works.
    meanwhile: Callable[[], None] = lambda: None


def _new_id() -> str:
    return os.urandom(8).hex()


class Rpc(Generic[T]):
    """One attempt at an exchange."""

    def __init__(
        self, transport: "Transport", exchange: Exchange[T], deadline: float | None
    ) -> None:
        # The server logs this id. Chosen here, it is known even for a call that gets no answer.
        self.request_id = "" if exchange.method == "Steps" else _new_id()
        self._transport = transport
        self._exchange = exchange
        self._deadline = None if exchange.opens else deadline
        self._is_streamed = exchange.method in ("Chunked", "Download")
        # A reply is otherwise read on the caller's thread, where it blocks no other call.
        self._read_early = exchange.opens or self._is_streamed
        # Whether gRPC ends it at the deadline, which also tells the server why.
        self.expires = not exchange.opens and exchange.method != "Steps"

    def launch(self, job: Job) -> None:
        """On the caller's thread. A step that finds a stream open has no need of the worker."""
        if self._exchange.method != "Steps" or WORKER.is_forking or not self._offer(job):
            self.request_id = self.request_id or _new_id()
            WORKER.start(job)

    def start(self, job: Job) -> None:
        exchange, channels = self._exchange, self._transport.channels
        if exchange.method == "Steps":
            self._start_step(job, channels)
            return
        timeout = None if self._deadline is None else self._deadline - time.monotonic()
        options = self._options(timeout=timeout)
        if exchange.split:
            self._start_split(job, channels, options, *exchange.split)
            return
        entry = channels.for_call(exchange.wants_healthy)
        method, end = entry.methods[exchange.method], partial(self._end, job, entry)
        if isinstance(exchange.send, bytes):
            call = (method if self._is_streamed else method.future)(exchange.send, **options)
        else:
            # Once the caller has returned, it may be changing the arrays that the chunks come from.
            chunks = itertools.takewhile(lambda _: not job.abandoned, exchange.send())
            call = method(chunks, **options)
        entry.calls[self] = exchange.size
        # grpcio never frees a download that is not read to its end. Each is one piece of an export.
        if exchange.method != "Download":
            job.cancel = call.cancel
        if self._is_streamed:
            # Not a pool's thread: a reply that waited for one would hold the server's memory.
            start_thread(partial(end, call), "attnd-chunks")
        else:
            call.add_done_callback(end)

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

    def _offer(self, job: Job) -> bool:
        message = self._exchange.send
        assert isinstance(message, bytes)
        for stream in self._transport.channels.streams:
            if stream.offer(job, message):
                self.request_id = stream.request_id
                return True
        return False

    def _start_step(self, job: Job, channels: Channels) -> None:
        if self._offer(job):
            return
        streams = [stream for stream in channels.streams if not stream.ended]
        if len(streams) >= _MAX_STREAMS:
            raise NotSent
        message = self._exchange.send
        assert isinstance(message, bytes)
        bind, address = channels.for_stream().bind_steps, self._transport.address
        stream = Stream(bind, self._options(), address, self.request_id, job)
        channels.streams = [*streams, stream]
        stream.send(job, message)

    def _start_split(
        self,
        job: Job,
        channels: Channels,
        options: dict[str, Any],
        make: Callable[[Job], SplitCall],
        streams: int,
    ) -> None:
        entries = []
        for share in range(streams):
            entries.append(channels.for_call(self._exchange.wants_healthy))
            entries[share].calls[self, share] = self._exchange.size // streams

        def end(outcome: Any) -> None:
            for share, entry in enumerate(entries):
                del entry.calls[self, share]
            job.finish(outcome)

        make(job).start([partial(entry.methods["Split"], **options) for entry in entries], end)

    def _end(self, job: Job, entry: PooledChannel, call: Any) -> None:
        try:
            outcome = call if self._is_streamed else call.result()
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
        # Until then, two streams to the address are not expected to reach the same server.
        self.scatters_until = 0.0
        # Whether the last step was answered soon enough to be worth spinning for.
        self.steps_are_quick = False
        # An idle stream's threads would keep the channel of a dropped client open for good.
        weakref.finalize(self, WORKER.submit, self.channels.close).atexit = False
