"""FlashAttention-3 and -4 and FlashMLA, each set up to compute a Problem.

Their packages are imported only here and on use, so that one that is missing costs only itself.
"""

from importlib import import_module
from typing import Any

import torch
from attention_problem import Problem
from peer_inputs import LATENT_SIZES, batches, ints, pages, split_latent, starts, tokens_first
from timing import Contender


def fa3(problem: Problem) -> Contender[torch.Tensor]:
    # With 0 it chooses how to split the keys, which costs a ragged prefill another launch.
    splits = 1 if problem.q_lens == problem.kv_lens else 0
    function, arguments = _flash_call(import_module("fa3_fwd_interface"), problem)
    return Contender(lambda: function(**arguments, num_splits=splits), tokens_first)


def fa4(problem: Problem) -> Contender[torch.Tensor]:
    """It cannot split keys on Hopper."""
    function, arguments = _flash_call(import_module("flash_attn.cute"), problem)
    return Contender(lambda: function(**arguments, window_size=problem.window)[0], tokens_first)


def fa3_latent(problem: Problem) -> Contender[torch.Tensor]:
    function = import_module("fa3_fwd_interface").flash_attn_func
    (q_latent, q_rotary), (latent, k_rotary) = map(split_latent, batches(problem)[:2])
    options = {"softmax_scale": LATENT_SIZES[0] ** -0.5, "causal": problem.causal, "num_splits": 0}
    return Contender(
        lambda: function(q_rotary, k_rotary, latent, qv=q_latent, **options), tokens_first
    )


def flash_mla(problem: Problem) -> Contender[torch.Tensor]:
    """Its first call makes its plan, which later ones keep."""
    module = import_module("flash_mla")
    q = torch.unflatten(problem.q, 0, (len(problem.q_lens), -1))
    pool, table = pages(problem.k, problem.kv_lens)
    lengths = ints(problem.kv_lens, problem)
    plan, _ = module.get_mla_metadata()

    def run() -> torch.Tensor:
        # Its dense kernels for Hopper are the "legacy" ones.
        out: torch.Tensor = module.flash_mla_with_kvcache(
            q, pool, table, lengths, LATENT_SIZES[1], plan, causal=problem.causal, use_legacy=True
        )[0]
        return out

    return Contender(run, tokens_first)


def _flash_call(module: Any, problem: Problem) -> tuple[Any, dict[str, Any]]:
    """The function for `problem`, and the arguments that FlashAttention-3 and -4 share."""
    options = {"causal": problem.causal, "softcap": problem.softcap}
    if problem.even:
        return module.flash_attn_func, options | dict(zip("qkv", batches(problem), strict=True))
    q_starts, kv_starts = starts(problem)
    return module.flash_attn_varlen_func, {
        "q": problem.q,
        "k": problem.k,
        "v": problem.v,
        "cu_seqlens_q": q_starts,
        "cu_seqlens_k": kv_starts,
        "max_seqlen_q": max(problem.q_lens),
        "max_seqlen_k": max(problem.kv_lens),
        **options,
    }
