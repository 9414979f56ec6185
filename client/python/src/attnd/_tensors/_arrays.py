"""Callers' tensors as NumPy views, and results as tensors of the caller's kind."""

import functools
import sys
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from attnd._errors import InvalidArgument
from attnd._tensors import _dlpack

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]

FLOAT32: DType = np.dtype(np.float32)
FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
BOOL: DType = np.dtype(np.bool_)
# The bytes of keys or values that are stored in 8 bits.
CODES: DType = np.dtype(np.uint8)
FLOATS = (FLOAT32, FLOAT16, BFLOAT16)


def is_tensor(value: object) -> bool:
    return isinstance(value, np.generic) or hasattr(value, "__dlpack__")


def to_numpy(name: str, tensor: Any) -> Array:
    """`tensor` with its strides and byte order kept: a view, unless it is on another device."""
    if isinstance(tensor, np.ndarray | np.generic):
        if type(tensor) is not np.ndarray and np.ma.is_masked(tensor):
            raise InvalidArgument(
                f"{name} is a masked array, whose own mask would be ignored; pass "
                f"{name}.filled(value), and hide elements with the call's mask"
            )
        return np.asarray(tensor)
    if not is_tensor(tensor):
        raise InvalidArgument(
            f"{name} is a {type(tensor).__name__}, but must be a NumPy array, a PyTorch tensor or "
            "another DLPack tensor"
        )
    try:
        return _torch_to_numpy(tensor) if is_torch(tensor) else _dlpack.to_numpy(tensor)
    except (AttributeError, BufferError, RuntimeError, TypeError, ValueError) as error:
        raise InvalidArgument(f"{name} cannot be read as a dense array: {error}") from error


def kernel_input(name: str, tensor: Any) -> Array:
    """A tensor whose dtype is that of the result, and so is never converted unasked."""
    array = to_numpy(name, tensor)
    if native_dtype(array) not in FLOATS:
        raise InvalidArgument(
            f"{name} is {array.dtype.name}, but must be float32, float16 or bfloat16; convert it "
            f"with {name}.astype(np.float32), or {name}.float() in PyTorch"
        )
    return array


def any_float(name: str, tensor: Any) -> Array:
    array = to_numpy(name, tensor)
    if not is_float(array):
        raise InvalidArgument(f"{name} is {array.dtype.name}, but must have a float dtype")
    return array


def from_numpy(array: Any, like: Any) -> Any:
    """`array` as the same kind of tensor as `like`, on the same device."""
    if isinstance(like, np.ndarray):
        is_swapped = not like.dtype.isnative and native_dtype(like) == array.dtype
        return array.astype(like.dtype) if is_swapped else array
    if not isinstance(array, np.ndarray):
        # It has gone straight to its GPU.
        return array
    if not is_torch(like):
        return _dlpack.from_numpy(array, like)
    return to_torch(array) if like.is_cpu else to_torch(array).to(like.device)


def to_torch(array: Array) -> Any:
    """A view."""
    torch = sys.modules["torch"]
    if array.dtype == BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def native_dtype(array: Array) -> DType:
    return array.dtype if array.dtype.isnative else array.dtype.newbyteorder()


def is_float(array: Array) -> bool:
    # By name, since most of ml_dtypes' types are of no kind that NumPy knows.
    return array.dtype in FLOATS or array.dtype.name.startswith(("float", "bfloat"))


def wire_dtype(array: Array) -> DType:
    """What a bool array, or a float array of any width, is sent as."""
    dtype = native_dtype(array)
    return dtype if dtype in FLOATS or dtype == BOOL else FLOAT32


def repeats_along(array: Array, axis: int) -> bool:
    """Whether `axis` is one slice seen many times, as broadcast_to and expand make it."""
    return array.size > 0 and array.strides[axis] == 0


def is_torch(tensor: object) -> bool:
    # Whoever holds a PyTorch tensor has imported PyTorch already.
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(tensor, torch.Tensor)


@functools.cache
def _extension(dtype: Any) -> tuple[Any, DType] | None:
    """For a type of PyTorch's that NumPy lacks: an integer of its width, and ml_dtypes' own."""
    if (found := getattr(ml_dtypes, str(dtype).removeprefix("torch."), None)) is None:
        return None
    return getattr(sys.modules["torch"], f"int{8 * dtype.itemsize}"), np.dtype(found)


def _torch_to_numpy(tensor: Any) -> Array:
    if tensor.is_nested:
        raise TypeError("it is a nested tensor; its unbind() gives a list of sequences")
    host = tensor.detach() if tensor.requires_grad else tensor
    if not host.is_cpu:
        # The copy would fill in expanded axes, so they are put back afterwards.
        stored = host[tuple(slice(None if step else 1) for step in tensor.stride())]
        host = stored.cpu().expand(tensor.shape)
    host = host.resolve_neg() if host.is_neg() else host
    if extension := _extension(host.dtype):
        return np.asarray(host.view(extension[0]).numpy().view(extension[1]))
    return np.asarray(host.numpy())
