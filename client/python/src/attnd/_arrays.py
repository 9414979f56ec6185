"""Callers' tensors as NumPy views, and results as tensors of the caller's kind."""

import sys
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from attnd import _dlpack
from attnd._errors import InvalidArgument

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]

FLOAT32: DType = np.dtype(np.float32)
FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
BOOL: DType = np.dtype(np.bool_)
FLOATS = (FLOAT32, FLOAT16, BFLOAT16)


def is_tensor(value: object) -> bool:
    return isinstance(value, np.generic) or hasattr(value, "__dlpack__")


def to_numpy(name: str, tensor: Any) -> Array:
    """`tensor` with its strides and byte order kept: a view, unless it is on another device."""
    if isinstance(tensor, np.ndarray | np.generic):
        return np.asarray(tensor)
    if not is_tensor(tensor):
        raise InvalidArgument(
            f"{name} is a {type(tensor).__name__}, but must be a NumPy array, a PyTorch tensor or "
            "another DLPack tensor"
        )
    try:
        return _torch_to_numpy(tensor) if _is_torch(tensor) else _dlpack.to_numpy(tensor)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise InvalidArgument(f"{name} cannot be read as a dense array: {error}") from error


def from_numpy(array: Array, like: Any) -> Any:
    """`array` as the same kind of tensor as `like`, on the same device."""
    if isinstance(like, np.ndarray):
        return array.astype(like.dtype, copy=False) if native_dtype(like) == array.dtype else array
    if not _is_torch(like):
        return _dlpack.from_numpy(array, like)
    torch = sys.modules["torch"]
    if array.dtype == BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).to(like.device)
    return torch.from_numpy(array).to(like.device)


def native_dtype(array: Array) -> DType:
    return array.dtype if array.dtype.isnative else array.dtype.newbyteorder()


def repeats_along(array: Array, axis: int) -> bool:
    """Whether `axis` is one slice seen many times, as broadcast_to and expand make it."""
    return array.size > 0 and array.strides[axis] == 0


def _is_torch(tensor: object) -> bool:
    # Whoever holds a PyTorch tensor has imported PyTorch already.
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(tensor, torch.Tensor)


def _torch_to_numpy(tensor: Any) -> Array:
    torch = sys.modules["torch"]
    # A copy from another device would fill in expanded axes, so they are put back afterwards.
    stored = tensor.detach()[tuple(slice(None if step else 1) for step in tensor.stride())]
    host = stored.resolve_neg().cpu().expand(tensor.shape)
    if host.dtype == torch.bfloat16:
        return np.asarray(host.view(torch.int16).numpy()).view(BFLOAT16)
    return np.asarray(host.numpy())
