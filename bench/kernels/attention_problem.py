"""An attention request as PyTorch tensors, and the same request laid out as the server does."""

from dataclasses import dataclass
from itertools import accumulate

import torch
from library import Kernels, Launches, align_rows, aligned_view, arguments, native, pack_bits
from torch.nn.functional import pad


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
    # v is a slice of k, and is not stored or read apart from it.
    values_are_keys: bool = False
    # So many first keys and values are the same in all sequences, which then share their pages.
    shared_keys: int = 0
    # What pages hold in place of k and v: the int8 codes of k, their scales, and the same of v.
    codes: list[torch.Tensor] | None = None

    @property
    def even(self) -> bool:
        return len(set(self.q_lens)) == len(set(self.kv_lens)) == 1

    @property
    def q_starts(self) -> list[int]:
        return [0, *accumulate(self.q_lens)]

    @property
    def kv_starts(self) -> list[int]:
        return [0, *accumulate(self.kv_lens)]


class Packed:
    """A problem and its output in the memory of one device."""

    def __init__(self, problem: Problem, device: torch.device, *, paged: bool = False) -> None:
        given = arguments(problem, device)
        q, k, v, mask = given["q"], given["k"], given["v"], given["mask"]
        self.out = aligned_view(q.new_empty(*q.shape[:2], v.shape[2]))
        given |= {"out": self.out, "pool": None, "pages": [], "pages_on_host": []}
        if mask is not None:
            given["mask"] = align_rows(pack_bits(mask)), mask.shape[3]
        if paged:
            stored = [align_rows(each) for each in ([k] if problem.values_are_keys else [k, v])]
            if problem.codes:
                stored = [plane.view(torch.float32) for plane in problem.codes]
                k, v = problem.codes[0][..., : k.shape[2]], problem.codes[2][..., : v.shape[2]]
            given["pool"], given["pages"] = _move_to_pages(stored, problem.kv_lens)
            shared = problem.shared_keys // native.PAGE_TOKENS
            for table in given["pages"][1:]:
                table[:shared] = given["pages"][0][:shared]
            given |= {"k": k[:0], "v": v[:0], "pages_on_host": torch.cat(given["pages"]).tolist()}
        self.native = native.Attention(given)

    def reference(self, sequence: int, query: int, head: int) -> tuple[torch.Tensor, float]:
        """One row's out and lse in float64, if the device is the CPU."""
        out = torch.empty(self.out.shape[2], dtype=torch.float64)
        return out, self.native.reference(sequence, query, head, out)


def launches(problem: Problem, kernels: Kernels, *, paged: bool) -> Launches[torch.Tensor]:
    packed = Packed(problem, kernels.device, paged=paged)
    return Launches(packed.native, packed.out.fill_(torch.nan), kernels)


def _move_to_pages(
    stored: list[torch.Tensor], lengths: list[int]
) -> tuple[torch.Tensor, list[torch.Tensor]]:
    """A pool and page tables as a cache has them, in random order, with NaN in spare slots."""

    def pages_of(tensor: torch.Tensor) -> torch.Tensor:
        padded = [
            pad(rows, (0, 0, 0, 0, 0, -len(rows) % native.PAGE_TOKENS), value=torch.nan)
            for rows in tensor.split_with_sizes(lengths)
        ]
        by_page = torch.unflatten(torch.cat(padded), 0, (-1, native.PAGE_TOKENS))
        return by_page.transpose(1, 2).flatten(1)

    pages = torch.cat([pages_of(tensor) for tensor in stored], dim=1)
    places = torch.randperm(len(pages), device=pages.device)
    units = (places * (pages[0].nbytes // native.POOL_UNIT)).int()
    tables = units.split_with_sizes([-(-length // native.PAGE_TOKENS) for length in lengths])
    return torch.empty_like(pages).index_copy_(0, places, pages), list(tables)
