"""The gated delta kernels of flash-linear-attention and FlashInfer.

They are set up for a problem with both gates and no other option but an initial state.
"""

from collections.abc import Callable
from functools import partial
from importlib import import_module

import torch
from gated_delta_problem import GatedDelta, OutAndState
from timing import Contender

# Past one chunk of tokens, going token by token is never the faster way.
LONGEST_RECURRENT = 64
FLASHINFER_HEAD = 128


def peers(problem: GatedDelta) -> dict[str, Callable[[], Contender[OutAndState]]]:
    """The peers that can compute `problem`, each as a function that sets it up."""
    found: dict[str, Callable[[], Contender[OutAndState]]] = {}
    if max(problem.lens) > 1:
        found["fla-chunk"] = partial(_fla, "chunk", problem)
    if max(problem.lens) <= LONGEST_RECURRENT:
        found["fla-recurrent"] = partial(_fla, "fused_recurrent", problem)
    sizes = {problem.k.shape[2], problem.v.shape[2]}
    if sizes == {FLASHINFER_HEAD} and problem.q.dtype.itemsize == 2:
        if not _per_channel(problem):
            found["FlashInfer-gdn"] = partial(_flashinfer, problem)
        elif len(set(problem.lens)) == 1 and problem.q.dtype == torch.bfloat16:
            found["FlashInfer-kda"] = partial(_flashinfer_kda, problem)
    return found


def _per_channel(problem: GatedDelta) -> bool:
    return problem.g is not None and problem.g.ndim == 3


def _fla(form: str, problem: GatedDelta) -> Contender[OutAndState]:
    rule = "kda" if _per_channel(problem) else "gated_delta_rule"
    kernel = getattr(import_module(f"fla.ops.{rule}"), f"{form}_{rule}")
    even = len(set(problem.lens)) == 1
    tensors = {
        name: getattr(problem, name).unflatten(0, (len(problem.lens) if even else 1, -1))
        for name in ("q", "k", "v", "g", "beta")
    }
    # It finds its chunks on the host, and remembers them for as long as this is the same tensor.
    # So after the warm-up that is neither timed nor in the way of capturing a graph.
    starts = None if even else torch.tensor(problem.starts, device=problem.q.device)

    def run() -> OutAndState:
        out, states = kernel(
            **tensors,
            initial_state=problem.initial_state,
            output_final_state=True,
            cu_seqlens=starts,
        )
        return out.flatten(0, 1), states

    return Contender(run)


def _flashinfer(problem: GatedDelta) -> Contender[OutAndState]:
    """It takes the decay and not its log, and keeps states transposed. Neither change is timed."""
    kernel = import_module("flashinfer.gdn_prefill").chunk_gated_delta_rule
    decay = None if problem.g is None else problem.g.exp()
    initial = None if problem.initial_state is None else problem.initial_state.mT.contiguous()
    starts = torch.tensor(problem.starts, device=problem.q.device)

    def run() -> OutAndState:
        out, states = kernel(
            problem.q,
            problem.k,
            problem.v,
            decay,
            problem.beta,
            initial_state=initial,
            output_final_state=True,
            cu_seqlens=starts,
            max_seqlen=max(problem.lens),
        )
        return out, states

    return Contender(run, lambda result: (result[0], result[1].mT))


def _flashinfer_kda(problem: GatedDelta) -> Contender[OutAndState]:
    """It takes gates in bfloat16, and writes its transposed states over `initial_state`."""
    kernel = import_module("flashinfer.kda").recurrent_kda
    sequences = len(problem.lens)
    tensors = {
        name: getattr(problem, name).unflatten(0, (sequences, -1)).bfloat16()
        for name in ("q", "k", "v", "g", "beta")
    }
    if problem.initial_state is not None:
        source = problem.initial_state.mT.contiguous()
        tensors |= {
            "initial_state": torch.empty_like(source),
            "initial_state_source": source,
            "initial_state_indices": torch.arange(sequences, device=source.device).int(),
        }

    def run() -> OutAndState:
        out, states = kernel(**tensors, output_final_state=True, use_qk_l2norm_in_kernel=False)
        return out.flatten(0, 1), states

    return Contender(run, lambda result: (result[0], result[1].mT))
