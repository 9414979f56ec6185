"""The RPCs on saved contexts."""

import array
import contextlib
import math
import time
from collections.abc import AsyncIterator, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import grpc
import numpy as np

from attnd import _errors
from attnd._caches import _cache_calls, _moves, _steps
from attnd._caches._handle import Handle
from attnd._operations import _reports
from attnd._operations._reports import ContextInfo
from attnd._tensors import _arrays, _values
from attnd._tensors._arrays import Array
from attnd._transport import _wire
from attnd._transport._connections import Connections
from attnd._transport._rpc import Exchange, Transport
from attnd._transport._waiting import Waiter
from attnd.v1 import context_pb2

T = TypeVar("T")
Page = context_pb2.ListContextsReply

# A client's timeout is chosen for steps, and a save may write tens of gigabytes.
_MIN_SAVE_SECONDS = 600
# A save that was refused after this long has filled the disk, which each retry would do again.
_LONG_SAVE_SECONDS = 1
# How long to wait for the replica that holds a context, when any other could open it too.
_HOLDER_SECONDS = 2
# The server's limits. Far past them, gRPC would refuse the message with a status that is retried.
_MAX_TEXT_BYTES = 256
_MAX_METADATA_BYTES = 64 << 10
_MAX_TOKENS = 1 << 22
MAX_CLIENT_STATE_BYTES = 60 << 20


@dataclass(frozen=True)
class Opened:
    """A new cache, and the context that it starts from. `name` is empty if there is none."""

    handle: Handle
    length: int
    name: str
    client_state: bytes
    contents: _reports.CacheInfo


def save_timeout(timeout: float | None, clients: float | None) -> float | None:
    """For a save with that timeout of its own, by a client with the other."""
    return max(clients, _MIN_SAVE_SECONDS) if timeout is None and clients is not None else timeout


async def save(handle: Handle, given: Mapping[str, Any], waiter: Waiter) -> ContextInfo:
    """`given` has the arguments of a caller's save, and may have client_state and whole_only."""
    model, tokens, metadata = given["model"], given["tokens"], given["metadata"]
    if not isinstance(metadata, bytes | bytearray) or len(metadata) > _MAX_METADATA_BYTES:
        raise _values.refusal("metadata", metadata, f"bytes, at most {_MAX_METADATA_BYTES}")
    if tokens is not None and model is None:
        raise _values.refusal("model", model, "given with tokens: it names the weights")
    request = context_pb2.SaveContextRequest(
        cache=handle.id,
        # With this, the server knows a repeat of the save even if the cache has gone since.
        change=handle.last_change,
        name=_text("name", given["name"]),
        model=None if model is None else _text("model", model),
        metadata=bytes(metadata),
        replace=_values.flag("replace", given["replace"]),
        client_state=given.get("client_state"),
        whole_only=given.get("whole_only"),
    )
    packed = b"" if tokens is None else _packed(request.TOKENS_FIELD_NUMBER, tokens)
    handle.check_open()
    if handle.in_doubt:
        request.change = (await _steps.describe(waiter, handle)).change
    message = request.SerializeToString() + packed
    exchange = Exchange("SaveContext", message, context_pb2.ContextInfo.FromString, len(message))

    async def attempt() -> context_pb2.ContextInfo | _errors.Error:
        started = time.monotonic()
        try:
            return await waiter.call_once(handle.transport, exchange)
        except _errors.ResourceExhausted as refusal:
            if time.monotonic() - started < _LONG_SAVE_SECONDS:
                raise
            return refusal

    with _explained(handle.transport):
        outcome = await _moves.retry(waiter, [handle], attempt)
    if isinstance(outcome, _errors.Error):
        raise outcome
    return _reports.context_info(outcome)


async def open_named(connections: Connections, name: Any, waiter: Waiter) -> Opened:
    request = context_pb2.OpenContextRequest(name=_text("name", name))
    return await _open(waiter, connections, "OpenContext", request, b"")


async def open_prefix(connections: Connections, given: Mapping[str, Any], waiter: Waiter) -> Opened:
    """`given` has tokens, model, leave_tokens and keep, and may have the bits."""
    request = context_pb2.OpenPrefixRequest(
        model=_text("model", given["model"]),
        leave_tokens=_values.int32("leave_tokens", given["leave_tokens"], minimum=0),
        **_cache_calls.option_fields(given),
    )
    packed = _packed(request.TOKENS_FIELD_NUMBER, given["tokens"])
    return await _open(waiter, connections, "OpenPrefix", request, packed)


async def _open(
    waiter: Waiter, connections: Connections, method: str, request: Any, packed: bytes
) -> Opened:
    """At the replica that has the context's pages, if that has room for another reader."""

    def exchange(routing: context_pb2.Routing) -> Exchange[Opened | str]:
        request.routing = routing
        message = request.SerializeToString() + packed
        return Exchange(method, message, partial(_opened, connections, request), opens=True)

    found = await _call(waiter, connections.own, exchange(context_pb2.ROUTING_PREFER_HOLDER))
    if isinstance(found, str):
        brief = waiter.with_timeout(min(_HOLDER_SECONDS, (waiter.seconds_left() or math.inf) / 2))
        with contextlib.suppress(_errors.Error):
            holder = connections.to(found)
            found = await brief.call_once(holder, exchange(context_pb2.ROUTING_UNLESS_BUSY))
    if isinstance(found, str):
        found = await _call(waiter, connections.own, exchange(context_pb2.ROUTING_HERE))
    if isinstance(found, str):
        raise _errors.ServerError("the server has named a holder, though it was told to open")
    return found


async def list_page(transport: Transport, after: str, waiter: Waiter) -> Page:
    message = context_pb2.ListContextsRequest(after=after).SerializeToString()
    return await _call(waiter, transport, Exchange("ListContexts", message, Page.FromString))


async def pages(transport: Transport, waiter: Waiter) -> AsyncIterator[Page]:
    yield (page := await list_page(transport, "", waiter))
    while page.more and page.contexts:
        yield (page := await list_page(transport, page.contexts[-1].name, waiter))


async def list_all(transport: Transport, waiter: Waiter) -> list[ContextInfo]:
    found = pages(transport, waiter)
    return [_reports.context_info(each) async for page in found for each in page.contexts]


async def delete(transport: Transport, name: Any, waiter: Waiter) -> None:
    message = context_pb2.DeleteContextRequest(name=_text("name", name)).SerializeToString()
    exchange = Exchange("DeleteContext", message, bytes, repeated_gets=_errors.NotFound)
    await _call(waiter, transport, exchange)


def token_ids(tokens: Any) -> Array:
    """A caller's `tokens`: a list, or a tensor of shape [n] or, as tokenizers give, [1, n]."""
    if isinstance(tokens, list):
        # Twice as fast as NumPy or as "i". What it cannot take is left to NumPy.
        with contextlib.suppress(TypeError, OverflowError):
            tokens = np.asarray(array.array("I", tokens))
    need = "one row of integers"
    try:
        ids = np.asarray(
            _arrays.to_numpy("tokens", tokens) if _arrays.is_tensor(tokens) else tokens
        )
    except (ValueError, OverflowError):
        raise _values.refusal("tokens", tokens, need) from None
    ids = ids[0] if ids.ndim == 2 and len(ids) == 1 else ids
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise _values.refusal("tokens", tokens, need)
    if len(ids) > _MAX_TOKENS:
        raise _errors.InvalidArgument(f"there are {len(ids)} tokens, but the most is {_MAX_TOKENS}")
    for i in (ids.argmin(), ids.argmax()) if ids.size else ():
        _values.int32(f"tokens[{i}]", int(ids[i]))
    return ids.astype("<i4")


def _packed(field: int, tokens: Any) -> bytes:
    """The field as it is on the wire. protobuf would take a long prompt's ids one by one."""
    return _wire.framed(field, token_ids(tokens).tobytes())


def _text(name: str, value: Any) -> str:
    try:
        if isinstance(value, str) and 0 < len(value.encode()) <= _MAX_TEXT_BYTES:
            return value
    except UnicodeEncodeError:
        pass
    raise _values.refusal(name, value, f"a string of 1 to {_MAX_TEXT_BYTES} bytes in UTF-8")


def _opened(connections: Connections, request: Any, serialized: bytes) -> Opened | str:
    """Or the address of the replica to ask instead."""
    reply = context_pb2.OpenedContext.FromString(serialized)
    if reply.holder:
        return reply.holder
    handle = Handle(connections, reply.cache.SerializeToString())
    if not reply.HasField("context") and hasattr(request, "key_bits"):
        _cache_calls.check_bits(request, reply.cache)
    contents = _reports.cache_info(reply.cache, handle.transport.address)
    return Opened(handle, reply.length, reply.context.name, reply.client_state, contents)


async def _call(waiter: Waiter, transport: Transport, exchange: Exchange[T]) -> T:
    with _explained(transport):
        return await waiter.call(transport, exchange)


@contextlib.contextmanager
def _explained(transport: Transport) -> Iterator[None]:
    try:
        yield
    except _errors.Error as failure:
        if failure.code == grpc.StatusCode.UNIMPLEMENTED:
            failure.args = (f"attnd at {transport.address} has no saved contexts; upgrade it",)
        elif isinstance(failure, _errors.NotFound) and "," in transport.address:
            failure.args = (f"{failure}; replicas share contexts only if they share their --data",)
        raise
