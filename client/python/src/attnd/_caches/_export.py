"""Moves all of a cache out of a server, and into one, a piece at a time."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from attnd._caches import _cache_calls, _export_format, _steps
from attnd._caches._export_format import Layer
from attnd._caches._handle import Handle
from attnd._operations._reports import LayerInfo, ServerInfo
from attnd._tensors._arrays import CODES, FLOAT32, Array
from attnd._tensors._payload import WIRE_DTYPES
from attnd._transport._connections import Connections
from attnd._transport._waiting import Procedure, Waiter
from attnd._transport._wire import Request

# Enough to hide the cost of a call, where another is under way meanwhile.
_PIECE_BYTES = 32 << 20
# grpcio's copies under the GIL set the rate, and more reads only contend for that.
_READS_AT_ONCE = 4
# A read over gRPC is slow to get going, so a large export makes long ones.
_MAX_DOWNLOAD_BYTES = 128 << 20
# Writes over gRPC cannot overlap, and each takes about 10 ms to get going and to end.
_UPLOAD_BYTES = 1 << 30
_HEAD_ALIGNMENT = 16


async def save(waiter: Waiter, handle: Handle) -> dict[str, Array]:
    # The fork is a snapshot, whatever happens to the cache meanwhile.
    snapshot = await _cache_calls.fork(waiter, handle)
    try:
        info = await _cache_calls.describe(waiter, snapshot)
        server = await _cache_calls.server_info(waiter, snapshot)
        coded = "k" * bool(info.key_bits) + "v" * bool(info.value_bits)
        layers = [_empty_layer(number, layer, coded) for number, layer in info.layers.items()]
        await _fill(waiter, snapshot, server, layers)
        return _export_format.flatten(vars(info), layers)
    finally:
        await _cache_calls.discard(waiter, snapshot)


async def load(
    waiter: Waiter, connections: Connections, exported: Any, given: Mapping[str, Any]
) -> Handle:
    """Each of keep, key_bits and value_bits that is `given` replaces the export's."""
    options, layers = _export_format.read(exported)
    options |= {name: given[name] for name in options if given[name] is not None}
    handle = await _cache_calls.open_cache(waiter, connections, options)
    try:
        server = await _cache_calls.server_info(waiter, handle)
        piece = 2 * _PIECE_BYTES if connections.regions else _UPLOAD_BYTES
        limit = min(piece, server.limits.request_bytes, _our_share(server))
        await _send(waiter, handle, (x for layer in layers for x in _writes(limit, layer)))
    except BaseException:
        await _cache_calls.discard(waiter, handle)
        raise
    return handle


async def read_layer(
    waiter: Waiter, handle: Handle, server: ServerInfo, number: int, info: LayerInfo
) -> dict[str, Array]:
    """Its k and v, its k alone if it is latent, or its state. All are floats."""
    layer = _empty_layer(number, info, "")
    await _fill(waiter, handle, server, [layer])
    return layer.arrays


def _empty_layer(number: int, info: LayerInfo, coded: str) -> Layer:
    """`coded` has those of k and v that are to be read as codes."""
    layer = Layer(number, info.first_kept, info.length, {})
    if info.recurrent:
        layer.arrays["state"] = np.empty((info.heads, info.key_size, info.value_size), FLOAT32)
        return layer
    rows, sizes = (info.length - info.first_kept, info.heads), {"k": info.key_size}
    if info.latent:
        layer.fields["value_size"] = info.value_size
    else:
        sizes["v"] = info.value_size
    for name, size in sizes.items():
        if name in coded:
            layer.fields[f"{name}_coded"] = {"dtype": WIRE_DTYPES[info.dtype], "size": size}
            # A head is padded to 8 codes, and each 128 of those have a float32 scale.
            width = 8 * math.ceil(size / 8) + 4 * math.ceil(size / 128)
            layer.arrays[name] = np.empty((*rows, width), CODES)
        else:
            layer.arrays[name] = np.empty((*rows, size), info.dtype)
    return layer


async def _fill(waiter: Waiter, handle: Handle, server: ServerInfo, layers: list[Layer]) -> None:
    piece = _PIECE_BYTES
    if not handle.connections.regions:
        size = sum(array.nbytes for layer in layers for array in layer.arrays.values())
        piece = min(max(piece, size // (2 * _READS_AT_ONCE)), _MAX_DOWNLOAD_BYTES)
    limit = min(piece, server.limits.reply_bytes, _our_share(server) // _READS_AT_ONCE)
    reads: list[Procedure[None]] = []
    for layer in layers:
        read = partial(_cache_calls.read, handle=handle, layer=layer.number)
        if "state" in layer.arrays:
            reads.append(partial(read, into={"state": layer.arrays["state"][None]}))
            continue
        codes = any(array.dtype == CODES for array in layer.arrays.values())
        for start, into in _pieces(limit, layer):
            if count := len(into["k"]):
                span = {"first": layer.first_kept + start, "count": count}
                reads.append(partial(read, into=into, codes=codes, **span))
    await _run_some_at_once(waiter, reads, _READS_AT_ONCE)


def _writes(limit: int, layer: Layer) -> Iterator[tuple[int, Request]]:
    """Each with its layer's number."""
    if (state := layer.arrays.get("state")) is not None:
        yield layer.number, _cache_calls.write_request({"state": state[None]}, lens=[layer.length])
        return
    for start, piece in _pieces(limit, layer):
        fields = {"first_position": None if start else layer.first_kept, **layer.fields}
        yield layer.number, _cache_calls.write_request(piece, **fields)


async def _send(waiter: Waiter, handle: Handle, writes: Iterator[tuple[int, Request]]) -> None:
    """A cache takes one change at a time, but the next can be packed meanwhile."""
    previous: list[Procedure[Any]] = []
    for layer, request in writes:
        stage: Procedure[Any] = partial(
            handle.connections.stage, request=request, server=handle.server
        )
        await waiter.gather([*previous, stage])
        previous = [partial(_steps.change, handles=[handle], layer=layer, request=request)]
    await waiter.gather(previous)


def _pieces(limit: int, layer: Layer) -> Iterator[tuple[int, dict[str, Array]]]:
    """The first row of each, and its part of the layer's arrays."""
    arrays = layer.arrays.values()
    units = sum(x.shape[1] * math.ceil(x.shape[2] * x.itemsize / _HEAD_ALIGNMENT) for x in arrays)
    step = max(1, limit // max(1, units * _HEAD_ALIGNMENT))
    # A layer with no keys left still has a length, a dtype and sizes.
    for start in range(0, max(len(layer.arrays["k"]), 1), step):
        yield start, {name: array[start : start + step] for name, array in layer.arrays.items()}


async def _run_some_at_once(
    waiter: Waiter, procedures: Sequence[Procedure[None]], count: int
) -> None:
    left = list(reversed(procedures))

    async def work(waiter: Waiter) -> None:
        try:
            while left:
                await left.pop()(waiter)
        finally:
            left.clear()

    await waiter.gather([work] * min(len(left), count))


def _our_share(server: ServerInfo) -> int:
    """The bytes to have under way. Other callers need room too, as do a batch's own lists."""
    devices = (min(device.memory_bytes, device.cache_bytes) for device in server.devices)
    return min(server.limits.in_flight_bytes, *devices) // 4
