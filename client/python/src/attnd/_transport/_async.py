"""Waiting that suspends the caller's asyncio task."""

import asyncio
import contextlib
import copy
import socket
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar

from attnd._errors import Error
from attnd._transport._waiting import Calls, Procedure, Waiter

T = TypeVar("T")


class Async(Waiter):
    async def run(self, procedure: Procedure[T]) -> T:
        try:
            return await procedure(self)
        except Error:
            raise
        except BaseException:
            self.interrupted = True
            raise

    def _one_shot(self) -> tuple[Callable[[Any], object], Callable[[], Awaitable[Any]]]:
        loop = asyncio.get_running_loop()
        future = loop.create_future()

        def deliver(value: Any) -> None:
            # The loop may have closed since.
            with contextlib.suppress(RuntimeError):
                loop.call_soon_threadsafe(
                    lambda: None if future.done() else future.set_result(value)
                )

        async def wait() -> Any:
            async with asyncio.timeout(self._seconds_to_wait()):
                return await future

        return deliver, wait

    async def _poll(self, sock: socket.socket, seconds: float) -> bool:
        loop, ready = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(sock, ready.set)
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await ready.wait()
            return ready.is_set()
        finally:
            loop.remove_reader(sock)

    async def _outcomes(self, procedures: Sequence[Procedure[Any]]) -> list[Any]:
        branches = (each(copy.copy(self)) for each in procedures)
        return await asyncio.gather(*branches, return_exceptions=True)


class AsyncCalls(Calls):
    async def _run(self, procedure: Procedure[T], timeout: float | None) -> T:
        return await Async(self._timeout if timeout is None else timeout).run(procedure)
