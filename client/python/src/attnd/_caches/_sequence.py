"""A batch of one sequence, in any form, as plain [length, heads, size] arrays."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from attnd._errors import InvalidArgument
from attnd._operations import _attention, _masks
from attnd._operations._merge import RunningMerge
from attnd._tensors import _values
from attnd._tensors._arrays import FLOAT32, Array
from attnd._tensors._batch import Operand
from attnd.v1 import tensor_pb2


def valid_rows(name: str, operand: Operand, lens_name: str, lens: list[int]) -> Array:
    if operand.is_padded and operand.shape[0] != 1:
        raise InvalidArgument(
            f"{name} has shape {list(operand.shape)}, but needs a batch size of 1"
        )
    length = lens[0] if lens else operand.rows
    if length > operand.rows:
        raise InvalidArgument(f"{lens_name}[0] is {length}, but {name} has {operand.rows} rows")
    return _rows(operand, np.asarray(operand.arrays[0]))[:length]


def keys_and_values(
    k: Operand, v: Operand | None, kv_lens: list[int], value_size: int | None
) -> tuple[Array, Array | int]:
    """Latent values are given as their size."""
    if v is None:
        assert value_size is not None
        return valid_rows("k", k, "kv_lens", kv_lens), value_size
    if (v.dtype, v.shape[:-1]) != (k.dtype, k.shape[:-1]):
        raise InvalidArgument(
            f"v is {v.dtype.name} {list(v.shape)} and k is {k.dtype.name} {list(k.shape)}, but "
            "they may differ only in the last axis"
        )
    return valid_rows("k", k, "kv_lens", kv_lens), valid_rows("v", v, "kv_lens", kv_lens)


def _rows(operand: Operand, array: Array) -> Array:
    """A view of an array in the operand's layout, with the token axis first."""
    rows: Array = array[0] if operand.is_padded else array
    return rows.swapaxes(0, 1) if operand.layout == tensor_pb2.LAYOUT_BHLD else rows


@dataclass(frozen=True)
class Part:
    """The queries that can see a run of keys, with the options that differ from run to run."""

    rows: slice
    q: Array
    q_offset: int
    mask: Array | None


class Queries:
    """One sequence's attention, taken apart by runs of keys and put together again."""

    def __init__(
        self, batch: _attention.Batch, keys: int, value_size: int, options: dict[str, Any]
    ) -> None:
        self._operand = q = batch.q
        self._q = valid_rows("q", q, "q_lens", batch.q_lens)
        count = len(self._q)
        (self._offset,) = _attention.read_offsets(options["q_offset"], 1) or [keys - count]
        self.window = _attention.read_window(options["window"], count + keys + abs(self._offset))
        self._causal = _values.flag("causal", options["causal"])
        mask = options["mask"]
        self._mask = None if mask is None else _masks.of_one_sequence(mask, q, count, keys)
        self._merge = RunningMerge((count, q.heads, value_size))
        # A sink is one more key whose value is 0, so it is a part of its own, and counts once.
        if sinks := _values.per_head("sinks", options["sinks"], q.heads, "q"):
            if not all(sink < math.inf for sink in sinks):
                raise _values.refusal("sinks", sinks, "finite or -inf")
            self._merge.add(np.zeros(1, FLOAT32), np.array(sinks, FLOAT32))

    def part(self, start: int, end: int) -> Part:
        """For the keys at positions [start, end)."""
        left, right = self.window[0], 0 if self._causal else self.window[1]
        first = 0 if right is None else max(0, start - right - self._offset)
        stop = len(self._q) if left is None else min(len(self._q), end + left - self._offset)
        if first >= stop:
            return Part(slice(0), self._q[:0], 0, None)
        rows, mask = slice(first, stop), self._mask
        if mask is not None and mask.shape[1] != 1:
            mask = mask[:, rows]
        if mask is not None and mask.shape[2] != 1:
            mask = mask[:, :, start:end]
        return Part(rows, self._q[rows], self._offset + first - start, mask)

    def add(self, part: Part, out: Array, lse: Array) -> None:
        self._merge.add(out, lse, part.rows)

    def results(self) -> tuple[Any, Any]:
        """`out` and `lse`, in q's form, kind, dtype and layout."""
        q = self._operand
        merged_out, merged_lse = self._merge.result(q.dtype)
        out = np.zeros((*q.shape[:-1], merged_out.shape[-1]), q.dtype)
        lse = np.full(q.shape[:-1], -np.inf, FLOAT32)
        _rows(q, out)[: len(self._q)] = merged_out
        _rows(q, lse)[: len(self._q)] = merged_lse
        return q.restore(out), q.restore(lse)
