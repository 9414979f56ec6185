"""Checks an attention output on a sample of its rows."""

import random

import torch
from attention_problem import Problem

# Each is one key/value head of one sequence, with this many of the rows that read it.
SAMPLES = 16
ROWS_OF_SAMPLE = 32


class SampledCheck:
    """For the options that rows of workloads.json have.

    The rows are computed in float64 where the inputs are. Copying long keys to the host for the C++
    reference would take far longer than timing them.
    """

    def __init__(self, problem: Problem) -> None:
        sequences = range(len(problem.q_lens))
        longest = [lens.index(max(lens)) for lens in (problem.q_lens, problem.kv_lens)]
        chosen = [*longest, sequences[-1], *random.choices(sequences, k=SAMPLES - 3)]
        samples = [_sample(problem, sequence) for sequence in chosen]
        self.tokens, self.heads, self.expected = map(torch.cat, zip(*samples, strict=True))

    def error(self, out: torch.Tensor) -> float:
        """The root mean square of the rows' relative errors; NaN if any element is not finite.

        Each row has the same weight, though one that averages many values is far smaller than one
        that averages few.
        """
        if not out.isfinite().all():
            return torch.nan
        errors = (out[self.tokens, self.heads] - self.expected).norm(dim=1)
        return float((errors / self.expected.norm(dim=1)).square().mean().sqrt())


def _sample(problem: Problem, sequence: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The tokens and heads of some rows, the last query among them, and their outputs."""
    q, k, v, mask = problem.q, problem.k, problem.v, problem.mask
    q_len, kv_len = problem.q_lens[sequence], problem.kv_lens[sequence]
    group, kv_head = q.shape[1] // k.shape[1], random.randrange(k.shape[1])
    queries = torch.randint(q_len, (ROWS_OF_SAMPLE,), device=q.device)
    queries[0] = q_len - 1
    heads = kv_head * group + torch.randint_like(queries, group)
    tokens = problem.q_starts[sequence] + queries
    keys = slice(*problem.kv_starts[sequence : sequence + 2])

    scores = q[tokens, heads].double() @ k[keys, kv_head].double().T * k.shape[2] ** -0.5
    if problem.softcap:
        scores = problem.softcap * torch.tanh(scores / problem.softcap)
    if mask is not None:
        rows = mask[sequence % len(mask), heads % mask.shape[1], queries]
        scores = scores.where(rows, -torch.inf) if mask.dtype == torch.bool else scores + rows
    behind = (queries + kv_len - q_len)[:, None] - torch.arange(kv_len, device=q.device)
    if problem.causal:
        scores = scores.where(behind >= 0, -torch.inf)
    if problem.window[0] is not None:
        scores = scores.where(behind <= problem.window[0], -torch.inf)
    return tokens, heads, scores.softmax(1) @ v[keys, kv_head].double()
