"""An attention request as PyTorch tensors, and the same request laid out as the server does."""

import ctypes
from dataclasses import dataclass
from itertools import accumulate, product

import numpy as np
import torch
from library import Kernels
from memory import Memory, align_rows
from structures import (
    DTYPE_CODES,
    PAGE_TOKENS,
    POOL_UNIT,
    AttentionBatch,
    AttentionSequence,
    AttentionShape,
    Mask,
)
from torch.nn.functional import pad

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

    def move_to_pages(self, problem: Problem) -> None:
        """As a cache holds k and v, with the pages in random order and NaN in their spare slots."""

        def pages_of(tensor: torch.Tensor) -> torch.Tensor:
            padded = [
                pad(rows, (0, 0, 0, 0, 0, -len(rows) % PAGE_TOKENS), value=torch.nan)
                for rows in align_rows(tensor).split_with_sizes(problem.kv_lens)
            ]
            by_page = torch.unflatten(torch.cat(padded), 0, (-1, PAGE_TOKENS))
            return by_page.transpose(1, 2).flatten(1)

        pages = torch.cat([pages_of(problem.k), pages_of(problem.v)], dim=1)
        places = torch.randperm(len(pages), device=pages.device)
        pool = torch.empty_like(pages).index_copy_(0, places, pages)
        units = (places * (pages[0].nbytes // POOL_UNIT)).int()
        counts = [-(-length // PAGE_TOKENS) for length in problem.kv_lens]
        for sequence, table in zip(self.sequences, units.split_with_sizes(counts), strict=True):
            sequence.pages = self.keep(table)
        self.batch.pool, self.batch.pool_bytes = self.keep(pool), pool.nbytes
        self.batch.k = self.batch.v = None
        self.batch.kv_rows = 0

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

    def __init__(self, problem: Problem, kernels: Kernels, *, paged: bool = False) -> None:
        self._kernels = kernels
        self._packed = packed = Packed(problem, kernels.device)
        value_size = problem.v.shape[2]
        out = align_rows(problem.q.new_full((*problem.q.shape[:2], value_size), torch.nan))
        self._out = out[..., :value_size]
        packed.batch.out = packed.keep(out)
        packed.batch.tile_counter = packed.keep(torch.zeros(1, dtype=torch.int32))
        if paged:
            packed.move_to_pages(problem)
        self.plan = kernels.plan_attention(packed.batch.shape, packed.sequences)
        places = product(("parts", "mask_classes"), packed.sequences)
        for (field, sequence), size in zip(places, self.plan.scratch_bytes, strict=True):
            if size > 0:
                setattr(sequence, field, packed.keep(problem.q.new_empty(size, dtype=torch.uint8)))
        packed.batch.sequences = packed.keep_bytes(bytes(packed.sequences))
        packed.batch.tiles = packed.keep_bytes(self.plan.tiles)

    def __call__(self) -> torch.Tensor:
        batch = AttentionBatch.from_buffer_copy(self._packed.batch)
        for batch.phase, batch.tile_count in self.plan.launches:
            self._kernels.run_attention(self.plan, batch)
            batch.tiles += batch.tile_count * self.plan.tile_bytes
        return self._out
