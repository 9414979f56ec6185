"""Follows caches to the server that takes them up when their own has stopped."""

import contextlib
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from attnd._caches._handle import Handle
from attnd._errors import (
    Error,
    InvalidArgument,
    NotFound,
    ResourceExhausted,
    ServerError,
    Unavailable,
)
from attnd._transport._rpc import Exchange, Transport
from attnd._transport._waiting import Waiter
from attnd.v1 import context_pb2

T = TypeVar("T")

_PAUSE_SECONDS = 0.1
# How long to wait for a server to start, once a cache is known to have been handed over.
_RESTART_SECONDS = 60


async def call(waiter: Waiter, handle: Handle, exchange: Exchange[T]) -> T:
    """For an RPC on one cache that is safe to repeat."""
    return await retry(waiter, [handle], lambda: waiter.call_once(handle.transport, exchange))


async def retry(
    waiter: Waiter, handles: Sequence[Handle], attempt: Callable[[], Awaitable[T]]
) -> T:
    """As Waiter.retry, for attempts that go to wherever the first cache then is."""
    home = handles[0].home
    if len(handles) > 1 and len({handle.home.server for handle in handles}) > 1:
        await _gather(waiter, handles)
    lost: list[NotFound] = []

    async def follow() -> T:
        while True:
            server = home.server
            lost.clear()
            try:
                return await attempt()
            except (NotFound, Unavailable) as failure:
                try:
                    moved = await _find(waiter, handles, failure, server)
                except NotFound as absent:
                    if isinstance(failure, NotFound):
                        raise absent if len(handles) == 1 else failure from None
                    # The server may only be out of reach, so the other attempts come first.
                    lost.extend([absent] * failure._foreign)
                    raise failure from None
                # Another thread may have found it first.
                if not moved and home.server == server:
                    raise

    try:
        return await waiter.retry(home.transport, follow)
    except Unavailable as failure:
        if lost:
            raise lost.pop() from failure
        raise


async def _gather(waiter: Waiter, handles: Sequence[Handle]) -> None:
    """For a call on caches that seem to lie on different servers. Some may be between two."""
    families = _families(handles)
    for transport in dict.fromkeys(handle.transport for handle in families):
        for handle in families:
            with contextlib.suppress(NotFound, Unavailable, ServerError):
                await _resume(waiter, handle, transport, stays=True)
        if len({handle.server for handle in families}) == 1:
            return
    i = next(i for i, handle in enumerate(handles) if handle.server != handles[0].server)
    raise InvalidArgument(
        f"caches[{i}] is on {handles[i].transport.address} and caches[0] on "
        f"{handles[0].transport.address}: different servers, or different runs of one. A call goes "
        "to one server; move a cache with client.cache(cache.export())"
    )


async def _find(waiter: Waiter, handles: Sequence[Handle], failure: Error, tried: bytes) -> bool:
    """Whether any of the caches has moved, after a call to that server has met that failure."""
    first, *others = _families(handles)
    connections, answered = first.connections, not failure._foreign
    # A client's caches stay together if they can, so that one call can still step them all.
    successor = connections.successors.get(first.server, connections.own)
    try:
        moved = await _resume(waiter, first, first.transport if answered else successor)
        for other in others if moved or answered else ():
            moved |= await _resume(waiter, other, first.transport, stays=True)
    except (Unavailable, ResourceExhausted):
        connections.successors.pop(first.server, None)
        # Without an answer, NOT_FOUND is not known to be final.
        if isinstance(failure, NotFound):
            raise
        return False
    except ServerError:
        # Such as UNIMPLEMENTED, from a release that hands nothing over.
        return False
    if any(other.server != first.server for other in others):
        await _gather(waiter, handles)
    # Other replicas go on naming the server that took a cache up for a while after it has died.
    was_taken_up = first.server == tried and not first.id.startswith(tried)
    if was_taken_up and not (moved or answered) and successor is not first.transport:
        address = first.transport.address
        raise NotFound(f"the cache's server, {address}, is gone and did not hand it over")
    return moved


async def _resume(waiter: Waiter, handle: Handle, asked: Transport, stays: bool = False) -> bool:
    """Whether the cache is now on another server. `stays` keeps to `asked` while that answers."""
    request = context_pb2.ResumeCacheRequest(id=handle.id, change=handle.last_change)
    read = context_pb2.ResumeCacheReply.FromString
    exchange = Exchange("ResumeCache", request.SerializeToString(), read)
    connections, home, patient_until = handle.connections, handle.home, 0.0
    while True:
        try:
            if not (reply := await waiter.call_once(asked, exchange)).moving:
                break
            patient_until = time.monotonic() + _RESTART_SECONDS
            asked = asked if stays and asked is not home.transport else connections.own
        except Unavailable:
            if time.monotonic() >= patient_until:
                raise
            asked = connections.own
        await waiter.pause(_PAUSE_SECONDS)
    transport = connections.to(reply.address) if reply.address else asked
    if reply.server == home.server:
        return False
    connections.successors[home.server] = transport
    # The server last, as that is what tells other threads.
    home.transport, home.draining, home.server = transport, False, reply.server
    return True


def _families(handles: Sequence[Handle]) -> list[Handle]:
    """One handle for each cache and its forks, starting with the first's."""
    return list({handle.home: handle for handle in handles}.values())
