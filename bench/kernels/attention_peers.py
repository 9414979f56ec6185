"""The attention kernels that come with PyTorch, each set up to compute a Problem."""

from collections.abc import Callable
from typing import Any

import torch
from attention_problem import Problem
from library import align_rows
from timing import Contender
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

# cuDNN and FlashAttention-2 take no larger head, and no float32.
LARGEST_HEAD = 256


def peers(problem: Problem) -> dict[str, Callable[[], Contender[torch.Tensor]]]:
    """The peers that can compute `problem`, each as a function that sets it up."""
    if problem.q.device.type == "cpu":
        return {"PyTorch": lambda: _sdpa(problem, SDPBackend.FLASH_ATTENTION, heads_first=True)}
    key_size, value_size = problem.k.shape[-1], problem.v.shape[-1]
    if problem.q.dtype == torch.float32 or key_size > LARGEST_HEAD:
        return {}
    even = len(set(problem.q_lens)) == 1 and len(set(problem.kv_lens)) == 1
    plain = problem.window == (None, None) and not problem.softcap
    found: dict[str, Callable[[], Contender[torch.Tensor]]] = {}
    if even and plain:
        found["cuDNN"] = lambda: _sdpa(problem, SDPBackend.CUDNN_ATTENTION, heads_first=True)
        found["cuDNN blhd"] = lambda: _sdpa(problem, SDPBackend.CUDNN_ATTENTION, heads_first=False)
    if not plain or problem.mask is not None:
        if even:
            found["Flex"] = lambda: _flex(problem)
    elif key_size == value_size:
        found["FA2"] = lambda: (
            _sdpa(problem, SDPBackend.FLASH_ATTENTION, heads_first=False)
            if even
            else _flash_varlen(problem)
        )
    return found


def _batched(problem: Problem, *, heads_first: bool) -> list[torch.Tensor]:
    """q, k and v as [batch, heads, length, size], stored that way if `heads_first`."""
    views = [
        torch.unflatten(tensor, 0, (len(problem.q_lens), -1)).transpose(1, 2)
        for tensor in (problem.q, problem.k, problem.v)
    ]
    return [view.contiguous() for view in views] if heads_first else views


def _packed(out: torch.Tensor) -> torch.Tensor:
    return out.transpose(1, 2).flatten(0, 1)


def _sdpa(problem: Problem, backend: SDPBackend, *, heads_first: bool) -> Contender[torch.Tensor]:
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


def _flash_varlen(problem: Problem) -> Contender[torch.Tensor]:
    starts = [
        torch.tensor(rows, dtype=torch.int32, device=problem.q.device)
        for rows in (problem.q_starts, problem.kv_starts)
    ]
    longest = max(problem.q_lens), max(problem.kv_lens)

    def run() -> torch.Tensor:
        out: torch.Tensor = torch.ops.aten._flash_attention_forward(
            problem.q,
            problem.k,
            problem.v,
            *starts,
            *longest,
            dropout_p=0.0,
            is_causal=problem.causal,
            return_debug_mask=False,
        )[0]
        return out

    return Contender(run)


def _flex(problem: Problem) -> Contender[torch.Tensor]:
    """FlexAttention, with its block mask built ahead and so not timed."""
    q, k, v = _batched(problem, heads_first=True)
    mask, left, softcap = problem.mask, problem.window[0], problem.softcap
    options: dict[str, Any] = {"enable_gqa": q.shape[1] != k.shape[1]}
    lengths = q.shape[2], k.shape[2]
    if mask is not None and mask.dtype == torch.bool:
        batches = len(mask)
        options["block_mask"] = create_block_mask(
            lambda b, _h, i, j: mask[b % batches, 0, i, j], len(q), None, *lengths
        )
    elif mask is not None:
        options["score_mod"] = lambda score, _b, h, i, j: score + mask[0, h, i, j]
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
