"""The three forms of a batch: lists, packed arrays and padded arrays."""

import itertools
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from attnd import _arrays, _values
from attnd._arrays import FLOAT32, FLOATS, Array, DType
from attnd._errors import InvalidArgument
from attnd._payload import WIRE_DTYPES, Piece
from attnd.v1 import tensor_pb2

_PADDED_LAYOUTS = {"bhld": tensor_pb2.LAYOUT_BHLD, "blhd": tensor_pb2.LAYOUT_BLHD}


@dataclass(frozen=True)
class Operand:
    """One tensor argument, in any form, as the wire sees it: a list becomes a packed tensor."""

    given: Any
    layout: tensor_pb2.Layout
    dtype: DType
    shape: tuple[int, ...]
    # End to end along the first axis.
    arrays: list[Array]

    @property
    def is_list(self) -> bool:
        return isinstance(self.given, list)

    @property
    def is_padded(self) -> bool:
        return self.layout != tensor_pb2.LAYOUT_PACKED

    @property
    def heads(self) -> int:
        return self.shape[1 if self.layout == tensor_pb2.LAYOUT_BHLD else -2]

    @property
    def rows(self) -> int:
        """The padded length, or all the rows of a packed batch."""
        return self.shape[-2 if self.layout == tensor_pb2.LAYOUT_BHLD else -3]

    @property
    def list_lengths(self) -> list[int]:
        return [len(array) for array in self.arrays]

    def header(self) -> tensor_pb2.Tensor:
        return tensor_pb2.Tensor(dtype=WIRE_DTYPES[self.dtype], shape=self.shape)

    def pieces(self) -> list[Piece]:
        return [Piece(array, self.dtype) for array in self.arrays]

    def restore(self, result: Array) -> Any:
        """A result that has this operand's rows, in the form and kind that the caller used."""
        if not self.is_list:
            return _arrays.from_numpy(result, self.given)
        bounds = itertools.pairwise(itertools.accumulate(self.list_lengths, initial=0))
        return [
            _arrays.from_numpy(result[start:end], like)
            for (start, end), like in zip(bounds, self.given, strict=True)
        ]


def operands(layout: Any, **tensors: Any) -> list[Operand]:
    """Reads named tensor arguments, which must all be in one form."""
    if layout is not None and not (isinstance(layout, str) and layout in _PADDED_LAYOUTS):
        raise _values.refusal("layout", layout, '"bhld" or "blhd" for 4-D tensors, or None')
    lists = [name for name, value in tensors.items() if isinstance(value, list | tuple)]
    if not lists:
        return [_from_tensor(name, value, layout) for name, value in tensors.items()]
    if layout is not None:
        raise InvalidArgument(
            f"layout is {layout!r}, but {lists[0]} is a list, whose items are always "
            "[length, heads, size]; leave layout out"
        )
    for name, value in tensors.items():
        if name not in lists:
            raise InvalidArgument(f"{lists[0]} is a list, but {name} is not; use one form for all")
        if len(value) != len(tensors[lists[0]]):
            raise InvalidArgument(
                f"{name} has {len(value)} sequences, but {lists[0]} has {len(tensors[lists[0]])}"
            )
    return [_from_list(name, list(value)) for name, value in tensors.items()]


def share_if_expanded(batch_size: int, *group: Operand) -> list[Operand]:
    """Cuts padded operands to a batch size of 1, if every one repeats a single sequence."""
    if not all(
        each.is_padded and each.shape[0] == batch_size and _arrays.repeats_along(each.arrays[0], 0)
        for each in group
    ):
        return list(group)
    return [replace(x, shape=(1, *x.shape[1:]), arrays=[x.arrays[0][:1]]) for x in group]


def _from_tensor(name: str, tensor: Any, layout: str | None) -> Operand:
    array = _float_array(name, tensor)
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
    return Operand(tensor, wire_layout, _arrays.native_dtype(array), array.shape, [array])


def _from_list(name: str, tensors: list[Any]) -> Operand:
    arrays = [_float_array(f"{name}[{i}]", tensor) for i, tensor in enumerate(tensors)]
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
    return Operand(tensors, tensor_pb2.LAYOUT_PACKED, dtype, shape, arrays)


def _float_array(name: str, tensor: Any) -> Array:
    array = _arrays.to_numpy(name, tensor)
    if _arrays.native_dtype(array) not in FLOATS:
        raise InvalidArgument(
            f"{name} is {array.dtype.name}, but must be float32, float16 or bfloat16; convert it "
            f"with {name}.astype(np.float32), or {name}.float() in PyTorch"
        )
    return array
