"""PyTorch's ways to compute a softmax along the last axis, with a scale and a float mask."""

from collections.abc import Callable
from typing import Any

import torch
from softmax_problem import Softmax
from timing import Contender


def peers(softmax: Softmax) -> dict[str, Callable[[], Contender[torch.Tensor]]]:
    found = {"eager": lambda: eager(softmax)}
    if softmax.x.is_cuda:
        found["torch.compile"] = lambda: compiled(softmax)
    return found


def eager(softmax: Softmax) -> Contender[torch.Tensor]:
    """In as few operations as there can be, and like ours into memory that it already has."""
    x, mask, scale = softmax.x, softmax.mask, softmax.scale
    out = torch.empty_like(x)
    scores = x if mask is None and scale == 1 else torch.empty_like(x)

    def run() -> torch.Tensor:
        if mask is not None:
            torch.add(mask, x, alpha=scale, out=scores)
        elif scale != 1:
            torch.mul(x, scale, out=scores)
        return torch.softmax(scores, -1, out=out)

    return Contender(run)


def compiled(softmax: Softmax) -> Contender[torch.Tensor]:
    """Compiled for this one shape."""
    # A function that has been compiled for too many shapes would run eagerly. Starting afresh
    # avoids that, and fullgraph makes it an error.
    torch.compiler.reset()
    # Tuning is never taken from the cache, which processes that shared the GPU may have filled.
    options: dict[str, Any] = {"autotune_local_cache": False, "compile_threads": 1}
    function = torch.compile(_formula, dynamic=False, fullgraph=True, options=options)
    return Contender(lambda: function(softmax.x, softmax.mask, softmax.scale))


def _formula(x: torch.Tensor, mask: torch.Tensor | None, scale: float) -> torch.Tensor:
    scores = x if scale == 1 else x * scale
    return torch.softmax(scores if mask is None else scores + mask, -1).to(x.dtype)
