"""Carries any operation over a gRPC channel, blocking or awaited.

Both ways use grpcio's threaded channel. grpc.aio's is bound to one event loop, and reports INTERNAL
in place of the server's status when a write fails, as it does when an upload is refused.
"""

import asyncio
import concurrent.futures
import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import grpc

from attnd import _errors, _wire
from attnd._channels import SERVICE, Channels
from attnd._streams import Stream, StreamPool

_METHOD_BY_REQUEST = {method.input_type: method.name for method in SERVICE.methods}

# A stream costs a thread and a few more messages, which pays once there are chunks to overlap.
_MOST_UNARY_BYTES = 2 << 20
# A step's reply is sized by its worst case, which is several times what most turn out to be.
_MOST_STEP_REPLY_BYTES = 16 << 20


@dataclass(frozen=True)
class Exchange:
    """One RPC: its message or stream of messages, and how to read what comes back."""

    method: str
    send: bytes | Iterator[bytes]
    read: Callable[[Any], Any]
    # Roughly, both ways. It decides which connection is the least busy.
    size: int = 0


def exchange(request: _wire.Request) -> Exchange:
    small = max(request.size(), request.reply_bytes) <= _MOST_UNARY_BYTES
    return unary(request) if small else chunked(request)


def fits_a_step(request: _wire.Request) -> bool:
    return request.size() <= _MOST_UNARY_BYTES and request.reply_bytes <= _MOST_STEP_REPLY_BYTES


def unary(request: _wire.Request) -> Exchange:
    return Exchange(
        _METHOD_BY_REQUEST[request.header.DESCRIPTOR],
        _wire.encode_whole(request),
        partial(_wire.decode_whole, request.operation),
        request.size() + request.reply_bytes,
    )


def chunked(request: _wire.Request) -> Exchange:
    return Exchange(
        "Chunked",
        _wire.encode_chunks(request),
        partial(_wire.decode_chunks, request.operation),
        request.size() + request.reply_bytes,
    )


class Transport:
    """The way to one address. Thread-safe."""

    def __init__(self, address: str, connections: int) -> None:
        self.address = address
        self._channels = channels = Channels(address, connections)
        self._streams = StreamPool(lambda: Stream(channels.for_stream("Steps"), address))
        # An idle stream's threads would keep the channel of a dropped client open for good.
        weakref.finalize(self, self._streams.end_idle).atexit = False

    def close(self) -> None:
        self._channels.close()

    @contextlib.contextmanager
    def stream(self) -> Iterator[Stream | None]:
        """Lends a stream of steps, or None if too many are in use."""
        with self._translated_errors(), self._streams.lend() as stream:
            yield stream

    def run(self, exchange: Exchange, timeout: float | None) -> Any:
        with self._translated_errors(), self._channel_for(exchange) as method:
            answer = method(exchange.send, timeout=timeout)
            if isinstance(exchange.send, bytes):
                return exchange.read(answer)
            try:
                return exchange.read(answer)
            finally:
                answer.cancel()

    async def run_async(self, exchange: Exchange, timeout: float | None) -> Any:
        outcome: concurrent.futures.Future[Any] = concurrent.futures.Future()
        with self._translated_errors(), self._channel_for(exchange) as method:
            if isinstance(exchange.send, bytes):
                call = method.future(exchange.send, timeout=timeout)
                call.add_done_callback(partial(_settle, outcome, lambda done: done.result()))
            else:
                call = method(exchange.send, timeout=timeout)
                # Not a pool's thread: a reply that waited for one would hold the server's memory.
                reader = partial(_settle, outcome, exchange.read, call)
                threading.Thread(target=reader, daemon=True).start()
            try:
                answer = await asyncio.wrap_future(outcome)
            finally:
                call.cancel()
        return exchange.read(answer) if isinstance(exchange.send, bytes) else answer

    def _channel_for(self, exchange: Exchange) -> contextlib.AbstractContextManager[Any]:
        return self._channels.for_call(exchange.method, exchange.size)

    @contextlib.contextmanager
    def _translated_errors(self) -> Iterator[None]:
        try:
            yield
        except grpc.RpcError as failure:
            raise _errors.from_rpc_error(failure, self.address) from None
        except ValueError:
            # What grpcio raises for a call on a closed channel.
            if self._channels.closed:
                raise _errors.Cancelled("the client is closed") from None
            raise


class Connections:
    """A client's transports: its own, and one for each address that a cache has named."""

    def __init__(self, address: str, most_each: int) -> None:
        self.own = Transport(address, most_each)
        self._most_each = most_each
        self._by_address = {address: self.own}
        self._lock = threading.Lock()
        self._closed = False

    def to(self, address: str) -> Transport:
        """An empty address stands for the client's own."""
        with self._lock:
            if not address or self._closed:
                return self.own
            if address not in self._by_address:
                self._by_address[address] = Transport(address, self._most_each)
            return self._by_address[address]

    def close(self) -> None:
        with self._lock:
            self._closed = True
        for transport in self._by_address.values():
            transport.close()


def _settle(outcome: concurrent.futures.Future[Any], read: Callable[[Any], Any], call: Any) -> None:
    if outcome.set_running_or_notify_cancel():
        try:
            outcome.set_result(read(call))
        except Exception as error:
            outcome.set_exception(error)
