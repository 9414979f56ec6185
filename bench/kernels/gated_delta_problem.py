"""A gated delta request as PyTorch tensors, and the same request laid out as the server does."""

from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
from library import Kernels
from memory import Memory, align_rows
from structures import (
    DTYPE_CODES,
    Gate,
    GatedDeltaBatch,
    GatedDeltaSequence,
    GatedDeltaShape,
)

# out as [tokens, heads, value size], and the states as [sequences, heads, key size, value size].
OutAndState = tuple[torch.Tensor, torch.Tensor]


@dataclass(frozen=True)
class GatedDelta:
    """q, k and v are [tokens, heads, size]; beta is [tokens, heads], and g may add [key size]."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    g: torch.Tensor | None
    beta: torch.Tensor | None
    lens: list[int]
    initial_state: torch.Tensor | None = None
    scale: float | None = None
    l2norm: bool = False
    token_mask: torch.Tensor | None = None
    delta: bool = True

    @property
    def starts(self) -> list[int]:
        return [0, *accumulate(self.lens)]

    @property
    def state_shape(self) -> tuple[int, int, int, int]:
        heads = max(self.k.shape[1], self.v.shape[1])
        return len(self.lens), heads, self.k.shape[2], self.v.shape[2]


class PackedDelta(Memory):
    """A request's inputs in the memory of one device, which this keeps alive."""

    def __init__(self, problem: GatedDelta, device: torch.device) -> None:
        super().__init__(device)
        q, k, v = problem.q, problem.k, problem.v
        g, beta, states = (
            None if tensor is None else self.place(tensor)
            for tensor in (problem.g, problem.beta, problem.initial_state)
        )
        token_mask = None
        if problem.token_mask is not None:
            bits = np.packbits(problem.token_mask.cpu().numpy(), bitorder="little")
            token_mask = self.keep(torch.from_numpy(bits))
        self.sequences = (GatedDeltaSequence * len(problem.lens))()
        for index, (row, length) in enumerate(zip(problem.starts, problem.lens, strict=False)):
            self.sequences[index] = GatedDeltaSequence(
                row=row,
                length=length,
                scale=k.shape[2] ** -0.5 if problem.scale is None else problem.scale,
                l2norm=problem.l2norm,
                delta=problem.delta,
                g=_gate(g, row),
                beta=_gate(beta, row),
                token_mask=token_mask,
                first_mask_bit=row,
                initial_state=None if states is None else states[index].data_ptr(),
            )
        heads = q.shape[1], k.shape[1], v.shape[1]
        per_channel = g is not None and g.ndim == q.ndim
        self.batch = GatedDeltaBatch(
            shape=GatedDeltaShape(
                DTYPE_CODES[q.dtype], *heads, k.shape[2], v.shape[2], per_channel
            ),
            q=self.keep(align_rows(q)),
            k=self.keep(align_rows(k)),
            v=self.keep(align_rows(v)),
            rows=len(q),
            sequences=self.keep_bytes(bytes(self.sequences)),
        )


class DeltaLaunches:
    """Every launch that a request needs. Calling it runs them and returns the results."""

    def __init__(self, problem: GatedDelta, kernels: Kernels) -> None:
        self._kernels = kernels
        self._packed = packed = PackedDelta(problem, kernels.device)
        self.plan = kernels.plan_gated_delta(packed.batch.shape, packed.sequences)
        _, state_heads, _, value_size = problem.state_shape
        out_shape = len(problem.q), max(problem.q.shape[1], state_heads), value_size
        out = align_rows(problem.q.new_full(out_shape, torch.nan))
        self._out = out[..., :value_size]
        self._states = problem.q.new_full(problem.state_shape, torch.nan, dtype=torch.float32)
        for sequence, state, size in zip(
            packed.sequences, self._states, self.plan.scratch_bytes, strict=True
        ):
            sequence.final_state = state.data_ptr()
            sequence.scratch = packed.keep(problem.q.new_empty(size, dtype=torch.uint8))
        packed.batch.out = packed.keep(out)
        packed.batch.sequences = packed.keep_bytes(bytes(packed.sequences))
        packed.batch.tiles = packed.keep_bytes(self.plan.tiles)

    def __call__(self) -> OutAndState:
        batch = GatedDeltaBatch.from_buffer_copy(self._packed.batch)
        for batch.phase, batch.tile_count in self.plan.launches:
            self._kernels.run_gated_delta(self.plan, batch)
            batch.tiles += batch.tile_count * self.plan.tile_bytes
        return self._out, self._states


def _gate(tensor: torch.Tensor | None, row: int) -> Gate:
    if tensor is None:
        return Gate()
    start = tensor.data_ptr() + row * tensor.stride(0) * tensor.element_size()
    head_stride = tensor.stride(1) if tensor.shape[1] > 1 else 0
    return Gate(start, DTYPE_CODES[tensor.dtype], tensor.stride(0), head_stride)
