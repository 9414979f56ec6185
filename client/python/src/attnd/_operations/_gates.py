"""What the gated delta rule takes for each token beside q, k and v: g, beta and token_mask."""

from typing import Any

import numpy as np

from attnd._errors import InvalidArgument
from attnd._tensors import _arrays, _batch
from attnd._tensors._arrays import BOOL, FLOAT32, Array
from attnd._tensors._batch import Operand
from attnd._tensors._payload import WireTensor
from attnd.v1 import tensor_pb2

_GATE_AXES = {
    tensor_pb2.LAYOUT_PACKED: "tokens, Hs",
    tensor_pb2.LAYOUT_BHLD: "batch, Hs, length",
    tensor_pb2.LAYOUT_BLHD: "batch, length, Hs",
}


def token_mask(mask: Any, q: Operand) -> WireTensor | None:
    parts = _parts("token_mask", mask, q)
    if not parts:
        return None
    if not q.is_list:
        return WireTensor.of(_read_token_mask(*parts[0], q.token_shape), BOOL)
    # Joined here, because a sequence's bits need not end with a byte.
    live = [
        np.broadcast_to(True, rows) if item is None else _read_token_mask(name, item, (rows,))
        for (name, item), rows in zip(parts, q.list_lengths, strict=True)
    ]
    return WireTensor.of(np.concatenate(live), BOOL)


def _parts(name: str, given: Any, q: Operand) -> list[tuple[str, Any]]:
    """A name and a tensor or None for each of q's arrays; or nothing, if all would be None."""
    if given is None:
        return []
    _batch.check_one_form(q=q.given, **{name: given})
    if not q.is_list:
        return [(name, given)]
    if all(item is None for item in given):
        return []
    return [(f"{name}[{i}]", item) for i, item in enumerate(given)]


def gate(
    name: str, given: Any, q: Operand, heads: int, *, channels: int, default: float
) -> WireTensor | None:
    """A list's items are widened to one dtype, head count and channel count, losing nothing."""
    parts = _parts(name, given, q)
    if not parts:
        return None
    gates = [
        None if item is None else _read_gate(label, item, q, len(rows), heads, channels)
        for (label, item), rows in zip(parts, q.arrays, strict=True)
    ]
    present = [x for x in gates if x is not None]
    dtypes = {_arrays.wire_dtype(x) for x in present}
    dtype = dtypes.pop() if len(dtypes) == 1 else FLOAT32
    tail = np.broadcast_shapes(*{x.shape[1:] for x in present})
    arrays = [
        np.broadcast_to(np.array(default, dtype) if x is None else x, (len(rows), *tail))
        for x, rows in zip(gates, q.arrays, strict=True)
    ]
    return WireTensor(dtype, (q.shape[0], *(tail[:-1] if tail[-1] == 1 else tail)), arrays)


def _read_gate(name: str, tensor: Any, q: Operand, rows: int, heads: int, channels: int) -> Array:
    """One array whose first axis should be `rows`, given a channel axis if it has none."""
    gate = _arrays.any_float(name, tensor)
    needed = [rows, *q.shape[1:-1]]
    shared = needed.copy()
    needed[q.head_axis], shared[q.head_axis] = heads, 1
    shape, rank = list(gate.shape), len(needed)
    if shape[:rank] in (needed, shared) and shape[rank:] in ([], [1], [channels]):
        return gate if gate.ndim > rank else gate[..., None]
    advice = f", and then Dk = {channels} for a gate per channel" if channels > 1 else ""
    if shape[:rank] == [*needed[:-2], *needed[:-3:-1]] != needed:
        advice += "; are its head and token axes swapped?"
    raise InvalidArgument(
        f"{name} has shape {shape}, but needs [{_GATE_AXES[q.layout]}] = {needed}, where Hs is the "
        f"more of k's and v's heads, or 1{advice}"
    )


def _read_token_mask(name: str, tensor: Any, needed: tuple[int, ...]) -> Array:
    mask = _arrays.to_numpy(name, tensor)
    if mask.dtype != BOOL:
        other = "token positions" if mask.dtype.kind in "iu" else "a bias, in which 0 keeps a token"
        raise InvalidArgument(
            f"{name} is {mask.dtype.name}, but must be bool, as its numbers could be flags or "
            f"{other}. If 1 marks the live tokens, pass {name} != 0"
        )
    if mask.shape != needed:
        axes = "batch, length" if len(needed) == 2 else "tokens"
        raise InvalidArgument(
            f"{name} has shape {list(mask.shape)}, but needs [{axes}] = {list(needed)}"
        )
    return mask
