"""Calls attnd's kernels on PyTorch tensors, through the C interface of library.cc."""

import ctypes
import weakref
from ctypes import c_char_p, c_double, c_float, c_int32, c_int64, c_uint8, c_void_p
from pathlib import Path

import torch

DTYPE_CODES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2, torch.bool: 3}
TILE_BYTES = 12


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class Mask(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("dtype", c_uint8),
        *_fields(c_int32, "batches heads"),
        *_fields(c_int64, "batch_stride head_stride row_stride column_stride"),
    )


class AttentionShape(ctypes.Structure):
    _fields_ = (("dtype", c_uint8), *_fields(c_int32, "q_heads kv_heads key_size value_size"))


class AttentionSequence(ctypes.Structure):
    _fields_ = (
        *_fields(c_int32, "q_row kv_row q_len kv_len q_offset window_left window_right"),
        *_fields(c_float, "scale softcap max_bias"),
        ("mask_batch", c_int32),
        *_fields(c_void_p, "alibi_slopes sinks"),
        ("mask", Mask),
    )


class AttentionBatch(ctypes.Structure):
    _fields_ = (
        ("shape", AttentionShape),
        *_fields(c_void_p, "q k v out lse"),
        *_fields(c_int32, "q_rows kv_rows"),
        *_fields(c_void_p, "sequences tiles"),
        ("tile_count", c_int32),
        ("tile_counter", c_void_p),
    )


class _ScheduleView(ctypes.Structure):
    _fields_ = (
        ("kernel", c_char_p),
        ("tiles", c_void_p),
        ("tile_count", c_int64),
        ("launch_sizes", ctypes.POINTER(c_int32)),
        ("launch_count", c_int64),
    )


def _check(error: bytes | None) -> None:
    if error is not None:
        raise RuntimeError(error.decode())


class Kernels:
    """The kernels that a server would use on `device`, and the float64 reference."""

    def __init__(self, library: Path, device: torch.device) -> None:
        self.device = device
        self._calls = ctypes.CDLL(str(library.resolve()))
        self._calls.AttndOpen.restype = c_void_p
        self._calls.AttndUseGpu.restype = c_char_p
        self._calls.AttndRunAttention.restype = c_char_p
        self._calls.AttndReferenceRow.restype = c_double
        sizes = (c_int64 * 2)()
        self._calls.AttndSizes(sizes)
        if list(sizes) != [ctypes.sizeof(AttentionSequence), ctypes.sizeof(AttentionBatch)]:
            raise RuntimeError(f"the structures of {library} differ from those of {__file__}")
        self._handle = c_void_p(self._calls.AttndOpen(torch.get_num_threads()))
        weakref.finalize(self, self._calls.AttndClose, self._handle)
        if device.type == "cuda":
            _check(self._calls.AttndUseGpu(self._handle, device.index or 0))

    def schedule(
        self, shape: AttentionShape, sequences: ctypes.Array[AttentionSequence]
    ) -> tuple[str, bytes, list[int]]:
        """The kernel's name, its tiles, and how many of them each launch takes."""
        view = _ScheduleView()
        self._calls.AttndScheduleAttention(
            self._handle, ctypes.byref(shape), sequences, len(sequences), ctypes.byref(view)
        )
        tiles = ctypes.string_at(view.tiles, view.tile_count * TILE_BYTES)
        return view.kernel.decode(), tiles, view.launch_sizes[: view.launch_count]

    def run(self, batch: AttentionBatch) -> None:
        stream = torch.cuda.current_stream().cuda_stream if self.device.type == "cuda" else None
        _check(self._calls.AttndRunAttention(self._handle, ctypes.byref(batch), c_void_p(stream)))

    def reference_row(
        self, batch: AttentionBatch, sequence: int, query: int, head: int
    ) -> tuple[torch.Tensor, float]:
        """One row's out and lse, from a batch in host memory."""
        out = torch.empty(batch.shape.value_size, dtype=torch.float64)
        lse = self._calls.AttndReferenceRow(
            ctypes.byref(batch), sequence, query, head, c_void_p(out.data_ptr())
        )
        return out, lse
