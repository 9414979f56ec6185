"""A Problem's tensors in the layouts that attention peers take."""

import torch
from attention_problem import Problem
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

# Of DeepSeek's latent keys, and of the part of them that is also the value.
LATENT_SIZES = 576, 512
# The same as attnd's, and the only size that FlashMLA takes.
PAGE_TOKENS = 64


def ints(values: list[int], problem: Problem) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.int32, device=problem.q.device)


def starts(problem: Problem) -> list[torch.Tensor]:
    return [ints(problem.q_starts, problem), ints(problem.kv_starts, problem)]


def batches(problem: Problem) -> list[torch.Tensor]:
    """q, k and v of an even problem, as [batch, length, heads, size]."""
    tensors = problem.q, problem.k, problem.v
    return [torch.unflatten(tensor, 0, (len(problem.q_lens), -1)) for tensor in tensors]


def tokens_first(out: torch.Tensor) -> torch.Tensor:
    """Joins a batch axis, if there is one, with the tokens."""
    return out.flatten(0, -3)


def pages(tensor: torch.Tensor, lengths: list[int]) -> tuple[torch.Tensor, torch.Tensor]:
    """A pool of [pages, tokens, ...] in order, and a table of [sequences, pages]."""
    padded = pad_sequence(list(tensor.split_with_sizes(lengths)), batch_first=True)
    padded = pad(padded.flatten(2), (0, 0, 0, -padded.shape[1] % PAGE_TOKENS))
    pool = padded.view(-1, PAGE_TOKENS, *tensor.shape[1:])
    table = torch.arange(len(pool), dtype=torch.int32, device=pool.device)
    return pool, table.view(len(lengths), -1)


def split_latent(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The part that is also the value, and the rotary rest."""
    value_size = LATENT_SIZES[1]
    return tensor[..., :value_size].contiguous(), tensor[..., value_size:].contiguous()
