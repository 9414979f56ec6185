"""An attention request as PyTorch tensors, and the same request laid out as the server does."""

import ctypes
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
from library import Kernels
from memory import Memory, align_rows
from structures import (
    DTYPE_CODES,
    TILE_BYTES,
    AttentionBatch,
    AttentionSequence,
    AttentionShape,
    Mask,
)

UNBOUNDED = -1


@dataclass(frozen=True)
class Problem:
    """q, k and v are [tokens, heads, size]; the mask is [batch, heads, queries, keys]."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    q_lens: list[int]
    kv_lens: list[int]
    mask: torch.Tensor | None = None
    causal: bool = False
    q_offset: int | None = None
    window: tuple[int | None, int | None] = (None, None)
    scale: float | None = None
    softcap: float = 0.0
    alibi_slopes: torch.Tensor | None = None
    max_bias: float = 0.0
    sinks: torch.Tensor | None = None

    @property
    def q_starts(self) -> list[int]:
        return [0, *accumulate(self.q_lens)]

    @property
    def kv_starts(self) -> list[int]:
        return [0, *accumulate(self.kv_lens)]


class Packed(Memory):
    """A problem in the memory of one device, which this keeps alive."""

    def __init__(self, problem: Problem, device: torch.device) -> None:
        super().__init__(device)
        q, k, v = problem.q, problem.k, problem.v
        self.sequences = self._pack_sequences(problem)
        self.batch = AttentionBatch(
            shape=AttentionShape(
                DTYPE_CODES[q.dtype], q.shape[1], k.shape[1], q.shape[2], v.shape[2]
            ),
            q=self.keep(align_rows(q)),
            k=self.keep(align_rows(k)),
            v=self.keep(align_rows(v)),
            q_rows=len(q),
            kv_rows=len(k),
            sequences=self.keep_bytes(bytes(self.sequences)),
        )

    def _pack_sequences(self, problem: Problem) -> ctypes.Array[AttentionSequence]:
        left, right = (UNBOUNDED if bound is None else bound for bound in problem.window)
        shared = {
            "window_left": left,
            "window_right": 0 if problem.causal else right,
            "scale": problem.q.shape[2] ** -0.5 if problem.scale is None else problem.scale,
            "softcap": problem.softcap,
            "max_bias": problem.max_bias,
            "alibi_slopes": self.keep(problem.alibi_slopes),
            "sinks": self.keep(problem.sinks),
            "mask": Mask(batches=1, heads=1) if problem.mask is None else self._pack(problem.mask),
        }
        extents = zip(
            problem.q_starts[:-1],
            problem.kv_starts[:-1],
            problem.q_lens,
            problem.kv_lens,
            strict=True,
        )
        sequences = (AttentionSequence * len(problem.q_lens))()
        for index, (q_row, kv_row, q_len, kv_len) in enumerate(extents):
            offset = kv_len - q_len if problem.q_offset is None else problem.q_offset
            sequences[index] = AttentionSequence(
                q_row, kv_row, q_len, kv_len, offset, mask_batch=index, **shared
            )
        return sequences

    def _pack(self, mask: torch.Tensor) -> Mask:
        batches, heads, rows, columns = mask.shape
        if mask.dtype == torch.bool:
            bits = np.packbits(mask.cpu().numpy(), axis=-1, bitorder="little")
            data = align_rows(torch.from_numpy(bits))
            pitch = data.shape[-1] * 8
        else:
            data = align_rows(mask)
            pitch = data.shape[-1]
        strides = heads * rows * pitch, rows * pitch, pitch if rows > 1 else 0, int(columns > 1)
        return Mask(self.keep(data), DTYPE_CODES[mask.dtype], batches, heads, *strides)


class Launches:
    """Every launch that a problem needs. Calling it runs them and returns the output."""

    def __init__(self, problem: Problem, kernels: Kernels) -> None:
        self._kernels = kernels
        self._packed = packed = Packed(problem, kernels.device)
        value_size = problem.v.shape[2]
        out = align_rows(problem.q.new_full((*problem.q.shape[:2], value_size), torch.nan))
        self._out = out[..., :value_size]
        packed.batch.out = packed.keep(out)
        packed.batch.tile_counter = packed.keep(torch.zeros(1, dtype=torch.int32))
        self.kernel, tiles, sizes = kernels.schedule(packed.batch.shape, packed.sequences)
        self._batches = []
        for end, size in zip(accumulate(sizes), sizes, strict=True):
            batch = AttentionBatch.from_buffer_copy(packed.batch)
            batch.tiles = packed.keep_bytes(tiles[(end - size) * TILE_BYTES : end * TILE_BYTES])
            batch.tile_count = size
            self._batches.append(batch)

    def __call__(self) -> torch.Tensor:
        for batch in self._batches:
            self._kernels.run(batch)
        return self._out
