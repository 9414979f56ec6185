"""PyTorch's CUDA tensors, which stay on their device until a request's bytes have a place to go."""

import functools
import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from attnd._tensors import _arrays, _cuda
from attnd._tensors._arrays import BFLOAT16, FLOAT16, FLOAT32, Array, DType

_DTYPES = {"torch.float32": FLOAT32, "torch.float16": FLOAT16, "torch.bfloat16": BFLOAT16}
# cudaHostRegisterPortable: pinned for every device.
_PORTABLE = 1
# A step's tensors pass through pinned memory of this size, which is kept for the next step.
STAGING_BYTES = 128 << 10


@dataclass(eq=False, slots=True)
class GpuArray:
    """As much of an ndarray as it takes to check a tensor and to cut it into blocks."""

    dtype: DType
    shape: tuple[int, ...]
    nbytes: int
    device_index: int
    is_contiguous: bool
    tensor: Any

    @staticmethod
    def of(tensor: Any, dtype: DType) -> "GpuArray":
        shape, index = tuple(tensor.shape), tensor.get_device()
        return GpuArray(dtype, shape, tensor.nbytes, index, tensor.is_contiguous(), tensor)

    def wrapper(self) -> Callable[[Any], "GpuArray"]:
        """For tensors that differ from this one only in their elements. It asks PyTorch nothing."""
        facts = self.dtype, self.shape, self.nbytes, self.device_index, self.is_contiguous
        return functools.partial(GpuArray, *facts)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def strides(self) -> tuple[int, ...]:
        return tuple(step * self.dtype.itemsize for step in self.tensor.stride())

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: int | slice) -> "GpuArray":
        return GpuArray.of(self.tensor[index], self.dtype)

    def __array__(self, *_: object, **__: object) -> Array:
        return _arrays.to_numpy("a tensor", self.tensor)


class HostBytes:
    """Memory that tensors are copied to and from."""

    def __init__(self, array: Array) -> None:
        self.array, self.view, self.address = array, array.data, array.ctypes.data


# Whoever pops one owns it.
_STAGING: list[HostBytes] = []


def wrap(tensor: Any) -> GpuArray | None:
    """None unless it is a plain, dense CUDA tensor, of a dtype that is sent as it is."""
    torch = sys.modules.get("torch")
    if torch is None or type(tensor) is not torch.Tensor or not is_on_gpu(tensor):
        return None
    is_dense = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_neg())
    if not is_dense or (dtype := _wire_dtype(tensor.dtype)) is None:
        return None
    return GpuArray.of(tensor.detach() if tensor.requires_grad else tensor, dtype)


@functools.cache
def _wire_dtype(dtype: Any) -> DType | None:
    return _DTYPES.get(str(dtype))


@functools.cache
def _torch_dtype(dtype: DType) -> Any:
    return getattr(sys.modules["torch"], dtype.name)


def is_on_gpu(tensor: Any) -> bool:
    # PyTorch for ROCm calls AMD's GPUs cuda too.
    return bool(tensor.is_cuda) and not sys.modules["torch"].version.hip


def kernel_input(name: str, tensor: Any) -> Any:
    """As _arrays.kernel_input, but a GpuArray where there can be one."""
    array = wrap(tensor)
    return _arrays.kernel_input(name, tensor) if array is None else array


def common_tensor(arrays: Sequence[Any]) -> Any:
    """The first one's tensor if all are on one GPU, or else None."""
    devices = {x.device_index if type(x) is GpuArray else None for x in arrays}
    return arrays[0].tensor if len(devices) == 1 and None not in devices else None


def download(copies: Sequence[tuple[GpuArray, int]], target: HostBytes) -> None:
    """Copies each array to its offset in `target`, and waits once for those of each GPU."""
    by_device: dict[int, list[_cuda.Copy]] = {}
    # Kept until they have been read.
    tensors = []
    for array, start in copies:
        if array.nbytes:
            tensors.append(
                tensor := array.tensor if array.is_contiguous else array.tensor.contiguous()
            )
            copy = target.address + start, tensor.data_ptr(), array.nbytes
            by_device.setdefault(array.device_index, []).append(copy)
    for index, queued in by_device.items():
        _cuda.download(index, queued)


def to_bytes(arrays: Sequence[GpuArray]) -> list[bytes | memoryview]:
    """Each one's elements."""
    copies, size = [], 0
    for array in arrays:
        copies.append((array, size))
        size += array.nbytes
    if size > STAGING_BYTES:
        download(copies, target := HostBytes(pinned(size, arrays[0].device_index)))
        return [target.view[start : start + x.nbytes] for x, start in copies]
    download(copies, target := _take_staging(arrays[0].device_index))
    found: list[bytes | memoryview] = [
        target.view[start : start + x.nbytes].tobytes() for x, start in copies
    ]
    _STAGING.append(target)
    return found


class Upload:
    """A new tensor on another one's GPU, with all but its elements ready."""

    def __init__(self, shape: tuple[int, ...], dtype: DType, like: Any) -> None:
        self.tensor = tensor = like.new_empty(shape, dtype=_torch_dtype(dtype))
        self._device, self._target = tensor.get_device(), tensor.data_ptr()
        self._size = tensor.nbytes

    def copy_from(self, source: HostBytes, start: int) -> None:
        """The source may then be reused."""
        if self._size:
            _cuda.upload(self._device, (self._target, source.address + start, self._size))

    def write(self, data: bytes) -> None:
        """Of at most STAGING_BYTES."""
        source = _take_staging(self._device)
        source.view[: len(data)] = data
        self.copy_from(source, 0)
        _STAGING.append(source)


def _take_staging(device: Any) -> HostBytes:
    try:
        return _STAGING.pop()
    except IndexError:
        return HostBytes(pinned(STAGING_BYTES, device))


def finish_work(arrays: Sequence[GpuArray]) -> None:
    """Waits for this thread's streams, so that any other thread may then download the arrays."""
    for device in {x.tensor.device for x in arrays}:
        sys.modules["torch"].cuda.current_stream(device).synchronize()


def pinned(size: int, device: Any) -> Array:
    """Bytes from PyTorch's pool of pinned memory."""
    torch = sys.modules["torch"]
    # Or PyTorch would make a context on this thread's device, which the caller may not be using.
    with torch.cuda.device(device):
        return np.asarray(torch.empty(size, dtype=torch.uint8, pin_memory=True).numpy())


def pin(memory: Array, device: Any) -> bool:
    """Call it on a thread of its own: CUDA would blame a failure on that thread's next launch."""
    cuda = sys.modules["torch"].cuda
    with cuda.device(device):
        return not int(cuda.cudart().cudaHostRegister(memory.ctypes.data, len(memory), _PORTABLE))


def unpin(memory: Array, device: Any) -> None:
    cuda = sys.modules["torch"].cuda
    with cuda.device(device):
        cuda.cudart().cudaHostUnregister(memory.ctypes.data)
