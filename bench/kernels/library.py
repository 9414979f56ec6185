"""Runs attnd's kernels on PyTorch tensors, through the module that bindings.cc makes."""

import statistics
import timeit
from functools import partial
from typing import Any, Generic

import attnd_bench  # type: ignore[import-not-found]
import numpy as np
import torch
from timing import Out

native: Any = attnd_bench

# Limits as the server's --sm80 has them, with the shared memory of sm_86 and sm_89.
SM80 = {"capability": 80, "shared_bytes": 99 << 10, "cluster_blocks": 1}
TIMED_PLANS = 5


class Kernels:
    """The kernels that a server would use on `device`."""

    def __init__(self, device: torch.device, **limits: int) -> None:
        """shared_bytes, cluster_blocks and capability make a GPU seem to have less than it has."""
        self.device = device
        self.native = native.Device(torch.get_num_threads())
        if device.type == "cuda":
            self.native.use_gpu(device.index or 0, **limits)


class Launches(Generic[Out]):
    """Every launch that a problem needs. Calling it runs them and returns `out`, their result."""

    def __init__(self, problem: object, out: Out, kernels: Kernels) -> None:
        self._out = out
        self._make_plan = partial(kernels.native.plan, problem)
        self._plan = self._make_plan()
        self.kernel: str = self._plan.kernels[0]
        self.workspace = torch.empty(
            self._plan.workspace_bytes, dtype=torch.uint8, device=kernels.device
        )
        # This also copies the plan's tables, which the server sends along with the inputs.
        self._plan.run(self.workspace, self._stream())

    def __call__(self) -> Out:
        self._plan.launch_again(self.workspace, self._stream())
        return self._out

    def planning_seconds(self) -> float:
        """What the host spends on a plan, which no launch's time includes."""
        return statistics.median(timeit.repeat(self._make_plan, number=1, repeat=TIMED_PLANS))

    def _stream(self) -> int:
        return torch.cuda.current_stream().cuda_stream if self.workspace.is_cuda else 0


def arguments(problem: object, device: torch.device) -> dict[str, Any]:
    """The fields of a problem that has q, k, v and a scale, as the module takes them."""
    given = {
        name: value.to(device).contiguous() if isinstance(value, torch.Tensor) else value
        for name, value in vars(problem).items()
    }
    if given["scale"] is None:
        given["scale"] = given["k"].shape[2] ** -0.5
    return given | {name: aligned_view(given[name]) for name in "qkv"}


def align_rows(tensor: torch.Tensor) -> torch.Tensor:
    """Dense, with the last axis padded with zeros as the kernels need."""
    spare = -tensor.shape[-1] % (native.ROW_ALIGNMENT // tensor.element_size())
    return (torch.nn.functional.pad(tensor, (0, spare)) if spare else tensor).contiguous()


def aligned_view(tensor: torch.Tensor) -> torch.Tensor:
    """The same values, in such memory."""
    return align_rows(tensor)[..., : tensor.shape[-1]]


def pack_bits(mask: torch.Tensor) -> torch.Tensor:
    """A bool tensor's last axis as bits, lowest first. Any other is left as it is."""
    if mask.dtype != torch.bool:
        return mask
    bits = np.packbits(mask.contiguous().cpu().numpy(), axis=-1, bitorder="little")
    return torch.from_numpy(bits).to(mask.device)
