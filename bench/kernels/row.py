"""What the benchmark needs from a row of workloads.json, whatever its operation."""

from collections.abc import Callable, Mapping
from typing import Protocol

import torch
from library import Kernels, Launches
from timing import Contender, Out

OURS = "attnd"
DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
TOLERANCES = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 5e-3}


class Row(Protocol[Out]):
    """Random inputs on one device, the contenders that compute on them, and a check."""

    tolerance: float

    def launches(self, kernels: Kernels) -> Launches[Out]: ...

    def peers(self) -> dict[str, Callable[[], Contender[Out]]]:
        """Each as a function that sets it up."""

    def error(self, out: Out) -> float:
        """Relative to the reference, on a sample; NaN if any element is not finite."""

    def flops(self) -> float: ...

    def bytes(self) -> int:
        """What must be read and written."""

    def remarks(self, outs: Mapping[str, Out]) -> dict[str, float | str]:
        """What else is worth reporting, given each contender's result."""
        return {}


def relative_error(out: torch.Tensor, expected: torch.Tensor) -> float:
    return float((out.to(expected.dtype) - expected).norm() / expected.norm())
