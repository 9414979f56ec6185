"""Times several implementations of one computation against each other."""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch

GPU_ROUNDS = 30
CPU_ROUNDS = 11
# Several times any GPU's L2.
FLUSH_BYTES = 256 << 20
# Long enough for one library's CPU threads to stop spinning before the next one's start.
CPU_PAUSE_SECONDS = 0.05


@dataclass(frozen=True)
class Contender:
    run: Callable[[], torch.Tensor]
    # Brings the result to attnd's layout. It is not timed.
    arrange: Callable[[torch.Tensor], torch.Tensor] = lambda out: out


@dataclass(frozen=True)
class Timed:
    seconds: float
    # What the last timed run computed.
    out: torch.Tensor


def race(contenders: Mapping[str, Contender], device: torch.device) -> dict[str, Timed]:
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


class _GpuTimer:
    """Replays a CUDA graph, with L2 flushed first."""

    def __init__(self, run: Callable[[], torch.Tensor], flush: torch.Tensor) -> None:
        self._flush = flush
        self._events: list[list[torch.Event]] = []
        for _ in range(2):
            run()
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph):
            self.out = run()
        self.out.fill_(torch.nan)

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
    def __init__(self, run: Callable[[], torch.Tensor]) -> None:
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
