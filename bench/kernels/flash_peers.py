"""FlashAttention-3 and -4, FlashMLA and FlashInfer, each set up to compute a Problem.

Their packages are imported only here and on use, so that one that is missing costs only itself.
"""

from importlib import import_module
from itertools import accumulate, chain, pairwise
from typing import Any

import torch
from attention_problem import Problem
from timing import Contender
from torch.nn.utils.rnn import pad_sequence

# Of DeepSeek's latent keys, and of the part of them that is also the value.
LATENT_SIZES = 576, 512
# The only size that FlashMLA takes.
LATENT_PAGE_TOKENS = 64
# For the partial results of split keys.
FLASHINFER_WORKSPACE_BYTES = 2 << 30


def batches(problem: Problem) -> list[torch.Tensor]:
    """q, k and v of an even problem, as [batch, length, heads, size]."""
    tensors = problem.q, problem.k, problem.v
    return [torch.unflatten(tensor, 0, (len(problem.q_lens), -1)) for tensor in tensors]


def starts(problem: Problem) -> list[torch.Tensor]:
    return [_ints(problem.q_starts, problem), _ints(problem.kv_starts, problem)]


def tokens_first(out: torch.Tensor) -> torch.Tensor:
    """Joins a batch axis, if there is one, with the tokens."""
    return out.flatten(0, -3)


def fa3(problem: Problem) -> Contender[torch.Tensor]:
    # With 0 it chooses how to split the keys, which costs a ragged prefill another launch.
    splits = 1 if problem.q_lens == problem.kv_lens else 0
    function, arguments = _flash_call(import_module("fa3_fwd_interface"), problem)
    return Contender(lambda: function(**arguments, num_splits=splits), tokens_first)


def fa4(problem: Problem) -> Contender[torch.Tensor]:
    """It cannot split keys on Hopper."""
    function, arguments = _flash_call(import_module("flash_attn.cute"), problem)
    return Contender(lambda: function(**arguments, window_size=problem.window)[0], tokens_first)


def flashinfer(backend: str, problem: Problem) -> Contender[torch.Tensor]:
    """Its plan is made ahead and not timed, like ours."""
    q, k, v, mask, left = problem.q, problem.k, problem.v, problem.mask, problem.window[0]
    wrapper = import_module("flashinfer").BatchPrefillWithRaggedKVCacheWrapper(
        _workspace(problem), "NHD", backend=backend
    )
    wrapper.plan(
        *starts(problem),
        num_qo_heads=q.shape[1],
        num_kv_heads=k.shape[1],
        head_dim_qk=k.shape[2],
        head_dim_vo=v.shape[2],
        custom_mask=None if mask is None else mask.expand(len(problem.q_lens), 1, -1, -1).flatten(),
        causal=problem.causal,
        window_left=-1 if left is None else left,
        logits_soft_cap=problem.softcap,
        q_data_type=q.dtype,
    )
    return Contender(lambda: wrapper.run(q, k, v))


def flashinfer_cascade(problem: Problem) -> Contender[torch.Tensor]:
    """Told what is shared, it attends to that with all queries, then to the rest, and merges."""
    q, shared, count = problem.q, problem.shared_keys, len(problem.q_lens)
    wrapper = import_module("flashinfer").MultiLevelCascadeAttentionWrapper(2, _workspace(problem))
    # With a token to a page, the pool is k and v as they are.
    pool = problem.k[:, None], problem.v[:, None]
    own = [range(start + shared, end) for start, end in pairwise(problem.kv_starts)]
    levels = [
        ([0, len(q)], [0, shared], list(range(shared)), [1]),
        (problem.q_starts, [0, *accumulate(map(len, own))], list(chain(*own)), [1] * count),
    ]
    wrapper.plan(
        *([_ints(values, problem) for values in lists] for lists in zip(*levels, strict=True)),
        num_qo_heads=q.shape[1],
        num_kv_heads=problem.k.shape[1],
        head_dim=q.shape[2],
        page_size=1,
        causal=problem.causal,
        q_data_type=q.dtype,
    )
    return Contender(lambda: wrapper.run(q, pool))


def fa3_latent(problem: Problem) -> Contender[torch.Tensor]:
    function = import_module("fa3_fwd_interface").flash_attn_func
    (q_latent, q_rotary), (latent, k_rotary) = map(_split_latent, batches(problem)[:2])
    options = {"softmax_scale": LATENT_SIZES[0] ** -0.5, "causal": problem.causal, "num_splits": 0}
    return Contender(
        lambda: function(q_rotary, k_rotary, latent, qv=q_latent, **options), tokens_first
    )


def flash_mla(problem: Problem) -> Contender[torch.Tensor]:
    """Its first call makes its plan, which later ones keep."""
    module = import_module("flash_mla")
    q = torch.unflatten(problem.q, 0, (len(problem.q_lens), -1))
    pool, table = _latent_pages(problem)
    lengths = _ints(problem.kv_lens, problem)
    plan, _ = module.get_mla_metadata()

    def run() -> torch.Tensor:
        # Its dense kernels for Hopper are the "legacy" ones.
        out: torch.Tensor = module.flash_mla_with_kvcache(
            q, pool, table, lengths, LATENT_SIZES[1], plan, causal=problem.causal, use_legacy=True
        )[0]
        return out

    return Contender(run, tokens_first)


def flashinfer_latent(problem: Problem) -> Contender[torch.Tensor]:
    wrapper = import_module("flashinfer").mla.BatchMLAPagedAttentionWrapper(
        _workspace(problem), backend="fa3"
    )
    pool, table = _latent_pages(problem)
    counts = [-(-length // LATENT_PAGE_TOKENS) for length in problem.kv_lens]
    key_size, value_size = LATENT_SIZES
    wrapper.plan(
        qo_indptr=_ints(problem.q_starts, problem),
        kv_indptr=_ints([0, *accumulate(counts)], problem),
        kv_indices=torch.cat([row[:count] for row, count in zip(table, counts, strict=True)]),
        kv_len_arr=_ints(problem.kv_lens, problem),
        num_heads=problem.q.shape[1],
        head_dim_ckv=value_size,
        head_dim_kpe=key_size - value_size,
        page_size=LATENT_PAGE_TOKENS,
        causal=problem.causal,
        sm_scale=key_size**-0.5,
        q_data_type=problem.q.dtype,
        kv_data_type=problem.q.dtype,
    )
    inputs = *_split_latent(problem.q), *_split_latent(pool[:, :, 0])
    return Contender(lambda: wrapper.run(*inputs))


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


def _latent_pages(problem: Problem) -> tuple[torch.Tensor, torch.Tensor]:
    """The keys as [pages, tokens, 1, size] in order, and a table of [sequences, pages]."""
    padded = pad_sequence(list(problem.k.split_with_sizes(problem.kv_lens)), batch_first=True)
    padded = torch.nn.functional.pad(padded, (0, 0, 0, 0, 0, -padded.shape[1] % LATENT_PAGE_TOKENS))
    pool = padded.view(-1, LATENT_PAGE_TOKENS, *problem.k.shape[1:])
    table = torch.arange(len(pool), dtype=torch.int32, device=pool.device)
    return pool, table.view(len(padded), -1)


def _split_latent(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The part that is also the value, and the rotary rest."""
    value_size = LATENT_SIZES[1]
    return tensor[..., :value_size].contiguous(), tensor[..., value_size:].contiguous()


def _ints(values: list[int], problem: Problem) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.int32, device=problem.q.device)


def _workspace(problem: Problem) -> torch.Tensor:
    return torch.zeros(FLASHINFER_WORKSPACE_BYTES, dtype=torch.uint8, device=problem.q.device)
