"""What the machine under a serving benchmark is, and how fast it can feed its GPU."""

import os
import statistics

import torch

COPY_BYTES = 1 << 30
COPIES = 11


def describe(device: torch.device) -> str:
    gpu = f"{torch.cuda.get_device_name(device)}, " if device.type == "cuda" else ""
    return f"{gpu}{len(os.sched_getaffinity(0))} cores, PyTorch {torch.__version__}"


def pinned_copy_rate(device: torch.device) -> float:
    """Bytes in a second between pinned memory and a GPU, in the faster direction."""
    host = torch.zeros(COPY_BYTES, dtype=torch.uint8, pin_memory=True)
    there = host.to(device)

    def seconds(target: torch.Tensor, source: torch.Tensor) -> float:
        start, end = (torch.Event(device, enable_timing=True) for _ in range(2))
        start.record()
        target.copy_(source, non_blocking=True)
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3

    with torch.cuda.device(device):
        return COPY_BYTES / min(
            statistics.median(seconds(*way) for _ in range(COPIES))
            for way in ((there, host), (host, there))
        )
