"""Waiting that blocks the caller's thread. A call's coroutine then runs with no event loop."""

import queue
import select
import socket
import types
from collections.abc import Awaitable, Callable, Generator, Sequence
from functools import partial
from typing import Any, TypeVar

from attnd._errors import Error, FailedPrecondition
from attnd._transport._waiting import Calls, Procedure, Waiter
from attnd._transport._worker import WORKER

T = TypeVar("T")


def _poll(sock: socket.socket, seconds: float) -> bool:
    poller = select.poll()
    poller.register(sock, select.POLLIN)
    return bool(poller.poll(1000 * seconds))


class Blocking(Waiter):
    may_spin = True

    def run(self, procedure: Procedure[T]) -> T:
        """Return the result at once, so that no signal can interrupt the call after this."""
        try:
            try:
                procedure(self).send(None)
            except StopIteration as end:
                result: T = end.value
                return result
        except Error:
            raise
        except BaseException:
            self.interrupted = True
            raise
        raise AssertionError("a blocking call was suspended")

    def _one_shot(self) -> tuple[Callable[[Any], object], Callable[[], Awaitable[Any]]]:
        inbox = _new_inbox()

        async def wait() -> Any:
            try:
                return inbox.get(timeout=self._seconds_to_wait())
            except queue.Empty:
                raise TimeoutError from None

        return inbox.put, wait

    async def _poll(self, sock: socket.socket, seconds: float) -> bool:
        return _poll(sock, seconds)

    async def _outcomes(self, procedures: Sequence[Procedure[Any]]) -> list[Any]:
        """A minimal event loop. Threads would carry on after an interruption."""
        inbox = _new_inbox()
        outcomes: list[Any] = [None] * len(procedures)
        running = {i: each(_Branch(self, inbox, i)) for i, each in enumerate(procedures)}
        try:
            for i in running:
                inbox.put((i, None))
            while running:
                try:
                    i, value = inbox.get(timeout=self._seconds_to_wait())
                    resume = partial(running[i].send, value) if i in running else None
                except queue.Empty:
                    i = next(iter(running))
                    resume = partial(running[i].throw, TimeoutError())
                try:
                    if resume:
                        resume()
                except (StopIteration, Error) as end:
                    outcomes[i] = end if isinstance(end, Error) else end.value
                    del running[i]
        finally:
            for coroutine in running.values():
                coroutine.close()
        return outcomes


class _Branch(Blocking):
    """One of several procedures that share a blocked thread."""

    may_spin = False

    def __init__(self, parent: Blocking, inbox: queue.SimpleQueue[Any], number: int) -> None:
        super().__init__(parent._timeout)
        self._deadline = parent._deadline
        self._inbox, self._number = inbox, number

    def _one_shot(self) -> tuple[Callable[[Any], object], Callable[[], Awaitable[Any]]]:
        return lambda value: self._inbox.put((self._number, value)), _suspend

    async def _poll(self, sock: socket.socket, seconds: float) -> bool:
        found: list[bool] = []
        await self.in_threads([lambda: found.append(_poll(sock, seconds))])
        return found[0]


@types.coroutine
def _suspend() -> Generator[None, Any, Any]:
    return (yield)


def _new_inbox() -> queue.SimpleQueue[Any]:
    if WORKER.is_current():
        raise FailedPrecondition(
            "a finalizer that runs on one of the client's own threads can close, but not wait"
        )
    return queue.SimpleQueue()


class BlockingCalls(Calls):
    def _run(self, procedure: Procedure[T], timeout: float | None) -> T:
        return Blocking(self._timeout if timeout is None else timeout).run(procedure)
