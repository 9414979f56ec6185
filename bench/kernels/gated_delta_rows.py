"""Turns a gated delta row of workloads.json into inputs, contenders and a check."""

import random
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from gated_delta_peers import peers
from gated_delta_problem import GatedDelta, OutAndState, PackedDelta, delta_launches
from library import Kernels, Launches
from row import DTYPES, OURS, TOLERANCES, Row, relative_error
from timing import Contender
from torch.nn.functional import logsigmoid, normalize

CHECKED_SAMPLES = 16
CHECKED_COLUMNS = 8


class GatedDeltaRow(Row[OutAndState]):
    def __init__(self, row: dict[str, Any], kernels: Kernels) -> None:
        dtype, lens, size = DTYPES[row["dtype"]], row["lens"], row["head_dim"]
        tokens, heads = sum(lens), row["v_heads"]
        value_size = row.get("value_dim", size)
        channels = [size] if row.get("per_channel") else []
        self.tolerance = 2 * TOLERANCES[dtype]
        self._scratch_bytes = 0

        def normal(*shape: int) -> torch.Tensor:
            return torch.randn(shape, device=kernels.device)

        self._problem = GatedDelta(
            q=normalize(normal(tokens, row["qk_heads"], size), dim=-1).to(dtype),
            k=normalize(normal(tokens, row["qk_heads"], size), dim=-1).to(dtype),
            v=normal(tokens, heads, value_size).to(dtype),
            g=logsigmoid(normal(tokens, heads, *channels)) / 16,
            beta=normal(tokens, heads).sigmoid(),
            lens=lens,
            # About the size that a state reaches under these gates.
            initial_state=normal(len(lens), heads, size, value_size) / 8
            if "initial_state" in row
            else None,
        )
        width = min(value_size, CHECKED_COLUMNS)
        # Each is a few columns of one head, through the whole of a sequence.
        self._samples = [
            (random.randrange(len(lens)), random.randrange(heads), range(first, first + width))
            for first in random.choices(range(value_size - width + 1), k=CHECKED_SAMPLES)
        ]
        host = PackedDelta(self._problem, torch.device("cpu"))
        with ThreadPoolExecutor() as pool:
            outs, states = zip(*pool.map(lambda x: host.reference(*x), self._samples), strict=True)
        self._expected = torch.cat(outs), torch.cat(states)

    def launches(self, kernels: Kernels) -> Launches[OutAndState]:
        launches = delta_launches(self._problem, kernels)
        self._scratch_bytes = launches.workspace.nbytes
        return launches

    def peers(self) -> dict[str, Callable[[], Contender[OutAndState]]]:
        return peers(self._problem) if self._problem.q.is_cuda else {}

    def error(self, out: OutAndState) -> float:
        """The larger of the output's and the state's."""
        if not all(tensor.isfinite().all() for tensor in out):
            return torch.nan
        return max(self._errors(out))

    def flops(self) -> float:
        """Token by token: a decay, and three multiply-adds, for each element of the state."""
        return 7.0 * self._problem.v.numel() * self._problem.k.shape[2]

    def bytes(self) -> int:
        """Every input read, and the output and final states written."""
        problem = self._problem
        states = torch.Size(problem.state_shape).numel() * torch.float32.itemsize
        passes = 1 if problem.initial_state is None else 2
        gates = sum(gate.nbytes for gate in (problem.g, problem.beta) if gate is not None)
        return self._input_bytes() + gates + problem.v.nbytes + passes * states

    def remarks(self, outs: Mapping[str, OutAndState]) -> dict[str, float | str]:
        remarks: dict[str, float | str] = {}
        remarks["error of out"], remarks["error of state"] = self._errors(outs[OURS])
        remarks["scratch over q, k and v"] = self._scratch_bytes / self._input_bytes()
        for peer in sorted(outs.keys() - {OURS}):
            for name, ours, theirs in zip(("out", "state"), outs[OURS], outs[peer], strict=True):
                remarks[f"whole {name} against {peer}"] = relative_error(ours, theirs.float())
        return remarks

    def _input_bytes(self) -> int:
        return self._problem.q.nbytes + self._problem.k.nbytes + self._problem.v.nbytes

    def _errors(self, result: OutAndState) -> tuple[float, float]:
        starts = self._problem.starts
        outs, states = [], []
        for sequence, head, columns in self._samples:
            outs.append(result[0][starts[sequence] : starts[sequence + 1], head][:, columns])
            states.append(result[1][sequence, head][:, columns])
        return (
            relative_error(torch.cat(outs).cpu(), self._expected[0]),
            relative_error(torch.cat(states).cpu(), self._expected[1]),
        )
