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
from attnd._streams import Stream, StreamPool
from attnd.v1 import attnd_pb2

_SERVICE = attnd_pb2.DESCRIPTOR.services_by_name["Attnd"]
_METHOD_BY_REQUEST = {method.input_type: method.name for method in _SERVICE.methods}

# A stream costs a thread and a few more messages, which pays once there are chunks to overlap.
_MOST_UNARY_BYTES = 2 << 20
# A step's reply is sized by its worst case, which is several times what most turn out to be.
_MOST_STEP_REPLY_BYTES = 16 << 20
# The server's own limit on a message. gRPC's default is 4 MiB.
_RECEIVE_BYTES = 64 << 20


@dataclass(frozen=True)
class Exchange:
    """One RPC: its message or stream of messages, and how to read what comes back."""

    method: str
    send: bytes | Iterator[bytes]
    read: Callable[[Any], Any]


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
    )


def chunked(request: _wire.Request) -> Exchange:
    return Exchange(
        "Chunked", _wire.encode_chunks(request), partial(_wire.decode_chunks, request.operation)
    )


class Transport:
    """The connection to one address. Thread-safe."""

    def __init__(self, address: str) -> None:
        self.address = address
        self._closed = False
        self._channel = grpc.insecure_channel(
            address, [("grpc.max_receive_message_length", _RECEIVE_BYTES)]
        )
        self._methods: dict[str, Any] = {}
        for method in _SERVICE.methods:
            path = f"/{_SERVICE.full_name}/{method.name}"
            bind = (
                self._channel.stream_stream
                if method.name in ("Chunked", "Steps")
                else self._channel.unary_unary
            )
            self._methods[method.name] = bind(path)
        self._streams = StreamPool(partial(Stream, self._methods["Steps"], address))
        # An idle stream's threads would keep the channel of a dropped client open for good.
        weakref.finalize(self, self._streams.end_idle).atexit = False

    def close(self) -> None:
        self._closed = True
        self._channel.close()

    @contextlib.contextmanager
    def stream(self) -> Iterator[Stream | None]:
        """Lends a stream of steps, or None if too many are in use."""
        with self._translated_errors(), self._streams.lend() as stream:
            yield stream

    def run(self, exchange: Exchange, timeout: float | None) -> Any:
        method = self._methods[exchange.method]
        with self._translated_errors():
            answer = method(exchange.send, timeout=timeout)
            if isinstance(exchange.send, bytes):
                return exchange.read(answer)
            try:
                return exchange.read(answer)
            finally:
                answer.cancel()

    async def run_async(self, exchange: Exchange, timeout: float | None) -> Any:
        method = self._methods[exchange.method]
        outcome: concurrent.futures.Future[Any] = concurrent.futures.Future()
        with self._translated_errors():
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

    @contextlib.contextmanager
    def _translated_errors(self) -> Iterator[None]:
        try:
            yield
        except grpc.RpcError as failure:
            raise _errors.from_rpc_error(failure, self.address) from None
        except ValueError:
            # What grpcio raises for a call on a closed channel.
            if self._closed:
                raise _errors.Cancelled("the client is closed") from None
            raise


class Connections:
    """A client's transports: its own, and one for each address that a cache has named."""

    def __init__(self, address: str) -> None:
        self.own = Transport(address)
        self._by_address = {address: self.own}
        self._lock = threading.Lock()
        self._closed = False

    def to(self, address: str) -> Transport:
        """An empty address stands for the client's own."""
        with self._lock:
            if not address or self._closed:
                return self.own
            if address not in self._by_address:
                self._by_address[address] = Transport(address)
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
