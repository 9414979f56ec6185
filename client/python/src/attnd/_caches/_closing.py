"""Frees the caches that nobody closed: when they are collected, with their client, or at exit.

Each would otherwise hold its pages until it expires.
"""

import atexit
import contextlib
import multiprocessing.util
import os
import time
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

from attnd._caches._home import Home
from attnd._errors import DeadlineExceeded, ResourceExhausted, Unavailable
from attnd._transport._blocking import Blocking
from attnd._transport._connections import Connections
from attnd._transport._rpc import Exchange, Rpc, Transport
from attnd._transport._waiting import Waiter
from attnd._transport._worker import WORKER, Job
from attnd.v1 import cache_pb2

# The caches that this process has opened and not yet freed, by id. A child owns none of them.
OPEN: dict[bytes, Home] = {}
os.register_at_fork(after_in_child=OPEN.clear)

# How long a client's close() or the program's exit waits for a server that does not answer.
_CLOSE_TIMEOUT_SECONDS = 1
# Closing a collected cache blocks nobody, so it gets this many attempts, that far apart.
_ATTEMPTS = 30


def exchange(cache: bytes) -> Exchange[bytes]:
    return Exchange("CloseCache", cache_pb2.CacheRequest(id=cache).SerializeToString(), bytes)


def close_soon(cache: bytes, attempts: int = _ATTEMPTS) -> None:
    """Waits for nothing and takes no lock, so the garbage collector may call it."""

    def ended(outcome: Any) -> None:
        transient = isinstance(outcome, Unavailable | ResourceExhausted | DeadlineExceeded)
        if transient and attempts > 1:
            WORKER.later(_CLOSE_TIMEOUT_SECONDS, partial(close_soon, cache, attempts - 1))
        else:
            OPEN.pop(cache, None)

    if home := OPEN.get(cache):
        _send(cache, home.transport, ended)


async def close_client(waiter: Waiter, connections: Connections) -> None:
    """Completes even if the caller is interrupted."""

    def close(done: Callable[[Any], object]) -> None:
        def disconnect(_: object) -> None:
            connections.close()
            done(None)

        _close_all(connections.transports(), disconnect)

    if WORKER.is_current():
        WORKER.submit(partial(close, lambda _: None))
    else:
        await _wait_for(close, waiter)


async def _wait_for(task: Callable[[Callable[[Any], object]], None], waiter: Waiter) -> None:
    with contextlib.suppress(TimeoutError):
        await waiter.with_timeout(3 * _CLOSE_TIMEOUT_SECONDS).wait_for(task)


def _close_all(transports: Collection[Transport], done: Callable[[Any], object]) -> None:
    """Runs on the worker, which also runs `done`."""
    homes = OPEN.copy().items()
    left = {cache: home.transport for cache, home in homes if home.transport in transports}

    def ended(cache: bytes, _: object) -> None:
        OPEN.pop(cache, None)
        WORKER.submit(partial(count, cache))

    def count(cache: bytes) -> None:
        del left[cache]
        if not left:
            done(None)

    for cache, transport in left.items():
        _send(cache, transport, partial(ended, cache))
    if not left:
        done(None)


def _send(cache: bytes, transport: Transport, ended: Callable[[Any], object]) -> None:
    def start(job: Job) -> None:
        Rpc(transport, exchange(cache), time.monotonic() + _CLOSE_TIMEOUT_SECONDS).start(job)

    WORKER.start(Job(start, ended))


def _at_exit() -> None:
    if transports := {home.transport for home in OPEN.copy().values()}:
        Blocking(None).run(partial(_wait_for, partial(_close_all, transports)))


atexit.register(_at_exit)
# The children of multiprocessing end with os._exit(), and run only its own handlers.
multiprocessing.util.register_after_fork(
    _at_exit, lambda handler: multiprocessing.util.Finalize(None, handler, exitpriority=0)
)
