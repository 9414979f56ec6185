"""The three forms of a batch: lists, packed arrays and padded arrays."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any

import numpy as np

from attnd._errors import InvalidArgument
from attnd._tensors import _arrays, _gpu, _values
from attnd._tensors._arrays import FLOAT32
from attnd._tensors._payload import WireTensor
from attnd.v1 import tensor_pb2

_PADDED_LAYOUTS = {"bhld": tensor_pb2.LAYOUT_BHLD, "blhd": tensor_pb2.LAYOUT_BLHD}
_IS_CPU = attrgetter("is_cpu")


@dataclass(frozen=True)
class Operand(WireTensor):
    """One tensor argument, in any form, as the wire sees it: a list becomes a packed tensor."""

    given: Any
    layout: tensor_pb2.Layout

    @property
    def is_list(self) -> bool:
        return isinstance(self.given, list)

    @property
    def is_padded(self) -> bool:
        return self.layout != tensor_pb2.LAYOUT_PACKED

    @property
    def head_axis(self) -> int:
        return 2 if self.layout == tensor_pb2.LAYOUT_BLHD else 1

    @property
    def heads(self) -> int:
        return self.shape[self.head_axis]

    @property
    def rows(self) -> int:
        """The padded length, or all the rows of a packed batch."""
        return self.shape[-2 if self.layout == tensor_pb2.LAYOUT_BHLD else -3]

    @property
    def token_shape(self) -> tuple[int, ...]:
        return (self.shape[0], self.rows) if self.is_padded else (self.rows,)

    @property
    def list_lengths(self) -> list[int]:
        return [len(array) for array in self.arrays]

    def lengths(self, name: str, given: Any) -> list[int]:
        """Every sequence's valid rows, except that a padded batch has none for whole rows."""
        if self.is_list:
            if given is not None:
                raise InvalidArgument(
                    f"lists take their lengths from their shapes; leave out {name}"
                )
            return self.list_lengths
        if given is None:
            return [] if self.is_padded else [_values.int32("the number of rows", self.rows)]
        lengths = _values.int32s(name, given, minimum=0)
        if self.is_padded and len(lengths) != self.shape[0]:
            raise InvalidArgument(
                f"{name} has {len(lengths)} entries, but the batch size is {self.shape[0]}"
            )
        return lengths

    def sequences(self, lengths: list[int]) -> int:
        return self.shape[0] if self.is_padded else len(lengths)

    def wire_lengths(self, lengths: list[int]) -> list[int]:
        # To the server no lengths mean one whole sequence, so no sequences go as one empty one.
        return lengths if lengths or self.is_padded else [0]

    @property
    def gpu(self) -> Any:
        """As Request.gpu, for results that are like this operand."""
        return _gpu.common_tensor(self.arrays)

    def restore(self, result: Any) -> Any:
        return restore(result, self.given, self.list_lengths if self.is_list else None)


def restore(result: Any, given: Any, lengths: list[int] | None) -> Any:
    """A result that has the rows of the argument `given`, in its form and kind.

    `lengths` are those of its items, if it is a list.
    """
    if lengths is None:
        return _arrays.from_numpy(result, given)
    is_torch = len(set(map(type, given))) == 1 and _arrays.is_torch(given[0])
    if is_torch and not given[0].is_cpu and len({x.device for x in given}) == 1:
        result = _arrays.from_numpy(result, given[0])
    if (items := _split(result, given, lengths)) is not None:
        return items
    return [
        _arrays.from_numpy(result[start:end], like)
        for (start, end), like in zip(_bounds(lengths), given, strict=True)
    ]


def view(result: Any, given: Any, lengths: list[int] | None) -> Any:
    """As much of `restore` as can be done before `result` has its elements."""
    if lengths is not None:
        return _split(result, given, lengths) or result
    is_for_torch = type(result) is np.ndarray and _arrays.is_torch(given) and given.is_cpu
    return _arrays.to_torch(result) if is_for_torch else result


def _split(result: Any, given: Sequence[Any], lengths: list[int]) -> list[Any] | None:
    """None unless the items can be views of `result`."""
    if not isinstance(result, np.ndarray):
        return list(result.unsafe_split_with_sizes(lengths))
    kinds = set(map(type, given))
    if kinds == {np.ndarray} and {x.dtype for x in given} == {result.dtype}:
        return [result[start:end] for start, end in _bounds(lengths)]
    if len(kinds) == 1 and _arrays.is_torch(given[0]) and all(map(_IS_CPU, given)):
        return list(_arrays.to_torch(result).unsafe_split_with_sizes(lengths))
    return None


def _bounds(lengths: list[int]) -> Iterator[tuple[int, int]]:
    return itertools.pairwise(itertools.accumulate(lengths, initial=0))


def operands(layout: Any, **tensors: Any) -> list[Operand]:
    """Reads named tensor arguments, which must all be in one form."""
    if layout is not None and not (isinstance(layout, str) and layout in _PADDED_LAYOUTS):
        raise _values.refusal("layout", layout, '"bhld" or "blhd" for 4-D tensors, or None')
    check_one_form(**tensors)
    first, value = next(iter(tensors.items()))
    if not isinstance(value, list | tuple):
        return [_from_tensor(name, value, layout) for name, value in tensors.items()]
    if layout is not None:
        raise InvalidArgument(
            f"layout is {layout!r}, but {first} is a list, whose items are always "
            "[length, heads, size]; leave layout out"
        )
    return [_from_list(name, list(value)) for name, value in tensors.items()]


def check_one_form(**tensors: Any) -> None:
    """Either no argument is a list, or all are lists of as many sequences."""
    lists = [name for name, value in tensors.items() if isinstance(value, list | tuple)]
    for name, value in tensors.items() if lists else ():
        if name not in lists:
            raise InvalidArgument(f"{lists[0]} is a list, but {name} is not; use one form for all")
        if len(value) != len(tensors[lists[0]]):
            raise InvalidArgument(
                f"{name} has {len(value)} sequences, but {lists[0]} has {len(tensors[lists[0]])}"
            )


def check_same_rows(name: str, operand: Operand, model_name: str, model: Operand) -> None:
    """For lists, whose items the server sees only end to end."""
    if not operand.is_list:
        return
    for i, (rows, needed) in enumerate(zip(operand.list_lengths, model.list_lengths, strict=True)):
        if rows != needed:
            raise InvalidArgument(
                f"{name}[{i}] has {rows} rows, but {model_name}[{i}] has {needed}"
            )


def check_one_cache_each(sequences: int, caches: int) -> None:
    if sequences != caches:
        raise InvalidArgument(
            f"the batch has {sequences} sequences, but the call has {caches} caches; a cache holds "
            "one sequence, and client.attention and client.gated_delta take a list of caches"
        )


def share_if_expanded(batch_size: int, *group: Operand) -> list[Operand]:
    """Cuts padded operands to a batch size of 1, if every one repeats a single sequence."""
    if not all(
        each.is_padded and each.shape[0] == batch_size and _arrays.repeats_along(each.arrays[0], 0)
        for each in group
    ):
        return list(group)
    return [replace(x, shape=(1, *x.shape[1:]), arrays=[x.arrays[0][:1]]) for x in group]


def _from_tensor(name: str, tensor: Any, layout: str | None) -> Operand:
    array = _gpu.kernel_input(name, tensor)
    if layout is None and array.ndim == 4:
        raise InvalidArgument(
            f'{name} has shape {list(array.shape)}, so a layout is needed: layout="bhld" for '
            '[batch, heads, length, size] or layout="blhd" for [batch, length, heads, size]'
        )
    if array.ndim != (3 if layout is None else 4):
        need = "[tokens, heads, size], or 4 axes and a layout"
        if layout is not None:
            need = f"4 axes for layout={layout!r}; leave layout out for [tokens, heads, size]"
        raise InvalidArgument(f"{name} has shape {list(array.shape)}, but needs {need}")
    wire_layout = tensor_pb2.LAYOUT_PACKED if layout is None else _PADDED_LAYOUTS[layout]
    return Operand(_arrays.native_dtype(array), array.shape, [array], tensor, wire_layout)


def _from_list(name: str, tensors: list[Any]) -> Operand:
    arrays = [_gpu.kernel_input(f"{name}[{i}]", tensor) for i, tensor in enumerate(tensors)]
    first = arrays[0] if arrays else np.empty((0, 1, 1), FLOAT32)
    dtype = _arrays.native_dtype(first)
    for i, array in enumerate(arrays):
        if array.ndim != 3:
            raise InvalidArgument(
                f"{name}[{i}] has shape {list(array.shape)}, but needs [length, heads, size]"
            )
        if array.shape[1:] != first.shape[1:] or _arrays.native_dtype(array) != dtype:
            raise InvalidArgument(
                f"{name}[{i}] is {array.dtype.name} {list(array.shape)}, but {name}[0] is "
                f"{dtype.name} {list(first.shape)}; only the length, the first axis, may differ"
            )
    shape = (sum(map(len, arrays)), *first.shape[1:])
    return Operand(dtype, shape, arrays, tensors, tensor_pb2.LAYOUT_PACKED)
