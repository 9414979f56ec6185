"""The short path for a step that differs from an earlier one only in its tensors' elements.

Every check on a call, and all of its header, follow from its options and from the kinds, dtypes and
shapes of its tensors. So a step that has the same of those can take the same header.
"""

import ctypes
import math
import sys
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from attnd._errors import InvalidArgument
from attnd._operations import _reports
from attnd._tensors import _arrays, _batch, _gpu, _payload, _values
from attnd._tensors._arrays import DType
from attnd._transport._wire import Header, Prepared, Reply, Request

# A call's arguments by name.
Arguments: TypeAlias = dict[str, Any]
Prepare: TypeAlias = Callable[[Arguments, int], Prepared]

_TENSORS = frozenset(("q", "k", "v", "g", "beta", "token_mask", "mask"))
_NOT_IN_HEADER = frozenset(("self", "caches", "layer", "timeout"))
_SCALARS = frozenset((type(None), bool, int, float, str))
# A larger step gains nothing, and joining its lists would cost.
_MAX_BYTES = 8 << 20
_MAX_FORMS = 256
_DTYPE, _SHAPE = attrgetter("dtype"), attrgetter("shape")


class _Form(NamedTuple):
    header: Header
    # For each of the header's fields: its argument, what makes a Part's array of that, and its
    # dtype on the wire.
    sources: list[tuple[str, Callable[[Any], Any], DType]]
    # Of q's items, if it is a list.
    lengths: list[int] | None


class _Unusual(Exception):
    """An argument that only the long path can judge."""


_FORMS: dict[object, _Form] = {}


def prepare(in_full: Prepare, arguments: Arguments, caches: int) -> Prepared:
    """What in_full(arguments, caches) gives."""
    try:
        key = in_full, caches, *_describe(arguments)
    except (_Unusual, InvalidArgument):
        return in_full(arguments, caches)
    if (form := _FORMS.get(key)) is None:
        prepared = in_full(arguments, caches)
        if form := _form_of(prepared.request.header, arguments):
            if len(_FORMS) >= _MAX_FORMS:
                _FORMS.clear()
            _FORMS[key] = form
        return prepared
    try:
        parts = [(read(arguments[name]), dtype) for name, read, dtype in form.sources]
    except RuntimeError:
        # torch.cat refuses tensors on several devices, and some under the CPU's autocast.
        return in_full(arguments, caches)
    request = Request(form.header, parts, getattr(parts[0][0], "tensor", None))
    request.view = partial(_batch.view, given=arguments.get("q"), lengths=form.lengths)
    return Prepared(request, partial(_finish, arguments, form.lengths))


def _finish(arguments: Arguments, lengths: list[int] | None, reply: Reply) -> Any:
    q = arguments["q"]
    results = [
        x if type(x) is list else _batch.restore(x, q, lengths) for x in reply.tensors.values()
    ]
    return_report = _values.flag("return_report", arguments["return_report"])
    return _reports.outcome(results, reply, return_report)


def _reader(name: str, given: Any, dtype: DType) -> Callable[[Any], Any]:
    """The quickest for arguments that are described as `given` is."""
    is_list = type(given) in (list, tuple)
    first = given[0] if is_list else given
    is_numpy = type(first) is np.ndarray
    is_plain = not is_list and (is_numpy or _is_plain(first))
    if (on_gpu := _gpu.wrap(first)) is not None:
        if is_plain and on_gpu.dtype == dtype:
            return on_gpu.wrapper()
    elif (is_numpy or first.is_cpu) and _payload.is_as_sent(_arrays.to_numpy(name, first), dtype):
        if is_list:
            shape = (sum(map(len, given)), *first.shape[1:])
            return lambda items: _payload.Items(name, tuple(items), shape, dtype)
        if is_plain and first.nbytes <= _payload.SMALL_BYTES:
            return np.ndarray.tobytes if is_numpy else partial(_read_small, first.nbytes)
    return partial(_read, name, dtype)


def _is_plain(tensor: Any) -> bool:
    """Whether the memory of this tensor of PyTorch's is just its elements, in order."""
    return bool(tensor.is_contiguous() and not tensor.is_neg() and tensor.data_ptr())


def _read(name: str, dtype: DType, given: Any) -> Any:
    if type(given) in (list, tuple):
        join = np.concatenate if type(given[0]) is np.ndarray else sys.modules["torch"].cat
        given = join(given)
    array = _gpu.wrap(given)
    return array if array is not None and array.dtype == dtype else _arrays.to_numpy(name, given)


def _read_small(size: int, tensor: Any) -> bytes:
    """PyTorch's way to NumPy gives the GIL away several times, and each time wakes a thread."""
    return ctypes.string_at(tensor.data_ptr(), size)


def _form_of(header: Header, arguments: Arguments) -> _Form | None:
    """None unless each field is just the elements of one argument, none left out or repeated."""
    if header.size > _MAX_BYTES:
        return None
    sources = []
    for field in header.fields:
        name = "mask" if field.name == "masks" else field.name
        given, (dtype, shape) = arguments[name], field.tensors[0]
        items = given if type(given) in (list, tuple) else [given]
        if sum(math.prod(item.shape) for item in items) != math.prod(shape):
            return None
        # Only such can be joined.
        if any(item.shape[1:] != items[0].shape[1:] for item in items):
            return None
        # Bits are packed along the last axis, which only the long path gives a scalar mask.
        if not all(item.shape for item in items):
            return None
        sources.append((name, _reader(name, given, dtype), dtype))
    q = arguments.get("q")
    lengths = list(map(len, q)) if isinstance(q, list | tuple) else None
    return _Form(header, sources, lengths)


def _describe(arguments: Arguments) -> list[object]:
    found: list[object] = []
    for name, value in arguments.items():
        if value is None or name in _NOT_IN_HEADER:
            continue
        if name in _TENSORS:
            found += name, _describe_tensor(name, value)
        elif type(value) in _SCALARS:
            # With its type, since 1 equals True but only one of them is a position.
            found += name, value, type(value)
        else:
            found += name, _describe_option(name, value)
    return found


def _describe_option(name: str, value: Any) -> object:
    value = _values.plain(name, value)
    items = tuple(value) if type(value) in (list, tuple) else (value,)
    if not _SCALARS.issuperset(kinds := tuple(map(type, items))):
        raise _Unusual
    return type(value), items, kinds


def _describe_tensor(name: str, value: Any) -> object:
    """Includes any axis that repeats, as the long path would send that once."""
    kind, torch = type(value), sys.modules.get("torch")
    try:
        if kind is np.ndarray:
            return value.dtype, value.shape, 0 in value.strides and value.strides
        if torch and kind is torch.Tensor:
            order = _is_plain(value) or (0 in (strides := value.stride()) and strides)
            return value.dtype, value.shape, order, value.device
        if kind in (list, tuple) and name != "mask" and len(set(map(type, value))) == 1:
            return _describe_list(value, torch)
    except RuntimeError:
        # A sparse or nested tensor.
        pass
    raise _Unusual


def _describe_list(items: Any, torch: Any) -> object:
    if type(items[0]) is not np.ndarray and not (torch and type(items[0]) is torch.Tensor):
        raise _Unusual
    dtypes, shapes = set(map(_DTYPE, items)), tuple(map(_SHAPE, items))
    if len(dtypes) > 1:
        raise _Unusual
    # Equal shapes are usual, and quicker to compare than to hash.
    sizes = (len(shapes), shapes[0]) if shapes.count(shapes[0]) == len(shapes) else shapes
    return list, dtypes.pop(), sizes, getattr(items[0], "device", None)
