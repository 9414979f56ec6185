"""A softmax as PyTorch tensors, and the kernels' description of the same memory."""

from dataclasses import dataclass
from typing import Any

import torch
from library import Kernels, Launches, native, pack_bits


@dataclass(frozen=True)
class Softmax:
    """x and the mask are [batch, heads, rows, columns], with any strides."""

    x: torch.Tensor
    mask: torch.Tensor | None = None
    scale: float = 1.0
    max_bias: float = 0.0
    sinks: torch.Tensor | None = None
    axis: int = 3


def launches(softmax: Softmax, kernels: Kernels) -> Launches[torch.Tensor]:
    out = torch.full_like(softmax.x, torch.nan)
    return Launches(_describe(softmax, out), out, kernels)


def reference(softmax: Softmax) -> torch.Tensor:
    """In float64, from tensors in host memory."""
    out = torch.empty(softmax.x.movedim(softmax.axis, -1).shape, dtype=torch.float64)
    _describe(softmax, softmax.x).reference(out)
    return out.movedim(-1, softmax.axis)


def _describe(softmax: Softmax, out: torch.Tensor) -> Any:
    mask = None if softmax.mask is None else (pack_bits(softmax.mask), softmax.mask.shape[3])
    return native.Softmax(vars(softmax) | {"out": out, "mask": mask})
