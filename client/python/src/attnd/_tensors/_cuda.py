"""Copies on PyTorch's CUDA streams, through the driver.

PyTorch's own take several times as long to queue, and leave no say in which engine makes them.
"""

import ctypes
import functools
import struct
import sys
from collections.abc import Callable, Sequence
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from typing import Any, TypeAlias

# The addresses of a target and a source, and the number of bytes.
Copy: TypeAlias = tuple[int, int, int]

# The driver gives a plain upload of up to 24 KiB (64 in older ones) to the compute engine. If the
# server shares the GPU, that has to switch processes twice, which takes 0.3 ms. An upload in two
# rows goes by DMA, which needs no switch.
_MAX_INLINE_BYTES = 64 << 10
# CUDA_MEMCPY2D: for the source and then the target, x, y, the type of memory, a host address, a
# device address, an array and the pitch. Then the width and the height.
_ROWS = struct.Struct("NNiPPPN" * 2 + "NN")
_HOST, _DEVICE = 1, 2


@functools.cache
def _driver() -> Any:
    driver = ctypes.CDLL("libcuda.so.1")
    driver.cuMemcpyAsync.argtypes = [c_void_p, c_void_p, c_size_t, c_void_p]
    driver.cuMemcpy2DAsync_v2.argtypes = [c_char_p, c_void_p]
    driver.cuStreamSynchronize.argtypes = [c_void_p]
    return driver


@functools.cache
def _context(index: int) -> c_void_p:
    """The one that PyTorch uses."""
    device, context = c_int(), c_void_p()
    _check(_driver().cuDeviceGet(byref(device), index))
    _check(_driver().cuDevicePrimaryCtxRetain(byref(context), device))
    return context


def download(index: int, copies: Sequence[Copy]) -> None:
    """Makes them after the work on this thread's stream of that GPU, and waits for them."""
    _run(index, _driver().cuMemcpyAsync, copies)


def upload(index: int, copy: Copy) -> None:
    """Likewise."""
    target, source, size = copy
    if size > _MAX_INLINE_BYTES or size % 2:
        _run(index, _driver().cuMemcpyAsync, [copy])
        return
    row = size // 2
    rows = _ROWS.pack(0, 0, _HOST, source, 0, 0, row, 0, 0, _DEVICE, 0, target, 0, row, row, 2)
    _run(index, _driver().cuMemcpy2DAsync_v2, [(rows,)])


def _run(index: int, queue: Callable[..., int], calls: Sequence[tuple[Any, ...]]) -> None:
    # As in the code that torch.compile writes. torch.cuda.current_stream takes as long as a copy.
    driver, stream = _driver(), sys.modules["torch"]._C._cuda_getCurrentRawStream(index)
    _check(driver.cuCtxPushCurrent_v2(_context(index)))
    try:
        for arguments in calls:
            if status := queue(*arguments, stream):
                _check(status)
    finally:
        # After an interruption too, as the caller is about to free the memory.
        try:
            status = driver.cuStreamSynchronize(stream)
        finally:
            driver.cuCtxPopCurrent_v2(None)
    _check(status)


def _check(status: int) -> None:
    if status:
        text = c_char_p()
        _driver().cuGetErrorString(status, byref(text))
        raise RuntimeError(f"CUDA error {status}: {(text.value or b'unknown').decode()}")
