"""A call's waits, timeout and retries, for both the blocking client and the asyncio one.

Each call is written once, as a coroutine that does all its waiting through a Waiter. No Waiter
takes a lock or calls gRPC, so an exception from a signal handler does no harm, wherever it is
raised.
"""

import abc
import math
import os
import random
import socket
import time
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self, TypeAlias, TypeVar

from attnd._errors import (
    DeadlineExceeded,
    Error,
    ResourceExhausted,
    Unavailable,
)
from attnd._tensors import _values
from attnd._transport import _spinning
from attnd._transport._rpc import Exchange, Rpc, Transport
from attnd._transport._worker import WORKER, Job, Task, run_in_threads

T = TypeVar("T")

Procedure: TypeAlias = Callable[["Waiter"], Coroutine[Any, Any, T]]

# Short at first, as another replica can usually answer at once.
_MIN_BACKOFF_SECONDS = 0.004
_MAX_BACKOFF_SECONDS = 0.5
# Neither disturbs the caller's seeded numbers, nor repeats itself in workers that share a seed.
_RANDOM = random.SystemRandom()
# How long the opening of a cache may go on after its caller has given up.
_OPENING_SECONDS = 5
# One core copies at a fifth of the rate of PCIe. Threads pay for themselves from this many bytes.
_MIN_THREADED_BYTES = 8 << 20
_MAX_THREADS = 16


class Waiter(abc.ABC):
    """Does all the waiting of one public call, within its timeout."""

    # Whether its thread has nothing else to do while it waits.
    may_spin = False

    def __init__(self, timeout: Any) -> None:
        self._timeout = None if timeout is None else _values.timeout_seconds(timeout)
        self._deadline = None if self._timeout is None else time.monotonic() + self._timeout
        # Whether the call ended with an exception that is not ours, such as KeyboardInterrupt. The
        # caller then has no result, even if the server's reply has come.
        self.interrupted = False

    def with_timeout(self, timeout: float) -> Self:
        """For cleaning up, which must happen even when the call's own time has run out."""
        return type(self)(timeout)

    def with_default_timeout(self, timeout: float) -> Self:
        """With that timeout, if the call has none."""
        return self.with_timeout(timeout) if self._deadline is None else self

    def seconds_left(self) -> float | None:
        """Raises DeadlineExceeded if there are none."""
        if self._deadline is None:
            return None
        if (left := self._deadline - time.monotonic()) <= 0:
            raise self._too_late()
        return left

    async def call(self, transport: Transport, exchange: Exchange[T]) -> T:
        """For an RPC that is safe to repeat."""
        in_doubt = False

        async def attempt(wants_healthy: bool) -> T:
            nonlocal in_doubt
            try:
                return await self.call_once(
                    transport, replace(exchange, wants_healthy=wants_healthy)
                )
            except Unavailable:
                in_doubt = True
                raise
            except Error as failure:
                if in_doubt and type(failure) is exchange.repeated_gets:
                    return exchange.read(b"")
                raise

        return await self.balance(transport, attempt)

    async def balance(self, transport: Transport, attempt: Callable[[bool], Awaitable[T]]) -> T:
        """As `retry`, for a call that any replica can take. An attempt is told `wants_healthy`."""
        wants_healthy = False

        async def alternate() -> T:
            nonlocal wants_healthy
            try:
                return await attempt(wants_healthy)
            except Unavailable:
                # Round robin still picks a draining replica, and could do so for every attempt.
                # Alternate attempts skip the health check, since a proxy would report the health
                # of just one of its servers.
                wants_healthy = not wants_healthy
                raise

        return await self.retry(transport, alternate)

    async def retry(self, transport: Transport, attempt: Callable[[], Awaitable[T]]) -> T:
        """Tries again while the server is unavailable or full, and attempts and time are left.

        gRPC's own retries would give up on any request past 256 KiB, and know nothing of the calls
        within a stream.
        """
        backoff = _MIN_BACKOFF_SECONDS
        for _ in range(transport.settings.attempts - 1):
            try:
                return await attempt()
            except (Unavailable, ResourceExhausted):
                # Jitter, so that callers who failed together do not retry together.
                pause = backoff * _RANDOM.uniform(0.5, 1)
                if self._deadline is not None and time.monotonic() + pause >= self._deadline:
                    raise
            await self.pause(pause)
            backoff = min(2 * backoff, _MAX_BACKOFF_SECONDS)
        return await attempt()

    async def call_once(self, transport: Transport, exchange: Exchange[T]) -> T:
        self.seconds_left()
        rpc = Rpc(transport, exchange, self._deadline)
        deliver, wait = self._one_shot()
        job = Job(rpc.start, deliver)
        try:
            rpc.launch(job)
            if exchange.method != "Steps":
                return rpc.reply(await wait())
            sent = time.monotonic()
            exchange.meanwhile()
            # The threads of other calls would need the GIL.
            if self.may_spin and transport.steps_are_quick and len(WORKER.in_flight) <= 1:
                _spinning.until(job.is_finished)
            try:
                return rpc.reply(await wait())
            finally:
                transport.steps_are_quick = time.monotonic() - sent < _spinning.SECONDS
        except Error:
            raise
        except BaseException as failure:
            job.abandoned = True
            if (
                not (late := isinstance(failure, TimeoutError) and self._is_late())
                or not rpc.expires
            ):
                WORKER.later(_OPENING_SECONDS if exchange.opens else 0, job.stop)
            if not late:
                raise
        too_late = self._too_late()
        too_late.request_id = rpc.request_id
        raise too_late

    async def wait_for(self, task: Callable[[Callable[[Any], object]], None]) -> None:
        """Has the worker run `task`, and waits until that has called its argument."""
        deliver, wait = self._one_shot()
        WORKER.submit(partial(task, deliver))
        await wait()

    async def copy(self, copies: Sequence[Task], size: int) -> None:
        """Makes those copies, of `size` bytes in all."""
        if size < _MIN_THREADED_BYTES:
            for each in copies:
                each()
        else:
            # Each thread adds a wake-up and shortens every share, so the best number is a root.
            best, cores = math.isqrt(size >> 20), len(os.sched_getaffinity(0))
            await self.in_threads(copies, min(best, cores, _MAX_THREADS))

    async def in_threads(self, tasks: Sequence[Task], threads: int = 1) -> None:
        """Runs each task once. After an interruption, those that have begun still go on."""
        deliver, wait = self._one_shot()
        job = Job(partial(run_in_threads, tasks, threads), deliver)
        try:
            WORKER.start(job)
            failure = await wait()
        except TimeoutError:
            self.seconds_left()
            raise
        finally:
            job.abandoned = True
        if failure:
            raise failure

    async def readable(self, sock: socket.socket, seconds: float) -> bool:
        """Waits for the socket, and returns False if that many seconds pass first."""
        left = self._seconds_to_wait()
        found = await self._poll(sock, seconds if left is None else min(seconds, left))
        if not found:
            self.seconds_left()
        return found

    @abc.abstractmethod
    async def _poll(self, sock: socket.socket, seconds: float) -> bool: ...

    async def pause(self, seconds: float) -> None:
        deliver, wait = self._one_shot()
        WORKER.later(min(seconds, self.seconds_left() or seconds), partial(deliver, None))
        try:
            await wait()
        except TimeoutError:
            if not self._is_late():
                raise

    @abc.abstractmethod
    def _one_shot(self) -> tuple[Callable[[Any], object], Callable[[], Awaitable[Any]]]:
        """For one value: a sender for any thread, and a receiver that may time out."""

    async def gather(self, procedures: Sequence[Procedure[T]]) -> list[T]:
        """Runs them at once and to their ends, then raises the first failure, if there is one."""
        outcomes = await self._outcomes(procedures)
        for outcome in outcomes:
            if isinstance(outcome, BaseException):
                raise outcome
        return outcomes

    @abc.abstractmethod
    async def _outcomes(self, procedures: Sequence[Procedure[Any]]) -> list[Any]:
        """Each one's result or exception."""

    def _too_late(self) -> DeadlineExceeded:
        return DeadlineExceeded(f"the timeout of {self._timeout} s has passed")

    def _is_late(self) -> bool:
        """A signal's handler may raise TimeoutError too."""
        return self._deadline is not None and time.monotonic() >= self._deadline

    def _seconds_to_wait(self) -> float | None:
        # A timer may be a tick early, and must not end the wait before _is_late agrees.
        return None if self._deadline is None else max(self._deadline - time.monotonic(), 0) + 1e-3


class Calls(abc.ABC):
    """A client or a cache. Its subclasses say how its calls wait."""

    # For the calls that have none of their own.
    _timeout: float | None

    @abc.abstractmethod
    def _run(self, procedure: Procedure[Any], timeout: float | None) -> Any:
        """Arguments are read inside this, so that an awaited call fails only when awaited."""
