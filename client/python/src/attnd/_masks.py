"""Masks, checked against their scores and cut down to what they really store."""

from collections.abc import Sequence
from typing import Any

from attnd import _arrays, _values
from attnd._arrays import FLOAT32
from attnd._errors import InvalidArgument
from attnd._payload import WIRE_DTYPES, Piece
from attnd.v1 import tensor_pb2


def padded_mask(mask: Any, scores: tuple[int, ...]) -> tuple[tensor_pb2.Tensor, list[Piece]]:
    """One mask for scores of shape [B, H, Lq, Lk]."""
    if isinstance(mask, list | tuple):
        raise InvalidArgument(
            "mask is a list, but a padded batch takes one array, broadcastable to "
            f"[B, H, Lq, Lk] = {list(scores)}"
        )
    piece = _read("mask", mask)
    _check_shape("mask", piece, scores)
    piece = _collapse(piece, len(scores))
    return tensor_pb2.Tensor(dtype=WIRE_DTYPES[piece.dtype], shape=piece.array.shape), [piece]


def mask_list(
    masks: Any, heads: int, q_lens: Sequence[int], kv_lens: Sequence[int]
) -> tuple[tensor_pb2.MaskList, list[Piece]]:
    """A mask or None for each sequence. An object that appears many times is sent once."""
    is_list = isinstance(masks, list | tuple)
    if not is_list and len(q_lens) != 1:
        raise InvalidArgument(
            f"mask is not a list, but {len(q_lens)} sequences need one with a mask or None for "
            f"each; to share one, pass [mask] * {len(q_lens)}, which is sent once"
        )
    masks = masks if is_list else [masks]
    if len(masks) != len(q_lens):
        raise InvalidArgument(f"mask has {len(masks)} items, but there are {len(q_lens)} sequences")

    distinct: list[Piece] = []
    index_by_id = {id(None): -1}
    for i, (mask, q_len, kv_len) in enumerate(zip(masks, q_lens, kv_lens, strict=True)):
        if mask is None:
            continue
        name = f"mask[{i}]" if is_list else "mask"
        if id(mask) not in index_by_id:
            index_by_id[id(mask)] = len(distinct)
            distinct.append(_read(name, mask))
        _check_shape(name, distinct[index_by_id[id(mask)]], (heads, q_len, kv_len))

    pieces = [_collapse(piece, 3) for piece in distinct]
    header = tensor_pb2.MaskList(
        indices=[index_by_id[id(mask)] for mask in masks],
        dtypes=[WIRE_DTYPES[piece.dtype] for piece in pieces],
        shapes=_values.int32s("mask sizes", [n for piece in pieces for n in piece.array.shape]),
    )
    return header, pieces


def _read(name: str, mask: Any) -> Piece:
    array = _arrays.to_numpy(name, mask)
    dtype = _arrays.native_dtype(array)
    if dtype in WIRE_DTYPES:
        return Piece(array, dtype)
    if dtype.kind == "f" and dtype.itemsize > FLOAT32.itemsize:
        return Piece(array, FLOAT32)
    advice = ""
    if dtype.kind in "iu":
        advice = (
            f": integers could mean either. If 1 marks the visible keys, pass {name} != 0; "
            "to add it to the scores, convert it to float32"
        )
    raise InvalidArgument(
        f"{name} is {dtype.name}, but must be bool (False hides a key) or float (added to the "
        f"scores){advice}"
    )


def _check_shape(name: str, mask: Piece, scores: tuple[int, ...]) -> None:
    """Done here as well as in the server, which never sees the axes that _collapse removes."""
    shape = mask.array.shape
    if _broadcasts(shape, scores):
        return
    axes = "B, H, Lq, Lk" if len(scores) == 4 else "H, Lq, Lk"
    advice = "the last two axes must be 1 or full, and the others must divide theirs"
    if len(shape) > len(scores):
        advice = "it has too many axes"
    elif len(scores) == 4 and shape == (scores[0], scores[3]):
        advice = f"if it is [B, Lk], pass {name}[:, None, None, :]"
    elif _broadcasts(shape[:-2] + shape[:-3:-1], scores):
        advice = "are its last two axes swapped?"
    raise InvalidArgument(
        f"{name} has shape {list(shape)}, which does not broadcast to [{axes}] = {list(scores)}; "
        f"{advice}"
    )


def _broadcasts(shape: tuple[int, ...], scores: tuple[int, ...]) -> bool:
    return len(shape) <= len(scores) and all(
        size in (1, full) or (from_right >= 2 and size > 0 and full % size == 0)
        for from_right, (size, full) in enumerate(zip(shape[::-1], scores[::-1], strict=False))
    )


def _collapse(mask: Piece, rank: int) -> Piece:
    array = mask.array[(None,) * (rank - mask.array.ndim)]
    stored = tuple(slice(1 if _arrays.repeats_along(array, axis) else None) for axis in range(rank))
    return Piece(array[stored], mask.dtype)
