"""Which peers can compute an attention Problem.

Every peer reads contiguous keys, which is its best case, even where attnd reads shuffled pages.
"""

from collections.abc import Callable
from functools import partial

import flash_peers
import flashinfer_peers
import pytorch_peers
import torch
from attention_problem import Problem
from peer_inputs import LATENT_SIZES
from timing import Contender
from torch.nn.attention import SDPBackend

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
        return [("PyTorch", sdpa, _sdpa(SDPBackend.FLASH_ATTENTION))]
    if dtype == torch.float32:
        ungrouped = problem.q.shape[1] == problem.k.shape[1]
        return [("Efficient", sdpa and ungrouped, _sdpa(SDPBackend.EFFICIENT_ATTENTION))]

    # The build of FlashAttention-3 on PyPI leaves out float16 and windows.
    fa3 = mask is None and dtype == torch.bfloat16 and not windowed
    if sizes[0] > LARGEST_HEAD:
        latent = problem.values_are_keys and sizes == LATENT_SIZES
        latent = latent and problem.k.shape[1] == 1 and mask is None and plain
        return [
            ("FA3", latent and fa3 and problem.even, flash_peers.fa3_latent),
            ("FlashMLA", latent and len(set(problem.q_lens)) == 1, flash_peers.flash_mla),
            ("FlashInfer-mla", latent, flashinfer_peers.latent),
        ]
    flashinfer = sizes in FLASHINFER_SIZES
    cascade = flashinfer and problem.shared_keys > 0 and mask is None and plain
    shared_bits = mask is None or (mask.dtype == torch.bool and mask.shape[1] == 1)
    return [
        ("cuDNN-bhld", sdpa, _sdpa(SDPBackend.CUDNN_ATTENTION)),
        ("cuDNN-blhd", sdpa, _sdpa(SDPBackend.CUDNN_ATTENTION, heads_first=False)),
        ("Flex", problem.even and (mask is not None or not plain), pytorch_peers.flex),
        ("FA2", mask is None and plain and sizes[0] == sizes[1], pytorch_peers.fa2),
        ("FA3", fa3 and (sizes[0] == sizes[1] or sizes == DEEPSEEK_SIZES), flash_peers.fa3),
        ("FA4", mask is None, flash_peers.fa4),
        ("FlashInfer-fa2", flashinfer and shared_bits, partial(flashinfer_peers.ragged, "fa2")),
        ("FlashInfer-fa3", flashinfer and mask is None, partial(flashinfer_peers.ragged, "fa3")),
        ("FlashInfer-cascade-fa2", cascade, partial(flashinfer_peers.cascade, "fa2")),
        ("FlashInfer-cascade-fa3", cascade, partial(flashinfer_peers.cascade, "fa3")),
    ]


def _sdpa(backend: SDPBackend, *, heads_first: bool = True) -> SetUp:
    return partial(pytorch_peers.sdpa, backend, heads_first=heads_first)
