"""A gated delta request as PyTorch tensors, and the same request laid out as the server does."""

from dataclasses import dataclass
from itertools import accumulate

import torch
from library import Kernels, Launches, aligned_view, arguments, native, pack_bits

# out as [tokens, heads, value size], and the states as [sequences, heads, key size, value size].
OutAndState = tuple[torch.Tensor, torch.Tensor]


@dataclass(frozen=True)
class GatedDelta:
    """q, k and v are [tokens, heads, size]; beta is [tokens, heads], and g may add [key size]."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    g: torch.Tensor | None
    beta: torch.Tensor | None
    lens: list[int]
    initial_state: torch.Tensor | None = None
    scale: float | None = None
    l2norm: bool = False
    token_mask: torch.Tensor | None = None
    delta: bool = True

    @property
    def starts(self) -> list[int]:
        return [0, *accumulate(self.lens)]

    @property
    def state_shape(self) -> tuple[int, int, int, int]:
        heads = max(self.k.shape[1], self.v.shape[1])
        return len(self.lens), heads, self.k.shape[2], self.v.shape[2]


class PackedDelta:
    """A request and its results in the memory of one device."""

    def __init__(self, problem: GatedDelta, device: torch.device) -> None:
        given = arguments(problem, device)
        q = given["q"]
        self._lens = problem.lens
        self.states = q.new_empty(problem.state_shape, dtype=torch.float32)
        _, state_heads, _, value_size = problem.state_shape
        self.out = aligned_view(q.new_empty(len(q), max(q.shape[1], state_heads), value_size))
        if problem.token_mask is not None:
            given["token_mask"] = pack_bits(given["token_mask"])
        self.native = native.GatedDelta(given | {"out": self.out, "states": self.states})

    def reference(self, sequence: int, head: int, columns: range) -> OutAndState:
        """Some columns of one output head's out and state in float64, if the device is the CPU."""
        out = torch.empty(self._lens[sequence], len(columns), dtype=torch.float64)
        state = torch.empty(self.states.shape[2], len(columns), dtype=torch.float64)
        self.native.reference(sequence, head, columns.start, len(columns), out, state)
        return out, state


def delta_launches(problem: GatedDelta, kernels: Kernels) -> Launches[OutAndState]:
    packed = PackedDelta(problem, kernels.device)
    results = packed.out.fill_(torch.nan), packed.states.fill_(torch.nan)
    return Launches(packed.native, results, kernels)
