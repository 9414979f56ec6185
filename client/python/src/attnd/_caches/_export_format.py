"""An export as a flat dict of plain arrays, and as a message. docs/caches.md defines the format."""

import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from attnd._caches._cache_calls import BITS
from attnd._errors import InvalidArgument
from attnd._tensors import _arrays, _payload, _values
from attnd._tensors._arrays import BFLOAT16, CODES, FLOAT32, Array
from attnd._tensors._payload import WIRE_DTYPES, WireTensor
from attnd._transport._wire import NUMPY_DTYPES
from attnd.v1.cache_export_pb2 import CacheExport

VERSION = 2


@dataclass(frozen=True)
class Layer:
    number: int
    first_kept: int
    length: int
    # k and v, k alone or a state, by name.
    arrays: dict[str, Array]
    # Any of value_size, k_coded and v_coded, as WriteCacheRequest and LayerExport take them.
    fields: dict[str, Any] = field(default_factory=dict)


def flatten(
    options: Mapping[str, Any], layers: list[Layer], version: int = VERSION
) -> dict[str, Array]:
    """`options` has keep, key_bits and value_bits."""
    rows = [(each.number, each.length, each.first_kept) for each in layers]
    columns = np.array(rows, np.int64).reshape(-1, 3).T.copy()
    exported = {
        "version": np.array(version, np.int64),
        "keep": np.array(list(options["keep"].items()), np.int64).reshape(-1, 2),
        **{name: np.array(options[name] or 0, np.int64) for name in BITS},
        **dict(zip(("layers", "lengths", "first_kept"), columns, strict=True)),
    }
    for layer in layers:
        for name, array in layer.arrays.items():
            # np.load would give bfloat16 back as untyped bytes.
            is_bfloat16 = array.dtype == BFLOAT16
            exported[f"{name}.{layer.number}"] = array.view(np.uint16) if is_bfloat16 else array
        for name, value in layer.fields.items():
            numbers = value if name == "value_size" else [value["dtype"], value["size"]]
            exported[f"{name}.{layer.number}"] = np.array(numbers, np.int64)
    return exported


def read(exported: Any) -> tuple[dict[str, Any], Iterator[Layer]]:
    """Its options, and its layers one at a time, as an NpzFile reads an array when it is asked."""
    exported = _parse(exported) if isinstance(exported, bytes) else exported
    if not isinstance(exported, Mapping):
        raise InvalidArgument(
            f"exported is a {type(exported).__name__}, but must be what cache.export() returned, "
            "or what np.load makes of a file that it was saved to"
        )
    version = _integers(exported, "version")
    if not 1 <= version <= VERSION:
        advice = "; upgrade the attnd package" if version > VERSION else ""
        raise InvalidArgument(
            f"the export has format version {version}, but this client reads versions 1 to "
            f"{VERSION}{advice}"
        )
    numbers = _integers(exported, "layers", None)
    if len(set(numbers)) < len(numbers):
        raise _values.refusal('exported["layers"]', numbers, "free of repeats")
    lengths, firsts = (_integers(exported, key, len(numbers)) for key in ("lengths", "first_kept"))
    options: dict[str, Any] = {"keep": dict(_integers(exported, "keep", None, 2))}
    for name in BITS:
        options[name] = (_integers(exported, name) or None) if version > 1 else None
    rows = sorted(zip(numbers, firsts, lengths, strict=True))
    return options, (_layer(exported, version, *row) for row in rows)


def serialize_export(exported: Mapping[str, Any]) -> bytes:
    """An export, or np.load of one, as the CacheExport message that the C++ client imports."""
    options, layers = read(exported)
    message = CacheExport(
        version=_integers(exported, "version"),
        keep_layers=options["keep"].keys(),
        keep_tokens=options["keep"].values(),
        **{name: options[name] for name in BITS},
    )
    for layer in layers:
        added = message.layers.add(layer=layer.number, length=layer.length, **layer.fields)
        for name, array in layer.arrays.items():
            whole = array[None] if name == "state" else array
            tensor = WireTensor.of(whole, _arrays.native_dtype(array))
            getattr(added, name).CopyFrom(tensor.header())
            getattr(added, name).data = b"".join(_payload.buffers(tensor.parts))
    return message.SerializeToString()


def _parse(serialized: bytes) -> dict[str, Array]:
    try:
        message = CacheExport.FromString(serialized)
        options = {name: getattr(message, name) for name in BITS}
        options["keep"] = dict(zip(message.keep_layers, message.keep_tokens, strict=True))
        return flatten(options, list(map(_parse_layer, message.layers)), message.version)
    except (DecodeError, LookupError, ValueError) as error:
        raise InvalidArgument(f"exported is bytes, but no whole CacheExport: {error!r}") from None


def _parse_layer(layer: Any) -> Layer:
    def array(tensor: Any) -> Array:
        return np.frombuffer(tensor.data, NUMPY_DTYPES[tensor.dtype]).reshape(tensor.shape)

    if layer.HasField("state"):
        return Layer(layer.layer, 0, layer.length, {"state": array(layer.state).squeeze(0)})
    fields = {"value_size": layer.value_size} if layer.HasField("value_size") else {}
    arrays = {name: array(getattr(layer, name)) for name in ("k" if fields else "kv")}
    for name in filter(layer.HasField, ("k_coded", "v_coded")):
        fields[name] = {"dtype": getattr(layer, name).dtype, "size": getattr(layer, name).size}
    return Layer(layer.layer, layer.length - arrays["k"].shape[0], layer.length, arrays, fields)


def _layer(
    exported: Mapping[str, Any], version: int, number: int, first: int, length: int
) -> Layer:
    if f"state.{number}" in exported:
        return Layer(number, first, length, {"state": _state(exported, number)})
    layer = Layer(number, first, length, {})
    if version > 1 and f"value_size.{number}" in exported:
        layer.fields["value_size"] = _integers(exported, f"value_size.{number}")
    for name in "k" if layer.fields else "kv":
        array = _array(exported, key := f"{name}.{number}")
        dtype = _arrays.native_dtype(array)
        if dtype == np.uint16:
            array = array.astype(np.uint16, copy=False).view(BFLOAT16)
        elif dtype == CODES and version > 1:
            layer.fields[f"{name}_coded"] = _coded_heads(exported, f"{name}_coded.{number}")
        elif dtype not in _arrays.FLOATS:
            need = "float32, float16, bfloat16's bits as uint16, or from version 2 codes as uint8"
            raise _malformed(key, array, need)
        if array.ndim != 3 or len(array) != length - first:
            need = f"[length - first_kept, heads, size] = [{length} - {first}, heads, size]"
            raise _malformed(key, array, need)
        layer.arrays[name] = array
    return layer


def _coded_heads(exported: Mapping[str, Any], key: str) -> dict[str, int]:
    dtype, size = numbers = _integers(exported, key, 2)
    if dtype not in [WIRE_DTYPES[each] for each in _arrays.FLOATS]:
        raise _values.refusal(f'exported["{key}"]', numbers, "a float's DType and a head size")
    return {"dtype": dtype, "size": size}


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
