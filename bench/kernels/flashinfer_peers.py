"""FlashInfer's attention kernels, each set up to compute a Problem.

Plans are made ahead and not timed, like ours. The package is imported on use, as it may be missing.
"""

from importlib import import_module
from itertools import accumulate, chain, pairwise
from typing import Any

import torch
from attention_problem import Problem
from peer_inputs import LATENT_SIZES, PAGE_TOKENS, ints, pages, split_latent, starts
from timing import Contender

# For the partial results of split keys.
WORKSPACE_BYTES = 2 << 30


def ragged(backend: str, problem: Problem) -> Contender[torch.Tensor]:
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


def cascade(backend: str, problem: Problem) -> Contender[torch.Tensor]:
    """Attends to the shared keys with all queries and to each sequence's own, and merges the two.

    These are the launches of its MultiLevelCascadeAttentionWrapper, which has no choice of backend.
    """
    module = import_module("flashinfer")
    q, shared, workspace = problem.q, problem.shared_keys, _workspace(problem)
    # With a token to a page, the pool is k and v as they are.
    pool = problem.k[:, None], problem.v[:, None]

    def level(q_starts: list[int], keys: list[range], *, causal: bool) -> Any:
        wrapper = module.BatchPrefillWithPagedKVCacheWrapper(workspace, "NHD", backend=backend)
        tables = q_starts, [0, *accumulate(map(len, keys))], list(chain(*keys)), [1] * len(keys)
        wrapper.plan(
            *(ints(table, problem) for table in tables),
            num_qo_heads=q.shape[1],
            num_kv_heads=problem.k.shape[1],
            head_dim_qk=q.shape[2],
            page_size=1,
            causal=causal,
            q_data_type=q.dtype,
        )
        return wrapper

    own_keys = [range(start + shared, end) for start, end in pairwise(problem.kv_starts)]
    own = level(problem.q_starts, own_keys, causal=problem.causal)
    prefix = level([0, len(q)], [range(shared)], causal=False)

    def run() -> Any:
        out, lse = own.run(q, pool, return_lse=True)
        module.merge_state_in_place(out, lse, *prefix.run(q, pool, return_lse=True))
        return out

    return Contender(run)


def latent(problem: Problem) -> Contender[torch.Tensor]:
    wrapper = import_module("flashinfer").mla.BatchMLAPagedAttentionWrapper(
        _workspace(problem), backend="fa3"
    )
    pool, table = pages(problem.k, problem.kv_lens)
    counts = [-(-length // PAGE_TOKENS) for length in problem.kv_lens]
    key_size, value_size = LATENT_SIZES
    wrapper.plan(
        qo_indptr=ints(problem.q_starts, problem),
        kv_indptr=ints([0, *accumulate(counts)], problem),
        kv_indices=torch.cat([row[:count] for row, count in zip(table, counts, strict=True)]),
        kv_len_arr=ints(problem.kv_lens, problem),
        num_heads=problem.q.shape[1],
        head_dim_ckv=value_size,
        head_dim_kpe=key_size - value_size,
        page_size=PAGE_TOKENS,
        causal=problem.causal,
        sm_scale=key_size**-0.5,
        q_data_type=problem.q.dtype,
        kv_data_type=problem.q.dtype,
    )
    inputs = *split_latent(problem.q), *split_latent(pool[:, :, 0])
    return Contender(lambda: wrapper.run(*inputs))


def fp8_decode(problem: Problem) -> Contender[torch.Tensor]:
    q, (pool, table) = problem.q, _fp8_pages(problem)
    wrapper = import_module("flashinfer").BatchDecodeWithPagedKVCacheWrapper(
        _workspace(problem), "HND", use_tensor_cores=True, backend="fa2"
    )
    wrapper.plan(
        ints(list(range(0, table.numel() + 1, table.shape[1])), problem),
        table.flatten(),
        ints([(length - 1) % PAGE_TOKENS + 1 for length in problem.kv_lens], problem),
        q.shape[1],
        problem.k.shape[1],
        q.shape[2],
        PAGE_TOKENS,
        q_data_type=q.dtype,
        kv_data_type=pool.dtype,
    )
    return Contender(lambda: wrapper.run(q, pool))


def fp8_xqa(problem: Problem) -> Contender[torch.Tensor]:
    """TensorRT-LLM's decode kernel, which FlashInfer carries."""
    decode = import_module("flashinfer.decode").xqa_batch_decode_with_kv_cache
    q, (pool, table) = problem.q, _fp8_pages(problem)
    inputs = q, pool, _workspace(problem), table, ints(problem.kv_lens, problem)
    scale = q.shape[2] ** -0.5
    return Contender(lambda: decode(*inputs, max(problem.kv_lens), scale, kv_layout="HND"))


def _fp8_pages(problem: Problem) -> tuple[torch.Tensor, torch.Tensor]:
    """A pool of [pages, k and v, heads, tokens, size], and its table."""
    pool, table = pages(torch.stack([problem.k, problem.v], 1), problem.kv_lens)
    return pool.permute(0, 2, 3, 1, 4).contiguous().to(torch.float8_e4m3fn), table


def _workspace(problem: Problem) -> torch.Tensor:
    return torch.zeros(WORKSPACE_BYTES, dtype=torch.uint8, device=problem.q.device)
