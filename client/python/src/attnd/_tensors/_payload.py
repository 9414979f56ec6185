"""Arrays as the bytes of a request."""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from attnd._tensors import _arrays, _gpu
from attnd._tensors._arrays import BFLOAT16, BOOL, CODES, FLOAT16, FLOAT32, Array, DType
from attnd._tensors._gpu import GpuArray, HostBytes
from attnd._tensors._values import FLOAT32_MAX
from attnd.v1 import tensor_pb2

WIRE_DTYPES = {
    FLOAT32: tensor_pb2.DTYPE_FLOAT32,
    FLOAT16: tensor_pb2.DTYPE_FLOAT16,
    BFLOAT16: tensor_pb2.DTYPE_BFLOAT16,
    BOOL: tensor_pb2.DTYPE_BOOL,
    CODES: tensor_pb2.DTYPE_CODES,
}
_LITTLE_ENDIAN = {dtype: dtype.newbyteorder("<") for dtype in WIRE_DTYPES}

# Arrays that need gathering or converting go a block at a time, so that no second copy of a large
# one is ever held, and none is made before the server has accepted the header. A block is
# also the most in one message: each costs time under the GIL, and gRPC's default limit is 4 MiB.
BLOCK_BYTES = (4 << 20) - 4096
# Copying this much takes less time than arranging to avoid the copy, or to make it later.
SMALL_BYTES = 32 << 10

# An ndarray with any dtype, strides and byte order, a GpuArray, Items or a few bytes as they are
# sent; and its dtype on the wire.
Part: TypeAlias = tuple[Any, DType]


@dataclass(frozen=True)
class WireTensor:
    """One tensor field of a request."""

    dtype: DType
    shape: tuple[int, ...]
    # Its elements, end to end, each as in a Part.
    arrays: list[Any]

    @staticmethod
    def of(array: Array, dtype: DType) -> "WireTensor":
        return WireTensor(dtype, array.shape, [array])

    def header(self) -> tensor_pb2.Tensor:
        return tensor_pb2.Tensor(dtype=WIRE_DTYPES[self.dtype], shape=self.shape)

    @property
    def wire_bytes(self) -> int:
        return _wire_bytes(self.shape, self.dtype)

    @property
    def parts(self) -> list[Part]:
        return [(array, self.dtype) for array in self.arrays]


class Items(NamedTuple):
    """A list of ndarrays or of PyTorch's tensors, to be joined where their bytes are needed."""

    name: str
    items: Sequence[Any]
    # Of the whole. Each item has that dtype, and that shape but for its first axis.
    shape: tuple[int, ...]
    dtype: DType

    def join(self, memory: Array | None = None, start: int = 0) -> Array:
        """At that offset in `memory`. Default: in new memory."""
        whole: Array = np.ndarray(self.shape, self.dtype, memory, start)
        items = self.items
        if type(items[0]) is not np.ndarray:
            try:
                sys.modules["torch"].cat(items, out=_arrays.to_torch(whole))
                return whole
            except RuntimeError:
                # Some are on another device, need gradients, or are not dense.
                items = [_arrays.to_numpy(f"{self.name}[{i}]", x) for i, x in enumerate(items)]
        return np.concatenate(items, out=whole)


class Block(NamedTuple):
    """A small piece of a Part, and where its bytes lie in the payload."""

    start: int
    end: int
    array: Any
    dtype: DType


def buffers(parts: Sequence[Part]) -> list[bytes | memoryview]:
    """Each part's wire bytes. A large one that holds them already gives a view."""
    on_gpu = [array for array, _ in parts if type(array) is GpuArray]
    downloaded = iter(_gpu.to_bytes(on_gpu) if on_gpu else ())
    return [
        next(downloaded) if type(array) is GpuArray else _buffer(array, dtype)
        for array, dtype in parts
    ]


def blocks(parts: Sequence[Part]) -> list[Block]:
    """The parts in pieces, which any thread may then read."""
    _gpu.finish_work([array for array, _ in parts if type(array) is GpuArray])
    found, end = [], 0
    for array, dtype in parts:
        for block in cut(_whole(array, dtype)):
            start, end = end, end + _wire_bytes(block.shape, dtype)
            found.append(Block(start, end, block, dtype))
    return found


def pack(parts: Sequence[Part], target: HostBytes, start: int) -> list[Callable[[], None]]:
    """Writes the parts end to end into `target`, from the offset `start`.

    Small ones and those on a GPU are there when this returns. The rest are there once the copies
    that it returns have been called, on any threads.
    """
    copies: list[Callable[[], None]] = []
    downloads: list[tuple[GpuArray, int]] = []
    end = start
    for array, dtype in parts:
        if type(array) is bytes:
            start, end = end, end + len(array)
            target.view[start:end] = array
        elif type(array) is GpuArray:
            downloads.append((array, end))
            end += array.nbytes
        elif type(array) is Items:
            start, end = end, end + array.join(target.array, end).nbytes
        elif array.nbytes <= SMALL_BYTES and is_as_sent(array, dtype):
            start, end = end, end + array.nbytes
            target.view[start:end] = array.tobytes()
        else:
            for block in cut(array):
                copies.append(partial(_write, block, dtype, target.array, end))
                end += _wire_bytes(block.shape, dtype)
    if downloads:
        _gpu.download(downloads, target)
    return copies


def cut(array: Any) -> Iterator[Any]:
    """Its elements in order, in views of at most BLOCK_BYTES."""
    if array.nbytes <= BLOCK_BYTES:
        yield array
    elif (step := BLOCK_BYTES // (array.nbytes // len(array))) == 0:
        for row in range(len(array)):
            yield from cut(array[row])
    else:
        # On the last axis the step is a multiple of 8, so a cut never splits a byte of bits.
        for start in range(0, len(array), step):
            yield array[start : start + step]


def _whole(array: Any, dtype: DType) -> Any:
    if type(array) is bytes:
        return np.frombuffer(array, dtype)
    return array.join() if type(array) is Items else array


def _wire_bytes(shape: tuple[int, ...], dtype: DType) -> int:
    if dtype.kind == "b":
        return math.prod(shape[:-1]) * ((shape[-1] + 7) // 8)
    return math.prod(shape) * dtype.itemsize


def is_as_sent(block: Array, dtype: DType) -> bool:
    """Whether its elements need no converting."""
    return block.dtype == _LITTLE_ENDIAN[dtype] and dtype.kind != "b"


def _buffer(array: Any, dtype: DType) -> bytes | memoryview:
    if type(array) is bytes:
        return array
    block: Array = _whole(array, dtype)
    if block.nbytes <= SMALL_BYTES and is_as_sent(block, dtype):
        return block.tobytes()
    return _encode(block, dtype).data


def _write(block: Array, dtype: DType, target: Array, start: int) -> None:
    if is_as_sent(block, dtype):
        np.ndarray(block.shape, block.dtype, target, start)[...] = block
    else:
        encoded = _encode(block, dtype)
        target[start : start + len(encoded)] = encoded


def _encode(block: Array, dtype: DType) -> Array:
    if dtype.kind == "b":
        block = np.packbits(block, axis=-1, bitorder="little")
    elif block.dtype != _LITTLE_ENDIAN[dtype]:
        # Padding may hold signalling NaNs, and the caller may have NumPy raise on underflow.
        with np.errstate(all="ignore"):
            if block.itemsize > dtype.itemsize:
                # Only -inf hides a key, so a finite value must stay finite.
                block = np.where(np.isinf(block), block, block.clip(-FLOAT32_MAX, FLOAT32_MAX))
            block = np.ascontiguousarray(block, dtype=_LITTLE_ENDIAN[dtype])
    return block.ravel().view(np.uint8)
