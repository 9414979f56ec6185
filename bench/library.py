"""Calls attnd's kernels on PyTorch tensors, through the C interface of library.cc."""

import ctypes
import weakref
from ctypes import c_char_p, c_double, c_float, c_int32, c_int64, c_uint8, c_void_p
from pathlib import Path

import torch

DTYPE_CODES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2, torch.bool: 3}
TILE_BYTES = 12
NO_LIMIT = 2**31 - 1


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


class SoftmaxProblem(ctypes.Structure):
    _fields_ = (
        *_fields(c_uint8, "dtype axis"),
        ("shape", c_int32 * 4),
        *_fields(c_float, "scale max_bias"),
        ("x", c_void_p),
        ("x_strides", c_int64 * 4),
        ("out", c_void_p),
        ("out_strides", c_int64 * 4),
        ("sinks", c_void_p),
        ("mask", Mask),
    )


class _ScheduleView(ctypes.Structure):
    _fields_ = (
        ("kernel", c_char_p),
        ("tiles", c_void_p),
        ("tile_count", c_int64),
        ("launch_sizes", ctypes.POINTER(c_int32)),
        ("launch_count", c_int64),
    )


def _address(tensor: torch.Tensor) -> c_void_p:
    return c_void_p(tensor.data_ptr())


def _check(error: bytes | None) -> None:
    if error is not None:
        raise RuntimeError(error.decode())


class Kernels:
    """The kernels that a server would use on `device`, and the float64 reference."""

    def __init__(
        self,
        library: Path,
        device: torch.device,
        *,
        shared_bytes: int = NO_LIMIT,
        cluster_blocks: int = NO_LIMIT,
    ) -> None:
        """The last two make a GPU seem to have less than it has."""
        self.device = device
        self._calls = ctypes.CDLL(str(library.resolve()))
        self._calls.AttndOpen.restype = c_void_p
        self._calls.AttndReferenceRow.restype = c_double
        for name in "UseGpu", "RunAttention", "PlanSoftmax", "RunSoftmax":
            getattr(self._calls, f"Attnd{name}").restype = c_char_p
        mirrored = AttentionSequence, AttentionBatch, SoftmaxProblem
        sizes = (c_int64 * len(mirrored))()
        self._calls.AttndSizes(sizes)
        if list(sizes) != [ctypes.sizeof(structure) for structure in mirrored]:
            raise RuntimeError(f"the structures of {library} differ from those of {__file__}")
        self._handle = c_void_p(self._calls.AttndOpen(torch.get_num_threads()))
        weakref.finalize(self, self._calls.AttndClose, self._handle)
        if device.type == "cuda":
            ordinal = device.index or 0
            _check(self._calls.AttndUseGpu(self._handle, ordinal, shared_bytes, cluster_blocks))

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
        _check(self._calls.AttndRunAttention(self._handle, ctypes.byref(batch), self._stream()))

    def reference_row(
        self, batch: AttentionBatch, sequence: int, query: int, head: int
    ) -> tuple[torch.Tensor, float]:
        """One row's out and lse, from a batch in host memory."""
        out = torch.empty(batch.shape.value_size, dtype=torch.float64)
        lse = self._calls.AttndReferenceRow(
            ctypes.byref(batch), sequence, query, head, _address(out)
        )
        return out, lse

    def plan_softmax(self, problem: SoftmaxProblem) -> tuple[str, int]:
        """The strategy, and the bytes of scratch memory that it needs."""
        size = c_int64()
        name = self._calls.AttndPlanSoftmax(self._handle, ctypes.byref(problem), ctypes.byref(size))
        return name.decode(), size.value

    def run_softmax(self, problem: SoftmaxProblem, scratch: torch.Tensor) -> None:
        arguments = ctypes.byref(problem), _address(scratch), self._stream()
        _check(self._calls.AttndRunSoftmax(self._handle, *arguments))

    def reference_softmax(self, problem: SoftmaxProblem) -> torch.Tensor:
        """From a problem in host memory."""
        shape = list(problem.shape)
        shape.append(shape.pop(problem.axis))
        out = torch.empty(shape, dtype=torch.float64)
        self._calls.AttndReferenceSoftmax(ctypes.byref(problem), _address(out))
        return out.movedim(-1, problem.axis)

    def _stream(self) -> c_void_p:
        on_gpu = self.device.type == "cuda"
        return c_void_p(torch.cuda.current_stream().cuda_stream if on_gpu else None)
