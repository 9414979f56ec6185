"""A cache as a flat dict of plain arrays, and back. docs/caches.md defines the format."""

import math
import zipfile
from collections.abc import Mapping
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from attnd._caches import _cache_calls
from attnd._caches._steps import Handle
from attnd._errors import InvalidArgument
from attnd._operations._reports import LayerInfo, ServerInfo
from attnd._tensors import _arrays, _values
from attnd._tensors._arrays import BFLOAT16, FLOAT32, Array
from attnd._tensors._payload import WireTensor
from attnd._transport._rpc import Connections
from attnd._transport._waiting import Waiter
from attnd._transport._wire import NUMPY_DTYPES
from attnd.v1.cache_export_pb2 import CacheExport

VERSION = 1

# Enough to hide the cost of a call, and little enough to leave the server to other callers.
_PIECE_BYTES = 8 << 20
_HEAD_ALIGNMENT = 16


async def save(waiter: Waiter, handle: Handle) -> dict[str, Array]:
    # The fork is a snapshot, whatever happens to the cache meanwhile.
    snapshot = await _cache_calls.fork(waiter, handle)
    try:
        info = await _cache_calls.describe(waiter, snapshot)
        server = await _cache_calls.server_info(waiter, snapshot.transport)
        layers = [(number, each.length, each.first_kept) for number, each in info.layers.items()]
        exported = _index(VERSION, list(info.keep.items()), layers)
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
    exported = _parse(exported) if isinstance(exported, bytes) else exported
    layers = _layers(exported)
    if keep is None:
        keep = dict(_integers(exported, "keep", None, 2))

    handle = await _cache_calls.open_cache(waiter, connections, keep)
    try:
        server = await _cache_calls.server_info(waiter, handle.transport)
        # A layer at a time, as an NpzFile reads an array whenever it is asked for.
        for number, first, length in layers:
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


def serialize_export(exported: Mapping[str, Any]) -> bytes:
    """An export, or np.load of one, as the CacheExport message that the C++ client imports."""
    message = CacheExport(version=VERSION)
    for number, first, length in sorted(_layers(exported)):
        layer = message.layers.add(layer=number, length=length)
        if f"state.{number}" in exported:
            arrays = {"state": _state(exported, number)[None]}
        else:
            arrays = dict(zip("kv", _keys_and_values(exported, number, first, length), strict=True))
        for name, array in arrays.items():
            tensor = WireTensor.of(array, _arrays.native_dtype(array))
            getattr(layer, name).CopyFrom(tensor.header())
            getattr(layer, name).data = b"".join(tensor.buffers())
    for number, tokens in _integers(exported, "keep", None, 2):
        message.keep_layers.append(number)
        message.keep_tokens.append(tokens)
    return message.SerializeToString()


def _parse(serialized: bytes) -> dict[str, Array]:
    try:
        message, arrays, layers = CacheExport.FromString(serialized), {}, []
        for layer in message.layers:
            for name in ("state",) if layer.HasField("state") else "kv":
                tensor = getattr(layer, name)
                array = np.frombuffer(tensor.data, NUMPY_DTYPES[tensor.dtype]).reshape(tensor.shape)
                arrays[f"{name}.{layer.layer}"] = array.squeeze(0) if name == "state" else array
            first = 0 if layer.HasField("state") else layer.length - array.shape[0]
            layers.append((layer.layer, layer.length, first))
        keep = zip(message.keep_layers, message.keep_tokens, strict=True)
        return _index(message.version, list(keep), layers) | arrays
    except (DecodeError, LookupError, ValueError) as error:
        raise InvalidArgument(f"exported is bytes, but no whole CacheExport: {error!r}") from None


def _index(version: int, keep: list[Any], layers: list[tuple[int, int, int]]) -> dict[str, Array]:
    """All of an export but its tensors."""
    columns = np.array(layers, np.int64).reshape(-1, 3).T.copy()
    return {
        "version": np.array(version, np.int64),
        "keep": np.array(keep, np.int64).reshape(-1, 2),
        **dict(zip(("layers", "lengths", "first_kept"), columns, strict=True)),
    }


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
        piece = {"k": k[start : start + step], "v": v[start : start + step]}
        position = {"first_position": None if start else first}
        await _cache_calls.append(waiter, [handle], number, piece | position)


def _rows_at_once(server: ServerInfo, limit: int, k: Array, v: Array) -> int:
    # These are shared with other callers, and with the lists that describe a batch.
    shared = [server.limits.in_flight_bytes, *(device.memory_bytes for device in server.devices)]
    units = sum(x.shape[1] * math.ceil(x.shape[2] * x.itemsize / _HEAD_ALIGNMENT) for x in (k, v))
    return max(1, min(_PIECE_BYTES, limit, min(shared) // 4) // max(1, units * _HEAD_ALIGNMENT))


def _layers(exported: Any) -> list[tuple[int, int, int]]:
    """Each one's number, first kept position and length."""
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
    numbers = _integers(exported, "layers", None)
    if len(set(numbers)) < len(numbers):
        raise _values.refusal('exported["layers"]', numbers, "free of repeats")
    lengths, firsts = (_integers(exported, key, len(numbers)) for key in ("lengths", "first_kept"))
    return list(zip(numbers, firsts, lengths, strict=True))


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
    _values.int32s(f'exported["{key}"]', array.reshape(-1), minimum=0)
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
