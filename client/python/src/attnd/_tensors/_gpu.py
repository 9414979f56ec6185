"""PyTorch's CUDA tensors, which stay on their device until a request's bytes have a place to go."""

import functools
import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from attnd._tensors import _arrays
from attnd._tensors._arrays import BFLOAT16, FLOAT16, FLOAT32, Array, DType

_DTYPES = {"torch.float32": FLOAT32, "torch.float16": FLOAT16, "torch.bfloat16": BFLOAT16}
# cudaHostRegisterPortable: pinned for every device.
_PORTABLE = 1
# Results up to this size are uploaded without waiting. A small copy cannot start until the GPU has
# switched back from a server that shares it, and the caller can queue its next kernels meanwhile.
_MAX_UNAWAITED_BYTES = 256 << 10
_MAX_VIEWS = 64


class GpuArray:
    """As much of an ndarray as it takes to check a tensor and to cut it into blocks."""

    __slots__ = ("dtype", "nbytes", "shape", "tensor")

    def __init__(self, tensor: Any, dtype: DType) -> None:
        self.tensor, self.dtype = tensor, dtype
        self.shape: tuple[int, ...] = tuple(tensor.shape)
        self.nbytes: int = tensor.nbytes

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
        return GpuArray(self.tensor[index], self.dtype)

    def __array__(self, *_: object, **__: object) -> Array:
        return _arrays.to_numpy("a tensor", self.tensor)


class HostBytes:
    """Memory that tensors are copied to and from.

    It keeps its PyTorch views, since making one takes longer than queueing a step's copy.
    """

    def __init__(self, array: Array) -> None:
        self.array, self.view = array, array.data
        self._views: dict[tuple[int, tuple[int, ...], DType], Any] = {}

    def tensor(self, start: int, shape: tuple[int, ...], dtype: DType) -> Any:
        if (view := self._views.get((start, shape, dtype))) is None:
            if len(self._views) >= _MAX_VIEWS:
                self._views.clear()
            # An inference tensor could not be written to by a later call outside that mode.
            with sys.modules["torch"].inference_mode(False):
                view = _arrays.to_torch(np.ndarray(shape, dtype, self.array, start))
            self._views[start, shape, dtype] = view
        return view


def wrap(tensor: Any) -> GpuArray | None:
    """None unless it is a plain, dense CUDA tensor, of a dtype that is sent as it is."""
    torch = sys.modules.get("torch")
    if torch is None or type(tensor) is not torch.Tensor or not is_on_gpu(tensor):
        return None
    is_dense = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_neg())
    if not is_dense or (dtype := _wire_dtype(tensor.dtype)) is None:
        return None
    return GpuArray(tensor.detach() if tensor.requires_grad else tensor, dtype)


@functools.cache
def _wire_dtype(dtype: Any) -> DType | None:
    return _DTYPES.get(str(dtype))


def is_on_gpu(tensor: Any) -> bool:
    return bool(tensor.is_cuda)


def kernel_input(name: str, tensor: Any) -> Any:
    """As _arrays.kernel_input, but a GpuArray where there can be one."""
    array = wrap(tensor)
    return _arrays.kernel_input(name, tensor) if array is None else array


def common_tensor(arrays: Sequence[Any]) -> Any:
    """The first one's tensor if all are on one GPU, or else None."""
    devices = {x.tensor.device if type(x) is GpuArray else None for x in arrays}
    return arrays[0].tensor if len(devices) == 1 and None not in devices else None


def download(copies: Sequence[tuple[GpuArray, int]], target: HostBytes) -> None:
    """Copies each array to its offset in `target`, and waits once for all of them."""
    # The last copy from each device does the waiting, which an empty one would skip.
    waiting = {array.tensor.device: start for array, start in copies if array.nbytes}.values()
    try:
        for array, start in copies:
            place = target.tensor(start, array.shape, array.dtype)
            place.copy_(array.tensor, non_blocking=start not in waiting)
    except BaseException:
        # The caller is about to free `target`.
        finish_work([array for array, _ in copies])
        raise


def upload(array: Array, like: Any) -> Any:
    """To that tensor's device, on the current stream. The array may be reused at once."""
    if array.nbytes > _MAX_UNAWAITED_BYTES:
        return _arrays.from_numpy(array, like)
    # CUDA takes its own copy of pageable memory before it returns.
    return _arrays.to_torch(array.copy()).to(like.device, non_blocking=True)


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
