"""The attention kernels that come with PyTorch, each set up to compute a Problem."""

from collections.abc import Callable
from typing import Any

import torch
from attention_problem import Problem
from library import align_rows
from peer_inputs import batches, starts, tokens_first
from timing import Contender
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention


def sdpa(backend: SDPBackend, problem: Problem, *, heads_first: bool) -> Contender[torch.Tensor]:
    q, k, v = _batched(problem, heads_first=heads_first)
    mask = problem.mask
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.zeros_like(mask, dtype=q.dtype).masked_fill(~mask, -torch.inf)
    if mask is not None:
        # PyTorch would otherwise convert and align it inside the timed call.
        mask = align_rows(mask)[..., : mask.shape[-1]]

    def run() -> torch.Tensor:
        with sdpa_kernel(backend):
            return scaled_dot_product_attention(
                q, k, v, mask, is_causal=problem.causal, enable_gqa=q.shape[1] != k.shape[1]
            )

    return Contender(run, _packed)


def fa2(problem: Problem) -> Contender[torch.Tensor]:
    """Through the operator, whose causal queries are the last positions."""
    if problem.even:
        inputs = [*batches(problem), None, None]
    else:
        inputs = [problem.q, problem.k, problem.v, *starts(problem)]
    longest = max(problem.q_lens), max(problem.kv_lens)

    def run() -> torch.Tensor:
        out: torch.Tensor = torch.ops.aten._flash_attention_forward(
            *inputs, *longest, dropout_p=0.0, is_causal=problem.causal, return_debug_mask=False
        )[0]
        return out

    return Contender(run, tokens_first)


def flex(problem: Problem) -> Contender[torch.Tensor]:
    """FlexAttention, with its block mask built ahead and so not timed."""
    q, k, v = _batched(problem, heads_first=True)
    mask, left, softcap = problem.mask, problem.window[0], problem.softcap
    options: dict[str, Any] = {"enable_gqa": q.shape[1] != k.shape[1]}
    lengths = q.shape[2], k.shape[2]
    if mask is not None and mask.dtype == torch.bool:
        count = len(mask)
        options["block_mask"] = create_block_mask(
            lambda b, _h, i, j: mask[b % count, 0, i, j], len(q), None, *lengths
        )
    elif mask is not None:
        bias = mask[0].expand(q.shape[1], -1, -1)
        options["score_mod"] = lambda score, _b, h, i, j: score + bias[h, i, j]
    elif left is not None:
        options["block_mask"] = create_block_mask(
            lambda _b, _h, i, j: (j <= i) & (i - j <= left), None, None, *lengths
        )
    if softcap:
        options["score_mod"] = lambda score, *_: softcap * torch.tanh(score / softcap)
    # Past a few shapes, torch.compile would give up and run it eagerly.
    torch.compiler.reset()
    compiled: Callable[..., torch.Tensor] = torch.compile(flex_attention, dynamic=False)
    return Contender(lambda: compiled(q, k, v, **options), _packed)


def _batched(problem: Problem, *, heads_first: bool) -> list[torch.Tensor]:
    """q, k and v as [batch, heads, length, size], stored that way if `heads_first`."""
    views = [tensor.transpose(1, 2) for tensor in batches(problem)]
    return [view.contiguous() for view in views] if heads_first else views


def _packed(out: torch.Tensor) -> torch.Tensor:
    return out.transpose(1, 2).flatten(0, 1)
