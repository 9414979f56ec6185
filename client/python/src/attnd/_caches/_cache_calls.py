"""The RPCs that manage caches, and move tensors in and out of them without computing."""

import contextlib
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from attnd import _errors
from attnd._caches import _closing, _moves, _repeats, _steps
from attnd._caches._handle import Handle
from attnd._operations import _attention, _reports
from attnd._tensors import _arrays, _batch, _values
from attnd._tensors._arrays import Array
from attnd._tensors._batch import Operand
from attnd._tensors._payload import WireTensor
from attnd._transport import _wire
from attnd._transport._connections import Connections
from attnd._transport._rpc import Exchange, Transport
from attnd._transport._waiting import Waiter
from attnd._transport._worker import WORKER
from attnd.v1 import attnd_pb2, cache_pb2

# How long to try to close a discarded cache. Failing that, it expires.
DISCARD_SECONDS = 5
BITS = ("key_bits", "value_bits")


async def server_info(waiter: Waiter, of: Transport | Handle) -> _reports.ServerInfo:
    """Of the server at an address, or of wherever a cache is."""
    request = attnd_pb2.InfoRequest().SerializeToString()
    exchange = Exchange("Info", request, attnd_pb2.InfoReply.FromString)
    if isinstance(of, Handle):
        return _reports.server_info(await _moves.call(waiter, of, exchange))
    return _reports.server_info(await waiter.call(of, exchange))


def option_fields(given: Mapping[str, Any]) -> dict[str, Any]:
    """A caller's keep, key_bits and value_bits, for a request that opens a cache."""
    keep = given.get("keep")
    if keep is not None and not isinstance(keep, Mapping):
        raise _values.refusal("keep", keep, "a dict from layers to how many keys each keeps")
    keep = keep or {}
    return {
        "keep_layers": [_values.int32("a layer in keep", layer, minimum=0) for layer in keep],
        "keep_tokens": [_values.int32(f"keep[{layer}]", keep[layer], minimum=0) for layer in keep],
        **{name: _bits(name, given.get(name)) for name in BITS},
    }


def _bits(name: str, value: Any) -> int:
    if value is not None and _values.plain(name, value) != 8:
        raise _values.refusal(name, value, "8, or None to store them as they are sent")
    return 0 if value is None else 8


def check_bits(request: Any, info: cache_pb2.CacheInfo) -> None:
    """A server that knows nothing of them opens the cache all the same."""
    if any(getattr(request, name) != getattr(info, name) for name in BITS):
        raise _errors.FailedPrecondition("the server has no 8-bit caches; upgrade it")


async def open_cache(
    waiter: Waiter, connections: Connections, options: Mapping[str, Any], address: str = ""
) -> Handle:
    request = cache_pb2.OpenCacheRequest(**option_fields(options))

    def read(reply: bytes) -> Handle:
        handle = Handle(connections, reply)
        check_bits(request, cache_pb2.CacheInfo.FromString(reply))
        return handle

    exchange = Exchange("OpenCache", request.SerializeToString(), read, opens=True)
    return await waiter.call(connections.to(address), exchange)


async def fork(waiter: Waiter, handle: Handle) -> Handle:
    read = partial(Handle, handle.connections, home=handle.home)
    exchange = Exchange("ForkCache", handle.request(), read, opens=True)
    copy = await _moves.call(waiter, handle, exchange)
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
            await _moves.call(waiter, handle, _closing.exchange(handle.id))
        _closing.OPEN.pop(handle.id, None)


async def discard(waiter: Waiter, handle: Handle) -> None:
    """Closes the cache without masking an exception that is propagating."""
    with contextlib.suppress(_errors.Error):
        await close(waiter.with_timeout(DISCARD_SECONDS), handle)


async def truncate(
    waiter: Waiter, handles: Sequence[Handle], lengths: Sequence[int], layer: int | None = None
) -> None:
    """To one length, or one for each cache; in that layer, or in every one."""
    header = cache_pb2.TruncateCacheRequest(lengths=lengths)
    await _steps.change(waiter, handles, layer, _wire.request("truncate_cache", header, {}, 0))


async def crop(waiter: Waiter, handles: Sequence[Handle], lengths: Mapping[int, int]) -> None:
    """Truncates each of those layers to its own length, in all the caches."""
    layers = sorted(lengths)
    if len(layers) == 1:
        await truncate(waiter, handles, [lengths[layers[0]]], layers[0])
    elif layers:
        # Always in full, which a server that knows nothing of `layers` refuses.
        every = [lengths[layer] for layer in layers] * len(handles)
        header = cache_pb2.TruncateCacheRequest(lengths=every, layers=layers)
        await _steps.change(waiter, handles, None, _wire.request("truncate_cache", header, {}, 0))


async def select(
    waiter: Waiter,
    handles: Sequence[Handle],
    starts: Sequence[int],
    positions: Sequence[Sequence[int]],
    layers: Sequence[int] = (),
) -> None:
    """With one start or one for each cache, and each one's positions. Default: in every layer."""
    header = cache_pb2.SelectCacheRequest(
        layers=layers,
        starts=starts,
        positions=[position for each in positions for position in each],
        counts=map(len, positions),
    )
    await _steps.change(waiter, handles, None, _wire.request("select_cache", header, {}, 0))


def truncation(n: Any, layer: Any) -> tuple[int, int | None]:
    """The arguments of a caller's truncate."""
    if (length := _values.integer("n", n)) < 0:
        raise _values.refusal("n", length, "at least 0: it counts the tokens that stay")
    return min(length, _values.INT32_MAX), None if layer is None else _values.layer(layer)


def read_keys(
    given: Mapping[str, Any], caches: int
) -> tuple[Operand, Operand | None, list[int], int | None]:
    """From the arguments of a caller's append: k, v, their lengths and the value_size."""
    (keys, *values), value_size = _attention.read_keys(given)
    lens = keys.lengths("kv_lens", given.get("kv_lens"))
    _batch.check_one_cache_each(keys.sequences(lens), caches)
    return keys, values[0] if values else None, lens, value_size


async def append(
    waiter: Waiter, handles: Sequence[Handle], layer: int, given: dict[str, Any]
) -> None:
    """`given` has k and v, and may have layout, kv_lens and value_size."""
    request = _repeats.prepare(_prepare_append, given, len(handles)).request
    await _steps.change(waiter, handles, layer, request)


def _prepare_append(given: dict[str, Any], caches: int) -> _wire.Prepared:
    k, v, lens, value_size = read_keys(given, caches)
    header = cache_pb2.WriteCacheRequest(layout=k.layout, lens=lens, value_size=value_size)
    request = _wire.request("write_cache", header, {"k": k, "v": v}, 0, k.gpu)
    return _wire.Prepared(request, lambda _: None)


async def write_state(
    waiter: Waiter, handle: Handle, layer: int, state: Array, length: int
) -> None:
    request = write_request({"state": state.astype(np.float32, copy=False)[None]}, lens=[length])
    await _steps.change(waiter, [handle], layer, request)


def write_request(arrays: Mapping[str, Array], **fields: Any) -> _wire.Request:
    """A WriteCacheRequest with those tensors and other fields."""
    tensors = {name: WireTensor.of(x, _arrays.native_dtype(x)) for name, x in arrays.items()}
    return _wire.request("write_cache", cache_pb2.WriteCacheRequest(**fields), tensors, 0)


async def read(
    waiter: Waiter, handle: Handle, layer: int, into: Mapping[str, Array], **span: Any
) -> None:
    """Fills `into` with a layer's `state`, or its `k` and `v` at `count` positions from `first`."""
    size = sum(array.nbytes for array in into.values())
    request = _wire.request("read_cache", cache_pb2.ReadCacheRequest(**span), {}, size)
    request.into = into
    await _steps.read(waiter, [handle], layer, request)
