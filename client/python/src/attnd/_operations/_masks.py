"""Masks, checked against their scores and cut down to what they really store."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from attnd._errors import InvalidArgument
from attnd._tensors import _arrays, _values
from attnd._tensors._arrays import BOOL, Array
from attnd._tensors._batch import Operand
from attnd._tensors._payload import WIRE_DTYPES, WireTensor
from attnd.v1 import tensor_pb2

_ATTENTION_AXES = ("B", "H", "Lq", "Lk")
_SOFTMAX_AXES = ("B", "H", "rows", "cols")

# The shape of the scores. None is a number of keys that the server is left to check.
Scores: TypeAlias = tuple[int | None, ...]


def padded_mask(mask: Any, scores: Scores) -> WireTensor:
    """One mask for scores of shape [B, H, Lq, Lk]."""
    if isinstance(mask, list | tuple):
        raise InvalidArgument(
            "mask is a list, but a padded batch takes one array, broadcastable to "
            f"[B, H, Lq, Lk] = {_show(scores)}"
        )
    array = _read("mask", mask)
    _check_shape("mask", array.shape, scores, _ATTENTION_AXES)
    return _collapse(array, 4)


def softmax_mask(mask: Any, x_shape: tuple[int, ...]) -> WireTensor:
    """A mask for x, whose missing leading axes count as 1."""
    array = _read("mask", mask)
    extra = array.ndim - len(x_shape)
    if extra > 0 and array.ndim <= 4 and _broadcasts(array.shape, (1,) * extra + x_shape):
        array = array[(0,) * extra]
    _check_shape("mask", array.shape, x_shape, _SOFTMAX_AXES)
    return _collapse(array, len(x_shape))


def mask_list(
    masks: Any, heads: int, q_lens: Sequence[int], kv_lens: Sequence[int | None]
) -> tuple[tensor_pb2.MaskList, list[WireTensor]]:
    """A mask or None for each sequence. An object that appears many times is sent once."""
    is_list = isinstance(masks, list | tuple)
    if not is_list and len(q_lens) != 1:
        raise InvalidArgument(
            f"mask is not a list, but {len(q_lens)} sequences need one with a mask or None for "
            f"each; to share one, pass [mask] * {len(q_lens)}, which is sent once"
        )
    masks = masks if is_list else [masks]
    if len(masks) != len(q_lens):
        raise InvalidArgument(
            f"mask has {len(masks)} items, but there are {len(q_lens)} sequences; a list holds an "
            "array or None for each"
        )

    distinct: list[Array] = []
    index_by_id = {id(None): -1}
    for i, (mask, q_len, kv_len) in enumerate(zip(masks, q_lens, kv_lens, strict=True)):
        if mask is None:
            continue
        name = f"mask[{i}]" if is_list else "mask"
        if id(mask) not in index_by_id:
            index_by_id[id(mask)] = len(distinct)
            distinct.append(_read(name, mask))
        shape = distinct[index_by_id[id(mask)]].shape
        _check_shape(name, shape, (heads, q_len, kv_len), _ATTENTION_AXES)

    tensors = [_collapse(array, 3) for array in distinct]
    header = tensor_pb2.MaskList(
        indices=[index_by_id[id(mask)] for mask in masks],
        dtypes=[WIRE_DTYPES[tensor.dtype] for tensor in tensors],
        shapes=_values.int32s("mask sizes", [n for tensor in tensors for n in tensor.shape]),
    )
    return header, tensors


def of_one_sequence(mask: Any, q: Operand, q_len: int, keys: int) -> Array:
    """The mask of a batch of one, in any form, as [H or a divisor, q's rows or 1, keys or 1]."""
    if q.is_padded:
        return np.asarray(padded_mask(mask, (1, q.heads, q.rows, keys)).arrays[0][0])
    _, tensors = mask_list(mask, q.heads, [q_len], [keys])
    return tensors[0].arrays[0] if tensors else np.ones((1, 1, 1), BOOL)


def _read(name: str, mask: Any) -> Array:
    array = _arrays.to_numpy(name, mask)
    if array.dtype == BOOL or _arrays.is_float(array):
        return array
    advice = ""
    if array.dtype.kind in "iu":
        advice = (
            f": integers could mean either. If 1 marks what is visible, pass {name} != 0; "
            "to add it to the scores, convert it to float32"
        )
    raise InvalidArgument(
        f"{name} is {array.dtype.name}, but must be bool (False hides a score) or float (added to "
        f"the scores){advice}"
    )


def _check_shape(
    name: str, shape: tuple[int, ...], scores: Scores, axis_names: tuple[str, ...]
) -> None:
    """Done here as well as in the server, which never sees the axes that _collapse removes."""
    if _broadcasts(shape, scores):
        return
    axes = ", ".join(axis_names[-len(scores) :])
    advice = "the last two axes must be 1 or full, and the others must divide theirs"
    if len(shape) > len(scores):
        advice = "it has too many axes"
    elif len(scores) == 4 and shape == (scores[0], scores[3] or shape[-1]):
        advice = f"if it is [B, {axis_names[-1]}], pass {name}[:, None, None, :]"
    elif _broadcasts(shape[:-2] + shape[:-3:-1], scores):
        advice = "are its last two axes swapped?"
    raise InvalidArgument(
        f"{name} has shape {list(shape)}, which does not broadcast to [{axes}] = {_show(scores)}; "
        f"{advice}"
    )


def _show(scores: Scores) -> str:
    return str(list(scores)).replace("None", "Lk")


def _broadcasts(shape: tuple[int, ...], scores: Scores) -> bool:
    return len(shape) <= len(scores) and all(
        full is None or size in (1, full) or (from_right >= 2 and size > 0 and full % size == 0)
        for from_right, (size, full) in enumerate(zip(shape[::-1], scores[::-1], strict=False))
    )


def _collapse(mask: Array, rank: int) -> WireTensor:
    mask = mask[(None,) * (rank - mask.ndim)]
    stored = tuple(slice(1 if _arrays.repeats_along(mask, axis) else None) for axis in range(rank))
    return WireTensor.of(mask[stored], _arrays.wire_dtype(mask))
