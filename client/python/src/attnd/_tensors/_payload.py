"""Arrays as the bytes of a request."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from attnd._tensors._arrays import BFLOAT16, BOOL, FLOAT16, FLOAT32, Array, DType
from attnd._tensors._values import FLOAT32_MAX
from attnd.v1 import tensor_pb2

WIRE_DTYPES = {
    FLOAT32: tensor_pb2.DTYPE_FLOAT32,
    FLOAT16: tensor_pb2.DTYPE_FLOAT16,
    BFLOAT16: tensor_pb2.DTYPE_BFLOAT16,
    BOOL: tensor_pb2.DTYPE_BOOL,
}

# Arrays that need gathering or converting go a block at a time, so that no second copy of a large
# one is ever held, and none is made before the server has accepted the header.
_BLOCK_BYTES = 1 << 20


@dataclass(frozen=True)
class WireTensor:
    """One tensor field of a request."""

    dtype: DType
    shape: tuple[int, ...]
    # Its elements, end to end. Each array may have any dtype, strides and byte order.
    arrays: list[Array]

    @staticmethod
    def of(array: Array, dtype: DType) -> "WireTensor":
        return WireTensor(dtype, array.shape, [array])

    def header(self) -> tensor_pb2.Tensor:
        return tensor_pb2.Tensor(dtype=WIRE_DTYPES[self.dtype], shape=self.shape)

    @property
    def wire_bytes(self) -> int:
        if self.dtype == BOOL:
            return math.prod(self.shape[:-1]) * ((self.shape[-1] + 7) // 8)
        return math.prod(self.shape) * self.dtype.itemsize

    def buffers(self) -> Iterator[memoryview]:
        """The wire bytes in order: views of the caller's memory wherever it holds them already."""
        for array in self.arrays:
            for block in _blocks(array):
                yield _encode(block, self.dtype).reshape(-1).view(np.uint8).data


def _blocks(array: Array) -> Iterator[Array]:
    if array.nbytes <= _BLOCK_BYTES:
        yield array
    elif (step := _BLOCK_BYTES // (array.nbytes // len(array))) == 0:
        for row in array:
            yield from _blocks(row)
    else:
        # On the last axis the step is a power of two, so a cut never splits a byte of bits.
        for start in range(0, len(array), step):
            yield array[start : start + step]


def _encode(block: Array, dtype: DType) -> Array:
    if dtype == BOOL:
        return np.ascontiguousarray(np.packbits(block, axis=-1, bitorder="little"))
    if block.dtype == dtype.newbyteorder("<"):
        return np.ascontiguousarray(block)
    # Padding may hold signalling NaNs, and the caller may have NumPy raise on underflow.
    with np.errstate(all="ignore"):
        if block.itemsize > dtype.itemsize:
            # Only -inf hides a key, so a finite value must stay finite.
            block = np.where(np.isinf(block), block, block.clip(-FLOAT32_MAX, FLOAT32_MAX))
        return np.ascontiguousarray(block, dtype=dtype.newbyteorder("<"))
