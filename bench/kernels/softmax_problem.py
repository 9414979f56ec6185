"""A softmax as PyTorch tensors, and the kernels' description of the same memory."""

from dataclasses import dataclass

import numpy as np
import torch
from library import Kernels
from structures import DTYPE_CODES, Mask, SoftmaxProblem


@dataclass(frozen=True)
class Softmax:
    """x and the mask are [batch, heads, rows, columns], with any strides."""

    x: torch.Tensor
    mask: torch.Tensor | None = None
    scale: float = 1.0
    max_bias: float = 0.0
    sinks: torch.Tensor | None = None
    axis: int = 3


class SoftmaxLaunch:
    """Calling it runs the kernel and returns the output."""

    def __init__(self, softmax: Softmax, kernels: Kernels) -> None:
        self._kernels = kernels
        # These keep alive what the problem points to.
        self._softmax = softmax
        self._bits: torch.Tensor | None = None
        x = softmax.x
        self._out = torch.full_like(x, torch.nan)
        self.problem = SoftmaxProblem(
            dtype=DTYPE_CODES[x.dtype],
            axis=softmax.axis,
            shape=tuple(x.shape),
            scale=softmax.scale,
            max_bias=softmax.max_bias,
            x=x.data_ptr(),
            x_strides=x.stride(),
            out=self._out.data_ptr(),
            out_strides=self._out.stride(),
            sinks=None if softmax.sinks is None else softmax.sinks.data_ptr(),
            mask=Mask(batches=1, heads=1) if softmax.mask is None else self._describe(softmax.mask),
        )
        self.strategy, scratch_bytes = kernels.plan_softmax(self.problem)
        self._scratch = torch.empty(scratch_bytes, dtype=torch.uint8, device=x.device)

    def __call__(self) -> torch.Tensor:
        self._kernels.run_softmax(self.problem, self._scratch)
        return self._out

    def _describe(self, mask: torch.Tensor) -> Mask:
        data = mask
        if mask.dtype == torch.bool:
            mask = mask.contiguous()
            bits = np.packbits(mask.cpu().numpy(), bitorder="little")
            data = self._bits = torch.from_numpy(bits).to(mask.device)
        strides = (mask.stride(axis) if mask.shape[axis] > 1 else 0 for axis in range(4))
        return Mask(data.data_ptr(), DTYPE_CODES[mask.dtype], *mask.shape[:2], *strides)


def reference(softmax: Softmax, kernels: Kernels) -> torch.Tensor:
    """In float64, from tensors in host memory."""
    launch = SoftmaxLaunch(softmax, kernels)
    return kernels.reference_softmax(launch.problem)
