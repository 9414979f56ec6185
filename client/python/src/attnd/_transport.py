"""Carries any operation over a gRPC channel, blocking or awaited.

Both ways use grpcio's threaded channel. grpc.aio's is bound to one event loop, and reports INTERNAL
in place of the server's status when a write fails, as it does when an upload is refused.
"""

import asyncio
import concurrent.futures
import contextlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import grpc

from attnd import _errors, _wire
from attnd.v1 import attnd_pb2

_SERVICE = attnd_pb2.DESCRIPTOR.services_by_name["Attnd"]
_METHOD_BY_REQUEST = {method.input_type: method.name for method in _SERVICE.methods}

# A stream costs a thread and a few more messages, which pays once there are chunks to overlap.
_MOST_UNARY_BYTES = 2 << 20


@dataclass(frozen=True)
class Exchange:
    """One RPC: its message or stream of messages, and how to read what comes back."""

    method: str
    send: bytes | Iterator[bytes]
    read: Callable[[Any], Any]


def exchange(request: _wire.Request, finish: Callable[[_wire.Reply], Any]) -> Exchange:
    if max(request.size(), request.reply_bytes) <= _MOST_UNARY_BYTES:
        return Exchange(
            _METHOD_BY_REQUEST[request.header.DESCRIPTOR],
            _wire.encode_whole(request),
            lambda message: finish(_wire.decode_whole(request.operation, message)),
        )
    return Exchange(
        "Chunked",
        _wire.encode_chunks(request),
        lambda messages: finish(_wire.decode_chunks(request.operation, messages)),
    )


class Transport:
    """Thread-safe."""

    def __init__(self, address: str) -> None:
        self._address = address
        self._closed = False
        self._channel = grpc.insecure_channel(address)
        self._methods: dict[str, Any] = {}
        for method in _SERVICE.methods:
            path = f"/{_SERVICE.full_name}/{method.name}"
            bind = (
                self._channel.stream_stream
                if method.name == "Chunked"
                else self._channel.unary_unary
            )
            self._methods[method.name] = bind(path)

    def close(self) -> None:
        self._closed = True
        self._channel.close()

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
            raise _errors.from_rpc_error(failure, self._address) from None
        except ValueError:
            # What grpcio raises for a call on a closed channel.
            if self._closed:
                raise _errors.Cancelled("the client is closed") from None
            raise


def _settle(outcome: concurrent.futures.Future[Any], read: Callable[[Any], Any], call: Any) -> None:
    if outcome.set_running_or_notify_cancel():
        try:
            outcome.set_result(read(call))
        except Exception as error:
            outcome.set_exception(error)
