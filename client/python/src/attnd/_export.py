"""A cache as a flat dict of plain arrays, and back. docs/caches.md defines the format."""

import math
import zipfile
from collections.abc import Mapping
from typing import Any

import numpy as np

from attnd import _arrays, _cache_calls, _values
from attnd._arrays import BFLOAT16, FLOAT32, Array
from attnd._errors import InvalidArgument
from attnd._reports import LayerInfo, ServerInfo
from attnd._steps import Handle
from attnd._transport import Connections
from attnd._waiting import Waiter

VERSION = 1

# Enough to hide the cost of a call, and little enough to leave the server to other callers.
_PIECE_BYTES = 8 << 20
_HEAD_ALIGNMENT = 16


async def save(waiter: Waiter, handle: Handle) -> dict[str, Array]:
    # The fork holds still, whatever happens to the cache meanwhile.
    snapshot = await _cache_calls.fork(waiter, handle)
    try:
        info = await _cache_calls.describe(waiter, snapshot)
        server = await _cache_calls.server_info(waiter, snapshot.transport)
        layers = info.layers.values()
        exported: dict[str, Array] = {
            "version": np.array(VERSION, np.int64),
            "keep": np.array(list(info.keep.items()), np.int64).reshape(-1, 2),
            "layers": np.array(list(info.layers), np.int64),
            "lengths": np.array([layer.length for layer in layers], np.int64),
            "first_kept": np.array([layer.first_kept for layer in layers], np.int64),
        }
        for number, layer in info.layers.items():
            for name, array in (await read_layer(waiter, snapshot, server, number, layer)).items():
                # np.load would give bfloat16 back as untyped bytes.
                is_bfloat16 = array.dtype == BFLOAT16
                exported[f"{name}.{number}"] = array.view(np.uint16) if is_bfloat16 else array
        return exported
    finally:
        await _cache_calls.discard(waiter, snapshot)


async def load(waiter: Waiter, connections: Connections, exported: Any, keep: Any) -> Handle:
    """A `keep` that is not None replaces the export's."""
    _check_version(exported)
    numbers = _integers(exported, "layers", None)
    lengths = _integers(exported, "lengths", len(numbers))
    firsts = _integers(exported, "first_kept", len(numbers))
    if len(set(numbers)) < len(numbers):
        raise _values.refusal('exported["layers"]', numbers, "free of repeats")
    if keep is None:
        keep = dict(_integers(exported, "keep", None, 2))

    handle = await _cache_calls.open_cache(waiter, connections, keep)
    try:
        server = await _cache_calls.server_info(waiter, handle.transport)
        # A layer at a time, as an NpzFile reads an array whenever it is asked for.
        for number, first, length in zip(numbers, firsts, lengths, strict=True):
            if f"state.{number}" in exported:
                state = _state(exported, number)
                await _cache_calls.write_state(waiter, handle, number, state, length)
            else:
                k, v = _keys_and_values(exported, number, first, length)
                await _write_keys(waiter, handle, server, number, first, k, v)
    except BaseException:
        await _cache_calls.discard(waiter, handle)
        raise
    return handle


async def read_layer(
    waiter: Waiter, handle: Handle, server: ServerInfo, number: int, layer: LayerInfo
) -> dict[str, Array]:
    if layer.recurrent:
        size = layer.heads * layer.key_size * layer.value_size * FLOAT32.itemsize
        return {"state": (await _cache_calls.read(waiter, handle, number, size))["state"][0]}
    rows = layer.length - layer.first_kept
    k = np.empty((rows, layer.heads, layer.key_size), layer.dtype)
    v = np.empty((rows, layer.heads, layer.value_size), layer.dtype)
    step = _rows_at_once(server, server.limits.reply_bytes, k, v)
    for start in range(0, rows, step):
        keys, values = k[start : start + step], v[start : start + step]
        span = {"first": layer.first_kept + start, "count": len(keys)}
        piece = await _cache_calls.read(waiter, handle, number, keys.nbytes + values.nbytes, **span)
        keys[:], values[:] = piece["k"], piece["v"]
    return {"k": k, "v": v}


async def _write_keys(
    waiter: Waiter, handle: Handle, server: ServerInfo, number: int, first: int, k: Array, v: Array
) -> None:
    step = _rows_at_once(server, server.limits.request_bytes, k, v)
    # A layer with no keys left still has a length, a dtype and sizes.
    for start in range(0, max(len(k), 1), step):
        rows = slice(start, start + step)
        position = None if start else first
        await _cache_calls.append(
            waiter, [handle], number, k[rows], v[rows], first_position=position
        )


def _rows_at_once(server: ServerInfo, limit: int, k: Array, v: Array) -> int:
    # These are shared with other callers, and with the lists that describe a batch.
    shared = [server.limits.in_flight_bytes, *(device.memory_bytes for device in server.devices)]
    units = sum(x.shape[1] * math.ceil(x.shape[2] * x.itemsize / _HEAD_ALIGNMENT) for x in (k, v))
    return max(1, min(_PIECE_BYTES, limit, min(shared) // 4) // max(1, units * _HEAD_ALIGNMENT))


def _check_version(exported: Any) -> None:
    if not isinstance(exported, Mapping):
        raise InvalidArgument(
            f"exported is a {type(exported).__name__}, but must be what cache.export() returned, "
            "or what np.load makes of a file that it was saved to"
        )
    version = _integers(exported, "version")
    if version != VERSION:
        advice = "; upgrade the attnd package" if version > VERSION else ""
        raise InvalidArgument(
            f"the export has format version {version}, but this client reads version {VERSION}"
            + advice
        )


def _array(exported: Mapping[str, Any], key: str) -> Array:
    if key not in exported:
        raise InvalidArgument(f'exported has no "{key}"; is it all that cache.export() returned?')
    try:
        value = exported[key]
    except (AttributeError, EOFError, OSError, ValueError, zipfile.BadZipFile) as error:
        raise InvalidArgument(
            f'exported["{key}"] cannot be read; is its file damaged or closed? {error}'
        ) from error
    return _arrays.to_numpy(f'exported["{key}"]', value)


def _malformed(key: str, array: Array, need: str) -> InvalidArgument:
    return InvalidArgument(
        f'exported["{key}"] is {array.dtype.name} {list(array.shape)}, but must be {need}'
    )


def _integers(exported: Mapping[str, Any], key: str, *shape: int | None) -> Any:
    """As Python numbers. An axis of None has any size."""
    array = _array(exported, key)
    if (
        array.dtype.kind not in "iu"
        or array.ndim != len(shape)
        or any(need not in (None, size) for size, need in zip(array.shape, shape, strict=True))
    ):
        raise _malformed(key, array, f"integers of shape {list(shape)}".replace("None", "n"))
    _values.int32s(f'exported["{key}"]', array.reshape(-1), least=0)
    return array.tolist()


def _state(exported: Mapping[str, Any], number: int) -> Array:
    key = f"state.{number}"
    if f"k.{number}" in exported:
        raise InvalidArgument(f'exported has both "{key}" and "k.{number}"; a layer holds one kind')
    state = _array(exported, key)
    if state.ndim != 3 or _arrays.native_dtype(state) != FLOAT32:
        raise _malformed(key, state, "float32 [heads, key size, value size]")
    return state


def _keys_and_values(
    exported: Mapping[str, Any], number: int, first: int, length: int
) -> list[Array]:
    arrays = []
    for key in (f"k.{number}", f"v.{number}"):
        array = _array(exported, key)
        if _arrays.native_dtype(array) == np.uint16:
            array = array.astype(np.uint16, copy=False).view(BFLOAT16)
        if _arrays.native_dtype(array) not in _arrays.FLOATS:
            raise _malformed(key, array, "float32, float16, or bfloat16's bits as uint16")
        if array.ndim != 3 or len(array) != length - first:
            need = f"[length - first_kept, heads, size] = [{length} - {first}, heads, size]"
            raise _malformed(key, array, need)
        arrays.append(array)
    return arrays
