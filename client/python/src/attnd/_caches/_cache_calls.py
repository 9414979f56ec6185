"""The RPCs that manage caches, and move tensors in and out of them without computing."""

import contextlib
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from attnd import _errors
from attnd._caches import _closing, _steps
from attnd._caches._steps import Handle
from attnd._operations import _reports
from attnd._tensors import _batch, _values
from attnd._tensors._arrays import FLOAT32, Array
from attnd._tensors._batch import Operand
from attnd._tensors._payload import WireTensor
from attnd._transport import _wire
from attnd._transport._rpc import Connections, Exchange, Transport
from attnd._transport._waiting import Waiter
from attnd._transport._worker import WORKER
from attnd.v1 import attnd_pb2, cache_pb2

# How long to try to close a discarded cache. Failing that, it expires.
DISCARD_SECONDS = 5


async def server_info(waiter: Waiter, transport: Transport) -> _reports.ServerInfo:
    request = attnd_pb2.InfoRequest().SerializeToString()
    exchange = Exchange("Info", request, attnd_pb2.InfoReply.FromString)
    return _reports.server_info(await waiter.call(transport, exchange))


def keep_fields(keep: Any) -> dict[str, Any]:
    """A caller's `keep`, for a request that opens a cache."""
    if keep is not None and not isinstance(keep, Mapping):
        raise _values.refusal("keep", keep, "a dict from layers to how many keys each keeps")
    keep = keep or {}
    return {
        "keep_layers": [_values.int32("a layer in keep", layer, minimum=0) for layer in keep],
        "keep_tokens": [_values.int32(f"keep[{layer}]", keep[layer], minimum=0) for layer in keep],
    }


async def open_cache(
    waiter: Waiter, connections: Connections, keep: Any, address: str = ""
) -> Handle:
    request = cache_pb2.OpenCacheRequest(**keep_fields(keep))
    read = partial(Handle, connections)
    exchange = Exchange("OpenCache", request.SerializeToString(), read, opens=True)
    return await waiter.call(connections.to(address), exchange)


async def fork(waiter: Waiter, handle: Handle) -> Handle:
    read = partial(Handle, handle.connections)
    exchange = Exchange("ForkCache", handle.request(), read, opens=True)
    copy = await waiter.call(handle.transport, exchange)
    if handle.inherited and (await _steps.describe(waiter, handle)).change != handle.last_change:
        await discard(waiter, copy)
        raise _errors.FailedPrecondition(
            "the process that this one was forked from has changed the cache since, so it no "
            "longer holds what this process last saw"
        )
    return copy


async def describe(waiter: Waiter, handle: Handle) -> _reports.CacheInfo:
    return _reports.cache_info(await _steps.describe(waiter, handle), handle.transport.address)


async def close(waiter: Waiter, handle: Handle) -> None:
    """The handle is closed even if this fails, and closing it again then tries again."""
    handle.closed = True
    if WORKER.is_current():
        _closing.close_soon(handle.id)
    elif handle.id in _closing.OPEN:
        # Always with a timeout: a finalizer may be blocking the thread that it waits for.
        waiter = waiter.with_default_timeout(DISCARD_SECONDS)
        with contextlib.suppress(_errors.NotFound):
            await waiter.call(handle.transport, _closing.exchange(handle.id))
        _closing.OPEN.pop(handle.id, None)


async def discard(waiter: Waiter, handle: Handle) -> None:
    """Closes the cache without masking an exception that is propagating."""
    with contextlib.suppress(_errors.Error):
        await close(waiter.with_timeout(DISCARD_SECONDS), handle)


async def truncate(waiter: Waiter, handle: Handle, length: int, layer: int | None) -> None:
    header = cache_pb2.TruncateCacheRequest(lengths=[length])
    request = _wire.request("truncate_cache", header, {}, 0)
    await _steps.change(waiter, handle.transport, [handle], layer, request)


def truncation(n: Any, layer: Any) -> tuple[int, int | None]:
    """The arguments of a caller's truncate."""
    if (length := _values.integer("n", n)) < 0:
        raise _values.refusal("n", length, "at least 0: it counts the tokens that stay")
    return min(length, _values.INT32_MAX), None if layer is None else _values.layer(layer)


def read_keys(given: Mapping[str, Any], caches: int) -> tuple[Operand, Operand, list[int]]:
    """Takes the arguments of a caller's append by name."""
    keys, values = _batch.operands(given.get("layout"), k=given["k"], v=given["v"])
    _batch.check_same_rows("v", values, "k", keys)
    lens = keys.lengths("kv_lens", given.get("kv_lens"))
    _batch.check_one_cache_each(keys.sequences(lens), caches)
    return keys, values, lens


async def append(
    waiter: Waiter, handles: Sequence[Handle], layer: int, given: Mapping[str, Any]
) -> None:
    """`given` has k and v, and may have layout, kv_lens and first_position."""
    k, v, lens = read_keys(given, len(handles))
    position = given.get("first_position")
    header = cache_pb2.WriteCacheRequest(layout=k.layout, lens=lens, first_position=position)
    request = _wire.request("write_cache", header, {"k": k, "v": v}, 0)
    await _steps.change(waiter, handles[0].transport, handles, layer, request)


async def write_state(
    waiter: Waiter, handle: Handle, layer: int, state: Array, length: int
) -> None:
    header = cache_pb2.WriteCacheRequest(lens=[length])
    tensors = {"state": WireTensor.of(state[None], FLOAT32)}
    request = _wire.request("write_cache", header, tensors, 0)
    await _steps.change(waiter, handle.transport, [handle], layer, request)


async def read(
    waiter: Waiter, handle: Handle, layer: int, reply_bytes: int, **span: Any
) -> dict[str, Array]:
    """A layer's `state`, or its `k` and `v` at the `count` positions from `first`."""
    request = _wire.request("read_cache", cache_pb2.ReadCacheRequest(**span), {}, reply_bytes)
    return (await _steps.read(waiter, handle.transport, [handle], layer, request)).tensors
