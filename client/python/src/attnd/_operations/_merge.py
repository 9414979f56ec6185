"""Attention over a union of key sets, from the attention over each."""

from collections.abc import Iterable
from types import EllipsisType
from typing import Any, TypeVar, cast

import numpy as np

from attnd._errors import InvalidArgument
from attnd._tensors import _arrays, _batch
from attnd._tensors._arrays import FLOAT32, Array, DType

T = TypeVar("T")


class RunningMerge:
    """The float32 merge of the parts added so far, of which there may be none."""

    def __init__(self, out_shape: tuple[int, ...]) -> None:
        # The sums are kept divided by exp(peak), the greatest lse so far.
        self._peak = np.full(out_shape[:-1], -np.inf, FLOAT32)
        self._weights = np.zeros(out_shape[:-1], FLOAT32)
        self._values = np.zeros(out_shape, FLOAT32)

    @np.errstate(all="ignore")
    def add(self, out: Array, lse: Array, rows: slice | EllipsisType = ...) -> None:
        """A part in which the rows outside `rows` are empty."""
        # FlashAttention marks an empty row with +inf.
        lse = np.where(lse == np.inf, np.float32(-np.inf), lse.astype(FLOAT32, copy=False))
        peak = np.maximum(self._peak[rows], lse)
        shift = np.where(peak == -np.inf, np.float32(0), peak)
        old, new = np.exp(self._peak[rows] - shift), np.exp(lse - shift)
        # Other libraries leave NaN in an empty row.
        out = np.where((lse == -np.inf)[..., None], np.float32(0), out.astype(FLOAT32, copy=False))
        self._peak[rows] = peak
        self._weights[rows] = self._weights[rows] * old + new
        self._values[rows] = self._values[rows] * old[..., None] + out * new[..., None]

    @np.errstate(all="ignore")
    def result(self, dtype: DType) -> tuple[Array, Array]:
        # The weights of a row that is not empty include a 1.
        out = self._values / np.maximum(self._weights, np.float32(1))[..., None]
        return out.astype(dtype, copy=False), np.asarray(self._peak + np.log(self._weights))


def merge(parts: Iterable[tuple[T, T]]) -> tuple[T, T]:
    """Merges the results of the same queries over disjoint sets of keys, in float32.

    Args:
        parts: Pairs of `out` and `lse`, as attention returns them with `return_lse=True`, in any
            one batch form. Only one of those calls should have had `sinks`. A row whose
            `lse` is -inf or +inf is empty, whatever its `out` holds.

    Returns:
        `out` and `lse` over all of the keys, in the form, kind and dtype of the first part. A row
        that is empty in every part has 0 and -inf.
    """
    if not isinstance(parts, Iterable) or _arrays.is_tensor(parts):
        raise InvalidArgument(
            f"parts is a {type(parts).__name__}, but must be a list of (out, lse) pairs"
        )
    pairs: list[Any] = list(parts)
    if not pairs:
        raise InvalidArgument("parts is empty, but needs at least one (out, lse) pair")
    named = {}
    for i, pair in enumerate(pairs):
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise InvalidArgument(
                f"parts[{i}] is not a pair (out, lse), as attention returns with return_lse=True"
            )
        named[f"parts[{i}]'s out"], named[f"parts[{i}]'s lse"] = pair
    _batch.check_one_form(**named)
    if not isinstance(pairs[0][0], list | tuple):
        return _merge_tensors(pairs, "")
    merged = [
        _merge_tensors([(out[i], lse[i]) for out, lse in pairs], f"[{i}]")
        for i in range(len(pairs[0][0]))
    ]
    return cast(tuple[T, T], ([out for out, _ in merged], [lse for _, lse in merged]))


def _merge_tensors(pairs: list[tuple[Any, Any]], item: str) -> tuple[Any, Any]:
    for i, pair in enumerate(pairs):
        out_name, lse_name = f"parts[{i}]'s out{item}", f"parts[{i}]'s lse{item}"
        out, lse = _arrays.any_float(out_name, pair[0]), _arrays.any_float(lse_name, pair[1])
        if out.ndim == 0 or lse.shape != out.shape[:-1]:
            raise InvalidArgument(
                f"{lse_name} has shape {list(lse.shape)}, but needs that of its out, "
                f"{list(out.shape)}, without the last axis"
            )
        if i == 0:
            dtype, shape, running = _arrays.native_dtype(out), out.shape, RunningMerge(out.shape)
        if dtype not in _arrays.FLOATS:
            raise InvalidArgument(
                f"{out_name} is {dtype.name}, but must be float32, float16 or bfloat16"
            )
        if (_arrays.native_dtype(out), out.shape) != (dtype, shape):
            raise InvalidArgument(
                f"{out_name} is {out.dtype.name} {list(out.shape)}, but parts[0]'s is {dtype.name} "
                f"{list(shape)}; all must be results for the same queries"
            )
        running.add(out, lse)
    out, lse = running.result(dtype)
    return _arrays.from_numpy(out, pairs[0][0]), _arrays.from_numpy(lse, pairs[0][0])
