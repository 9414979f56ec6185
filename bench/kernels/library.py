"""Calls attnd's kernels on PyTorch tensors, through the C interface of library.cc."""

import ctypes
import weakref
from collections.abc import Callable
from ctypes import c_char_p, c_double, c_int64, c_void_p
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from structures import (
    AttentionBatch,
    AttentionSequence,
    AttentionShape,
    GatedDeltaBatch,
    GatedDeltaSequence,
    GatedDeltaShape,
    Launch,
    SoftmaxProblem,
)

NO_LIMIT = 2**31 - 1


class _PlanView(ctypes.Structure):
    _fields_ = (
        ("kernel", c_void_p),
        ("name", c_char_p),
        ("tiles", c_void_p),
        ("tile_count", c_int64),
        ("tile_bytes", c_int64),
        ("launches", ctypes.POINTER(Launch)),
        ("launch_count", c_int64),
    )


@dataclass(frozen=True)
class Plan:
    """Of attention or the gated delta rule."""

    kernel: c_void_p
    name: str
    # For each sequence, one kind of scratch memory after another.
    scratch_bytes: list[int]
    tiles: bytes
    tile_bytes: int
    # The phase of each, and how many tiles it takes.
    launches: list[tuple[int, int]]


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
        capability: int = NO_LIMIT,
    ) -> None:
        """The last three make a GPU seem to have less than it has."""
        self.device = device
        self._calls = ctypes.CDLL(str(library.resolve()))
        self._calls.AttndOpen.restype = c_void_p
        self._calls.AttndReferenceRow.restype = c_double
        for name in "UseGpu", "RunAttention", "PlanSoftmax", "RunSoftmax", "RunGatedDelta":
            getattr(self._calls, f"Attnd{name}").restype = c_char_p
        mirrored = (
            AttentionSequence,
            AttentionBatch,
            SoftmaxProblem,
            GatedDeltaSequence,
            GatedDeltaBatch,
        )
        sizes = (c_int64 * len(mirrored))()
        self._calls.AttndSizes(sizes)
        if list(sizes) != [ctypes.sizeof(structure) for structure in mirrored]:
            raise RuntimeError(f"the structures of {library} differ from those of structures.py")
        self._handle = c_void_p(self._calls.AttndOpen(torch.get_num_threads()))
        weakref.finalize(self, self._calls.AttndClose, self._handle)
        if device.type == "cuda":
            limits = shared_bytes, cluster_blocks, capability
            _check(self._calls.AttndUseGpu(self._handle, device.index or 0, *limits))

    def plan_attention(
        self, shape: AttentionShape, sequences: ctypes.Array[AttentionSequence]
    ) -> Plan:
        """Also sets the split_keys of `sequences`, which are one request."""
        return self._plan(self._calls.AttndPlanAttention, shape, sequences, scratch_kinds=2)

    def run_attention(self, plan: Plan, batch: AttentionBatch) -> None:
        arguments = plan.kernel, ctypes.byref(batch), self._stream()
        _check(self._calls.AttndRunAttention(self._handle, *arguments))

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

    def plan_gated_delta(
        self, shape: GatedDeltaShape, sequences: ctypes.Array[GatedDeltaSequence]
    ) -> Plan:
        """Also sets the segment_length of `sequences`, which are one request."""
        return self._plan(self._calls.AttndPlanGatedDelta, shape, sequences, scratch_kinds=1)

    def run_gated_delta(self, plan: Plan, batch: GatedDeltaBatch) -> None:
        arguments = plan.kernel, ctypes.byref(batch), self._stream()
        _check(self._calls.AttndRunGatedDelta(self._handle, *arguments))

    def reference_gated_delta(
        self, batch: GatedDeltaBatch, sequence: int, head: int, columns: range
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Some columns of one output head's out and state, from a batch in host memory."""
        length = ctypes.cast(batch.sequences, ctypes.POINTER(GatedDeltaSequence))[sequence].length
        out = torch.empty(length, len(columns), dtype=torch.float64)
        state = torch.empty(batch.shape.key_size, len(columns), dtype=torch.float64)
        where = sequence, head, columns.start, len(columns)
        self._calls.AttndReferenceGatedDelta(
            ctypes.byref(batch), *where, _address(out), _address(state)
        )
        return out, state

    def _plan(
        self,
        call: Callable[..., None],
        shape: ctypes.Structure,
        sequences: ctypes.Array[Any],
        scratch_kinds: int,
    ) -> Plan:
        view = _PlanView()
        scratch = (c_int64 * (scratch_kinds * len(sequences)))()
        request = ctypes.byref(shape), sequences, len(sequences)
        call(self._handle, *request, scratch, ctypes.byref(view))
        return Plan(
            kernel=c_void_p(view.kernel),
            name=view.name.decode(),
            scratch_bytes=list(scratch),
            tiles=ctypes.string_at(view.tiles, view.tile_count * view.tile_bytes),
            tile_bytes=view.tile_bytes,
            launches=[(each.phase, each.tile_count) for each in view.launches[: view.launch_count]],
        )

    def _stream(self) -> c_void_p:
        on_gpu = self.device.type == "cuda"
        return c_void_p(torch.cuda.current_stream().cuda_stream if on_gpu else None)
