"""Turns an attention row of workloads.json into inputs, contenders and a check."""

import random
from bisect import bisect_right
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from attention_peers import peers
from attention_problem import Packed, Problem, launches
from library import Kernels
from row import DTYPES, TOLERANCES, Row, relative_error
from timing import Contender

CHECKED_ROWS = 128


class AttentionRow(Row[torch.Tensor]):
    def __init__(self, row: dict[str, Any], kernels: Kernels) -> None:
        self.dtype = DTYPES[row["dtype"]]
        self.tolerance = TOLERANCES[self.dtype]
        q_lens = row["q_lens"]
        self._paged = row.get("paged", False)
        kv_lens = row.get("kv_lens", q_lens)
        shape = f"up to {max(kv_lens)} keys, {row['q_heads']}/{row['kv_heads']} heads"
        self._remarks: dict[str, float | str] = {"drawn": shape} if "seed" in row else {}

        def normal(lens: list[int], heads: int, size: int = row["head_dim"]) -> torch.Tensor:
            shape = sum(lens), heads, size
            return torch.randn(shape, dtype=self.dtype, device=kernels.device)

        self._problem = Problem(
            q=normal(q_lens, row["q_heads"]),
            k=normal(kv_lens, row["kv_heads"]),
            v=normal(kv_lens, row["kv_heads"], row.get("value_dim", row["head_dim"])),
            q_lens=q_lens,
            kv_lens=kv_lens,
            mask=_make_mask(row["mask"], kernels.device) if "mask" in row else None,
            causal=row.get("causal", False),
            window=(row.get("window_left"), None),
            softcap=row.get("softcap", 0.0),
        )
        self._rows, self._heads, self._expected = self._sample_reference()

    def ours(self, kernels: Kernels) -> tuple[str, Contender[torch.Tensor]]:
        ours = launches(self._problem, kernels, paged=self._paged)
        return ours.kernel, Contender(ours)

    def peers(self) -> dict[str, Callable[[], Contender[torch.Tensor]]]:
        return peers(self._problem)

    def error(self, out: torch.Tensor) -> float:
        """Relative to the reference on sampled rows; NaN if any element of `out` is not finite."""
        if not out.isfinite().all():
            return torch.nan
        return relative_error(out[self._rows, self._heads].cpu(), self._expected)

    def flops(self) -> float:
        """A multiply-add for each element of the key and the value of each visible pair."""
        problem = self._problem
        if problem.mask is not None and problem.mask.dtype == torch.bool:
            pairs = int(problem.mask[:, 0].sum()) * len(problem.q_lens) // len(problem.mask)
        else:
            pairs = sum(map(self._pairs_in_window, problem.q_lens, problem.kv_lens))
        return 2.0 * pairs * problem.q.shape[1] * (problem.k.shape[2] + problem.v.shape[2])

    def bytes(self) -> int:
        """Q, K and V read once, and the output written."""
        q, k, v = self._problem.q, self._problem.k, self._problem.v
        return q.nbytes + k.nbytes + v.nbytes + q.nbytes // q.shape[2] * v.shape[2]

    def remarks(self, outs: Mapping[str, torch.Tensor]) -> dict[str, float | str]:
        return self._remarks

    def _pairs_in_window(self, q_len: int, kv_len: int) -> int:
        positions = torch.arange(kv_len - q_len, kv_len)
        left = self._problem.window[0]
        first = 0 * positions if left is None else (positions - left).clamp(min=0)
        end = positions + 1 if self._problem.causal else kv_len
        return int((end - first).sum())

    def _sample_reference(self) -> tuple[list[int], list[int], torch.Tensor]:
        tokens, heads, _ = self._problem.q.shape
        rows = random.choices(range(tokens), k=CHECKED_ROWS)
        row_heads = random.choices(range(heads), k=CHECKED_ROWS)
        host = Packed(self._problem, torch.device("cpu"))
        starts = self._problem.q_starts

        def expect(row: int, head: int) -> torch.Tensor:
            index = bisect_right(starts, row) - 1
            return host.reference(index, row - starts[index], head)[0]

        with ThreadPoolExecutor() as pool:
            return rows, row_heads, torch.stack(list(pool.map(expect, rows, row_heads)))


def _make_mask(spec: dict[str, Any], device: torch.device) -> torch.Tensor:
    match spec["fill"]:
        case "standard normal":
            return torch.randn(spec["shape"], dtype=DTYPES[spec["dtype"]], device=device)
        case "true with probability 0.5":
            return torch.rand(spec["shape"], device=device) < 1 / 2
        case "causal inside each document":
            document = torch.repeat_interleave(torch.tensor(spec["documents"], device=device))
            return (document[:, None] == document).tril().reshape(spec["shape"])
    raise ValueError(f"unknown mask fill {spec['fill']!r}")
