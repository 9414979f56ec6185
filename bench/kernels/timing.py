"""Times several implementations of one computation against each other."""

import functools
import math
import random
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch

GPU_ROUNDS = 5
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


@dataclass(frozen=True)
class Pace:
    # A GPU contender runs for this long at a turn. A CPU contender runs once.
    block_seconds: float = 0.1
    # By default GPU_ROUNDS or CPU_ROUNDS.
    rounds: int | None = None


FULL_PACE = Pace()
QUICK_PACE = Pace(block_seconds=0.01, rounds=2)


def race(
    contenders: Mapping[str, Contender[Out]], device: torch.device, pace: Pace = FULL_PACE
) -> dict[str, Timed[Out]]:
    """Median times, from rounds in which contenders take turns in a shuffled order.

    A GPU's clock follows its power, so whoever follows a frugal contender starts faster. Only the
    second half of a turn counts, by when the clock is the contender's own.
    """
    on_gpu = device.type == "cuda"
    flush = torch.empty(FLUSH_BYTES, dtype=torch.uint8, device=device) if on_gpu else None
    timers = {
        name: _CpuTimer(each.run) if flush is None else _GpuTimer(each.run, flush, pace)
        for name, each in contenders.items()
    }
    for _ in range(pace.rounds or (GPU_ROUNDS if on_gpu else CPU_ROUNDS)):
        for name in random.sample(list(timers), len(timers)):
            timers[name].take_turn()
    return {
        name: Timed(statistics.median(timer.seconds()), contenders[name].arrange(timer.out))
        for name, timer in timers.items()
    }


def rehearse(contender: Contender[Out], device: torch.device) -> None:
    """Raises whatever the contender would raise in a race."""
    contender.arrange(_capture(contender.run)[1] if device.type == "cuda" else contender.run())


@functools.cache
def copy_rate(device: torch.device) -> float:
    """Bytes read plus written in a second, by the faster of a copy and an elementwise kernel."""
    source = torch.rand(COPY_BYTES // 4, device=device)
    target = torch.empty_like(source)
    ways = {
        "copy": Contender(lambda: target.copy_(source)),
        "kernel": Contender(lambda: torch.neg(source, out=target)),
    }
    return 2 * COPY_BYTES / min(run.seconds for run in race(ways, device, QUICK_PACE).values())


@functools.cache
def product_rate(device: torch.device) -> float:
    """Operations in a second, in a large product of bfloat16 matrices."""
    a, b = torch.randn(2, PRODUCT_SIDE, PRODUCT_SIDE, dtype=torch.bfloat16, device=device)
    timed = race({"product": Contender(lambda: a @ b)}, device, QUICK_PACE)
    return 2 * PRODUCT_SIDE**3 / timed["product"].seconds


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        major, minor = divmod(torch.backends.cudnn.version() // 100, 100)  # type: ignore[no-untyped-call]
        hardware = f"{torch.cuda.get_device_name()}, cuDNN {major}.{minor}"
    else:
        hardware = (
            f"{torch.get_num_threads()} CPU threads, {torch.backends.cpu.get_cpu_capability()}"
        )
    return f"{hardware}, PyTorch {torch.__version__}"


def _capture(run: Callable[[], Out]) -> tuple[torch.cuda.CUDAGraph, Out]:
    # The first run compiles and plans, which a graph cannot hold.
    run()
    # Each graph has its own memory, which only this frees. torch.cuda.graph would call it every
    # time, and all later tensors would then wait for cudaMalloc.
    if torch.cuda.memory_reserved() > torch.cuda.get_device_properties().total_memory // 2:
        torch.cuda.empty_cache()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(_capture_stream()):
        graph.capture_begin()
        try:
            return graph, run()
        finally:
            graph.capture_end()


@functools.cache
def _capture_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()  # type: ignore[no-untyped-call]


class _GpuTimer:
    """Replays a CUDA graph, with L2 flushed before each replay."""

    def __init__(self, run: Callable[[], Any], flush: torch.Tensor, pace: Pace) -> None:
        self._flush = flush
        self._events: list[list[torch.Event]] = []
        self._graph, self.out = _capture(run)
        # A graph's first replay also uploads it.
        self._replay()
        self._half_block = math.ceil(pace.block_seconds / 2 / self._seconds_of_replay())
        for tensor in self.out if isinstance(self.out, tuple) else [self.out]:
            tensor.fill_(torch.nan)

    def take_turn(self) -> None:
        for _ in range(self._half_block):
            self._replay()
        for _ in range(self._half_block):
            self._flush.zero_()
            self._events.append(_events_around(self._graph.replay))

    def seconds(self) -> list[float]:
        torch.cuda.synchronize()
        return [start.elapsed_time(end) / 1e3 for start, end in self._events]

    def _replay(self) -> None:
        self._flush.zero_()
        self._graph.replay()

    def _seconds_of_replay(self) -> float:
        start, end = _events_around(self._replay)
        torch.cuda.synchronize()
        return start.elapsed_time(end) / 1e3


def _events_around(launch: Callable[[], None]) -> list[torch.Event]:
    events = [torch.Event("cuda", enable_timing=True) for _ in range(2)]
    events[0].record()
    launch()
    events[1].record()
    return events


class _CpuTimer:
    def __init__(self, run: Callable[[], Any]) -> None:
        self._run = run
        self._seconds: list[float] = []
        self.out = run()

    def take_turn(self) -> None:
        time.sleep(CPU_PAUSE_SECONDS)
        start = time.perf_counter()
        self.out = self._run()
        self._seconds.append(time.perf_counter() - start)

    def seconds(self) -> list[float]:
        return self._seconds
