"""Turns an attention row of workloads.json into inputs, contenders and a check."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from attention_check import SampledCheck
from attention_peers import peers
from attention_problem import Problem, launches
from library import Kernels, Launches
from row import DTYPES, TOLERANCES, Row
from timing import Contender


class AttentionRow(Row[torch.Tensor]):
    def __init__(self, row: dict[str, Any], kernels: Kernels) -> None:
        self.dtype = DTYPES[row["dtype"]]
        self.tolerance = TOLERANCES[self.dtype]
        q_lens = row["q_lens"]
        self._paged = row.get("paged", False)
        kv_lens = row.get("kv_lens", q_lens)

        def normal(lens: list[int], heads: int, size: int = row["head_dim"]) -> torch.Tensor:
            shape = sum(lens), heads, size
            return torch.randn(shape, dtype=self.dtype, device=kernels.device)

        k = normal(kv_lens, row["kv_heads"])
        value_size = row.get("value_dim", row["head_dim"])
        values_are_keys = row.get("values_are_keys", False)
        self._problem = Problem(
            q=normal(q_lens, row["q_heads"]),
            k=k,
            v=k[..., :value_size] if values_are_keys else normal(kv_lens, k.shape[1], value_size),
            q_lens=q_lens,
            kv_lens=kv_lens,
            mask=_make_mask(row["mask"], kernels.device) if "mask" in row else None,
            causal=row.get("causal", False),
            window=(row.get("window_left"), None),
            softcap=row.get("softcap", 0.0),
            values_are_keys=values_are_keys,
            shared_keys=row.get("shared_keys", 0),
        )
        shared = self._problem.shared_keys
        for tensor in self._problem.k, self._problem.v:
            for start in self._problem.kv_starts[1:-1] if shared else []:
                tensor[start : start + shared] = tensor[:shared]
        self._check = SampledCheck(self._problem)

    def launches(self, kernels: Kernels) -> Launches[torch.Tensor]:
        return launches(self._problem, kernels, paged=self._paged)

    def peers(self) -> dict[str, Callable[[], Contender[torch.Tensor]]]:
        return peers(self._problem)

    def error(self, out: torch.Tensor) -> float:
        return self._check.error(out)

    def flops(self) -> float:
        """A multiply-add for each element of the key and the value of each visible pair."""
        problem = self._problem
        lengths = Counter(zip(problem.q_lens, problem.kv_lens, strict=True))
        pairs: float = sum(count * self._pairs_in_window(*each) for each, count in lengths.items())
        if (mask := problem.mask) is not None:
            visible = mask if mask.dtype == torch.bool else mask > torch.finfo(mask.dtype).min
            pairs *= int(visible.count_nonzero()) / visible.numel()
        return 2.0 * pairs * problem.q.shape[1] * (problem.k.shape[2] + problem.v.shape[2])

    def bytes(self) -> int:
        """Q, K and V read once, and the output written."""
        q, k, v = self._problem.q, self._problem.k, self._problem.v
        values = 0 if self._problem.values_are_keys else v.nbytes
        repeated = self._problem.shared_keys * (len(self._problem.kv_lens) - 1)
        stored = (k.nbytes + values) // len(k) * (len(k) - repeated)
        return q.nbytes + stored + q.nbytes // q.shape[2] * v.shape[2]

    def _pairs_in_window(self, q_len: int, kv_len: int) -> int:
        positions = torch.arange(kv_len - q_len, kv_len)
        left = self._problem.window[0]
        first = 0 * positions if left is None else (positions - left).clamp(min=0)
        end = positions + 1 if self._problem.causal else kv_len
        return int((end - first).sum())


def _make_mask(spec: dict[str, Any], device: torch.device) -> torch.Tensor:
    match spec["fill"]:
        case "standard normal":
            return torch.randn(spec["shape"], dtype=DTYPES[spec["dtype"]], device=device)
        case "true with probability 0.5":
            return torch.rand(spec["shape"], device=device) < 1 / 2
        case "0, and finfo.min above the diagonal":
            dtype = DTYPES[spec["dtype"]]
            lowest = torch.full(spec["shape"], torch.finfo(dtype).min, dtype=dtype, device=device)
            return lowest.triu(1)
        case "causal inside each document":
            document = torch.repeat_interleave(torch.tensor(spec["documents"], device=device))
            return (document[:, None] == document).tril().reshape(spec["shape"])
    raise ValueError(f"unknown mask fill {spec['fill']!r}")
