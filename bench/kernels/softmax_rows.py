"""Turns a softmax row of workloads.json into inputs, contenders and a check."""

import math
from collections.abc import Callable
from typing import Any

import torch
from library import Kernels, Launches
from row import DTYPES, TOLERANCES, Row
from softmax_peers import peers
from softmax_problem import Softmax, launches, reference
from timing import Contender

CHECKED_LINES = 128
# Long lines are checked in smaller numbers.
CHECKED_ELEMENTS = 1 << 19


def make_softmax(row: dict[str, Any], device: torch.device) -> Softmax:
    def normal(spec: dict[str, Any]) -> torch.Tensor:
        shape = [1, 1, 1, *spec["shape"]][-4:]
        return torch.randn(shape, dtype=DTYPES[spec["dtype"]], device=device)

    mask = row.get("mask")
    if mask is not None and mask["fill"] != "standard normal":
        raise ValueError(f"unknown mask fill {mask['fill']!r}")
    return Softmax(normal(row), None if mask is None else normal(mask), row.get("scale", 1.0))


class SoftmaxRow(Row[torch.Tensor]):
    def __init__(self, row: dict[str, Any], kernels: Kernels) -> None:
        self._softmax = make_softmax(row, kernels.device)
        x, mask = self._softmax.x, self._softmax.mask
        self.tolerance = TOLERANCES[x.dtype]

        lines = math.prod(x.shape[:3])
        count = min(CHECKED_LINES, CHECKED_ELEMENTS // x.shape[3])
        chosen = torch.cat([torch.tensor([0, lines - 1]), torch.randint(lines, (count,))])
        self._lines = torch.unravel_index(chosen, x.shape[:3])
        sample = Softmax(
            self._sample(x), None if mask is None else self._sample(mask), self._softmax.scale
        )
        self._expected = reference(sample)

    def launches(self, kernels: Kernels) -> Launches[torch.Tensor]:
        return launches(self._softmax, kernels)

    def peers(self) -> dict[str, Callable[[], Contender[torch.Tensor]]]:
        return peers(self._softmax)

    def error(self, out: torch.Tensor) -> float:
        """That of the sampled lines, or if it is larger, how far any line's sum is from 1."""
        worst_sum = (out.sum(-1, dtype=torch.float32) - 1).abs().max().cpu()
        limits = torch.finfo(out.dtype)
        underflow = limits.smallest_normal * limits.eps / 2
        difference = ((self._sample(out) - self._expected).abs() - underflow).clamp(min=0)
        return float(torch.maximum(difference.norm() / self._expected.norm(), worst_sum))

    def flops(self) -> float:
        """A maximum, a difference, an exp, a sum and a product for each element."""
        return 5.0 * self._softmax.x.numel()

    def bytes(self) -> int:
        """x and the mask read once, and the output written."""
        mask = self._softmax.mask
        return 2 * self._softmax.x.nbytes + (0 if mask is None else mask.nbytes)

    def _sample(self, tensor: torch.Tensor) -> torch.Tensor:
        """The checked lines, as one head in host memory."""
        at = tuple(index % tensor.shape[axis] for axis, index in enumerate(self._lines))
        return tensor[at].cpu()[None, None]
