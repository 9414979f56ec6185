"""Which peers can compute an attention Problem, and those of them that come with PyTorch.

Every peer reads contiguous keys, which is its best case, even where attnd reads shuffled pages.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import flash_peers
import torch
from attention_problem import Problem
from library import align_rows
from timing import Contender
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

# Of any peer but those for latent attention.
LARGEST_HEAD = 256
# Key and value sizes.
DEEPSEEK_SIZES = 192, 128
FLASHINFER_SIZES = {(64, 64), (128, 128), (256, 256), DEEPSEEK_SIZES}

SetUp = Callable[[Problem], Contender[torch.Tensor]]


def peers(problem: Problem) -> dict[str, Callable[[], Contender[torch.Tensor]]]:
    """The peers that can compute `problem`, each as a function that sets it up."""
    return {name: partial(set_up, problem) for name, able, set_up in _candidates(problem) if able}


def _candidates(problem: Problem) -> list[tuple[str, bool, SetUp]]:
    mask, dtype = problem.mask, problem.q.dtype
    sizes = problem.k.shape[2], problem.v.shape[2]
    windowed = problem.window != (None, None)
    plain = not windowed and not problem.softcap
    # PyTorch's causal queries are the first positions, and ours the last.
    sdpa = problem.even and plain and (not problem.causal or problem.q_lens == problem.kv_lens)
    if problem.q.device.type == "cpu":
        return [("PyTorch", sdpa, partial(_sdpa, SDPBackend.FLASH_ATTENTION))]
    if dtype == torch.float32:
        ungrouped = problem.q.shape[1] == problem.k.shape[1]
        return [("Efficient", sdpa and ungrouped, partial(_sdpa, SDPBackend.EFFICIENT_ATTENTION))]

    # The build of FlashAttention-3 on PyPI leaves out float16 and windows.
    fa3 = mask is None and dtype == torch.bfloat16 and not windowed
    if sizes[0] > LARGEST_HEAD:
        latent = problem.values_are_keys and sizes == flash_peers.LATENT_SIZES
        latent = latent and problem.k.shape[1] == 1 and mask is None and plain
        return [
            ("FA3", latent and fa3 and problem.even, flash_peers.fa3_latent),
            ("FlashMLA", latent and len(set(problem.q_lens)) == 1, flash_peers.flash_mla),
            ("FlashInfer-mla", latent, flash_peers.flashinfer_latent),
        ]
    flashinfer = sizes in FLASHINFER_SIZES
    shared_bits = mask is None or (mask.dtype == torch.bool and mask.shape[1] == 1)
    return [
        ("cuDNN-bhld", sdpa, partial(_sdpa, SDPBackend.CUDNN_ATTENTION)),
        ("cuDNN-blhd", sdpa, partial(_sdpa, SDPBackend.CUDNN_ATTENTION, heads_first=False)),
        ("Flex", problem.even and (mask is not None or not plain), _flex),
        ("FA2", mask is None and plain and sizes[0] == sizes[1], _fa2),
        ("FA3", fa3 and (sizes[0] == sizes[1] or sizes == DEEPSEEK_SIZES), flash_peers.fa3),
        ("FA4", mask is None, flash_peers.fa4),
        ("FlashInfer-fa2", flashinfer and shared_bits, partial(flash_peers.flashinfer, "fa2")),
        ("FlashInfer-fa3", flashinfer and mask is None, partial(flash_peers.flashinfer, "fa3")),
        ("FlashInfer-cascade", problem.shared_keys > 0, flash_peers.flashinfer_cascade),
    ]


def _batched(problem: Problem, *, heads_first: bool) -> list[torch.Tensor]:
    """q, k and v as [batch, heads, length, size], stored that way if `heads_first`."""
    views = [tensor.transpose(1, 2) for tensor in flash_peers.batches(problem)]
    return [view.contiguous() for view in views] if heads_first else views


def _packed(out: torch.Tensor) -> torch.Tensor:
    return out.transpose(1, 2).flatten(0, 1)


def _sdpa(
    backend: SDPBackend, problem: Problem, *, heads_first: bool = True
) -> Contender[torch.Tensor]:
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


def _fa2(problem: Problem) -> Contender[torch.Tensor]:
    """Through the operator, whose causal queries are the last positions."""
    if problem.even:
        inputs = [*flash_peers.batches(problem), None, None]
    else:
        inputs = [problem.q, problem.k, problem.v, *flash_peers.starts(problem)]
    longest = max(problem.q_lens), max(problem.kv_lens)

    def run() -> torch.Tensor:
        out: torch.Tensor = torch.ops.aten._flash_attention_forward(
            *inputs, *longest, dropout_p=0.0, is_causal=problem.causal, return_debug_mask=False
        )[0]
        return out

    return Contender(run, flash_peers.tokens_first)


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
