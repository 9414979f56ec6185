"""flash-linear-attention's gated delta kernels, which the package fla-core holds."""

import importlib
import importlib.util

import torch
from gated_delta_problem import GatedDelta, OutAndState
from timing import Contender

FLA = "fla"


def has_fla() -> bool:
    return importlib.util.find_spec("fla") is not None


def fla(problem: GatedDelta) -> Contender[OutAndState]:
    """For a problem with both gates and no other option but an initial state."""
    ops = importlib.import_module("fla.ops.gated_delta_rule")
    decode = max(problem.lens) == 1
    kernel = ops.fused_recurrent_gated_delta_rule if decode else ops.chunk_gated_delta_rule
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
