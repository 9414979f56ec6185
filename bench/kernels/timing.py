"""Times several implementations of one computation against each other."""

import functools
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch

GPU_ROUNDS = 30
CPU_ROUNDS = 11
# Several times any GPU's L2.
FLUSH_BYTES = 256 << 20
# For one library's CPU threads to stop spinning before the next one's start. LLVM's OpenMP, which
# some builds of PyTorch use, spins for 0.2 s.
CPU_PAUSE_SECONDS = 0.3
# Far more than any cache, so that its start and end are a small part of a copy's time.
COPY_BYTES = 1 << 30
PRODUCT_SIDE = 8192

# A tensor, or a tuple of them.
Out = TypeVar("Out")


@dataclass(frozen=True)
class Contender(Generic[Out]):
    run: Callable[[], Out]
    # Brings the result to attnd's layout. It is not timed.
    arrange: Callable[[Out], Out] = lambda out: out


@dataclass(frozen=True)
class Timed(Generic[Out]):
    seconds: float
    # What the last timed run computed.
    out: Out


def race(contenders: Mapping[str, Contender[Out]], device: torch.device) -> dict[str, Timed[Out]]:
    """Median times. Contenders take turns, so that a drifting clock speed affects all alike."""
    on_gpu = device.type == "cuda"
    flush = torch.empty(FLUSH_BYTES, dtype=torch.uint8, device=device) if on_gpu else None
    timers = {
        name: _CpuTimer(contender.run) if flush is None else _GpuTimer(contender.run, flush)
        for name, contender in contenders.items()
    }
    for _ in range(GPU_ROUNDS if on_gpu else CPU_ROUNDS):
        for timer in timers.values():
            timer.measure()
    return {
        name: Timed(statistics.median(timer.seconds()), contenders[name].arrange(timer.out))
        for name, timer in timers.items()
    }


@functools.cache
def copy_rate(device: torch.device) -> float:
    """Bytes read plus written in a second, by the faster of a copy and an elementwise kernel."""
    source = torch.rand(COPY_BYTES // 4, device=device)
    target = torch.empty_like(source)
    ways = {
        "copy": Contender(lambda: target.copy_(source)),
        "kernel": Contender(lambda: torch.neg(source, out=target)),
    }
    return 2 * COPY_BYTES / min(timed.seconds for timed in race(ways, device).values())


@functools.cache
def product_rate(device: torch.device) -> float:
    """Operations in a second, in a large product of bfloat16 matrices."""
    a, b = torch.randn(2, PRODUCT_SIDE, PRODUCT_SIDE, dtype=torch.bfloat16, device=device)
    return (
        2 * PRODUCT_SIDE**3 / race({"product": Contender(lambda: a @ b)}, device)["product"].seconds
    )


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        hardware = f"{torch.cuda.get_device_name()}, cuDNN {torch.backends.cudnn.version()}"  # type: ignore[no-untyped-call]
    else:
        hardware = (
            f"{torch.get_num_threads()} CPU threads, {torch.backends.cpu.get_cpu_capability()}"
        )
    return f"{hardware}, PyTorch {torch.__version__}"


class _GpuTimer:
    """Replays a CUDA graph, with L2 flushed first."""

    def __init__(self, run: Callable[[], Any], flush: torch.Tensor) -> None:
        self._flush = flush
        self._events: list[list[torch.Event]] = []
        for _ in range(2):
            run()
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph):
            self.out = run()
        for tensor in self.out if isinstance(self.out, tuple) else [self.out]:
            tensor.fill_(torch.nan)

    def measure(self) -> None:
        events = [torch.Event("cuda", enable_timing=True) for _ in range(2)]
        self._flush.zero_()
        events[0].record()
        self._graph.replay()
        events[1].record()
        self._events.append(events)

    def seconds(self) -> list[float]:
        torch.cuda.synchronize()
        return [start.elapsed_time(end) / 1e3 for start, end in self._events]


class _CpuTimer:
    def __init__(self, run: Callable[[], Any]) -> None:
        self._run = run
        self._seconds: list[float] = []
        self.out = run()

    def measure(self) -> None:
        time.sleep(CPU_PAUSE_SECONDS)
        start = time.perf_counter()
        self.out = self._run()
        self._seconds.append(time.perf_counter() - start)

    def seconds(self) -> list[float]:
        return self._seconds
