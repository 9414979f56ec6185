"""DLPack exchange with NumPy, bfloat16 included.

NumPy refuses DLPack's bfloat16 in both directions. So such a tensor crosses as uint16, by changing
the type code in the exported description, which belongs to whoever asked for it.
"""

import ctypes
import sys
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

# From dlpack.h.
_CPU = 1
_UINT = 1
_BFLOAT = 4


class _Tensor(ctypes.Structure):
    """DLTensor, as far as its type code."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
    )


class _VersionedTensor(ctypes.Structure):
    """DLManagedTensorVersioned."""

    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Relabelled:
    """Exports `source`, with type code `new` if it was `old`."""

    def __init__(self, source: Any, old: int, new: int) -> None:
        self._source, self._old, self._new = source, old, new
        self.changed = False

    def __dlpack_device__(self) -> Any:
        return self._source.__dlpack_device__()

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._source.__dlpack__(**options)
        name = _capsule_name(capsule)
        address = _capsule_pointer(capsule, name)
        if name == b"dltensor_versioned":
            address += _VersionedTensor.tensor.offset
        tensor = _Tensor.from_address(address)
        if tensor.type_code == self._old:
            tensor.type_code = self._new
            self.changed = True
        return capsule


def to_numpy(tensor: Any) -> NDArray[Any]:
    source = _Relabelled(tensor, _BFLOAT, _UINT)
    array = np.from_dlpack(source) if _on_host(tensor) else np.from_dlpack(source, device="cpu")
    return array.view(ml_dtypes.bfloat16) if source.changed else array


def from_numpy(array: NDArray[Any], like: Any) -> Any:
    """`array` as a tensor of `like`'s library, or as it is if that library cannot import one."""
    if hasattr(like, "__array_namespace__"):
        library = like.__array_namespace__()
    else:
        library = sys.modules.get(type(like).__module__.partition(".")[0])
    if not _on_host(like) and hasattr(library, "asarray"):
        return library.asarray(array, device=like.device)
    if not hasattr(library, "from_dlpack"):
        return array
    if array.dtype == ml_dtypes.bfloat16:
        return library.from_dlpack(_Relabelled(array.view(np.uint16), _UINT, _BFLOAT))
    return library.from_dlpack(array)


def _on_host(tensor: Any) -> bool:
    return bool(tensor.__dlpack_device__()[0] == _CPU)
