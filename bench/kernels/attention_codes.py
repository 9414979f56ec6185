"""Rows whose pages hold 8-bit keys and values, beside our own 16 bits and FlashInfer's FP8."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import flashinfer_peers
import torch
from attention_check import SampledCheck
from attention_problem import launches
from attention_rows import AttentionRow
from library import Kernels, Launches
from timing import Contender
from torch.nn.functional import pad

GROUP = 128
MAX_CODE = 127


class CodedRow(AttentionRow):
    """Its error is against the stored values. Peers get those in their own formats."""

    def __init__(self, row: dict[str, Any], kernels: Kernels) -> None:
        super().__init__(row, kernels)
        self._kernels = kernels
        *k_planes, k = encode(self._problem.k)
        *v_planes, v = encode(self._problem.v)
        self._codes = [*k_planes, *v_planes]
        self._check = SampledCheck(replace(self._problem, k=k, v=v))
        self._problem = replace(self._problem, k=k.to(self.dtype), v=v.to(self.dtype))

    def launches(self, kernels: Kernels) -> Launches[torch.Tensor]:
        return launches(replace(self._problem, codes=self._codes), kernels, paged=True)

    def peers(self) -> dict[str, Callable[[], Contender[torch.Tensor]]]:
        problem = self._problem
        found = {"attnd16": lambda: Contender(launches(problem, self._kernels, paged=True))}
        plain = problem.mask is None and problem.window == (None, None) and not problem.softcap
        if problem.q.is_cuda and problem.even and problem.q_lens[0] == 1 and plain:
            found["FlashInfer-fp8"] = partial(flashinfer_peers.fp8_decode, problem)
            found["FlashInfer-xqa"] = partial(flashinfer_peers.fp8_xqa, problem)
        return found

    def bytes(self) -> int:
        saved = self._problem.k.nbytes + self._problem.v.nbytes
        return super().bytes() - saved + sum(plane.nbytes for plane in self._codes)


def encode(heads: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Codes, scales and float32 stored values, as docs/caches.md defines them."""
    size = heads.shape[-1]
    codes, scales, stored = [], [], []
    for group in pad(heads.float(), (0, -size % 8)).split(GROUP, -1):  # type: ignore[no-untyped-call]
        rotation = _rotation(group.shape[-1]).to(heads.device)
        rotated = group @ rotation.T
        scales.append(rotated.abs().amax(-1, keepdim=True) / MAX_CODE)
        codes.append((rotated / scales[-1]).round().to(torch.int8))
        stored.append(codes[-1] * scales[-1] @ rotation)
    return torch.cat(codes, -1), torch.cat(scales, -1), torch.cat(stored, -1)[..., :size]


def _rotation(size: int) -> torch.Tensor:
    def sign(bits: int) -> int:
        return -1 if bits.bit_count() % 2 else 1

    blocks = [
        torch.tensor([[sign(i & j) for j in range(block)] for i in range(block)]) / block**0.5
        for block in (128, 64, 32, 16, 8)
        if size & block
    ]
    matrix: torch.Tensor = torch.block_diag(*blocks)  # type: ignore[no-untyped-call]
    return matrix * torch.tensor([sign(i & i >> 1) for i in range(size)])
