"""Calls that name caches, and the change numbers that make a change safe to send again."""

import os
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial

from attnd import _errors
from attnd._caches import _closing
from attnd._caches._try_lock import TryLock, exclusively
from attnd._transport import _rpc, _wire
from attnd._transport._rpc import Exchange, NoStream, Transport
from attnd._transport._streams import StreamLost
from attnd._transport._waiting import Waiter
from attnd._transport._worker import WORKER
from attnd.v1 import cache_pb2

# These reject the request itself, so an earlier attempt at it made no change either.
_REFUSALS = (_errors.InvalidArgument, _errors.NotFound, _errors.FailedPrecondition)
# These are transient, and apply to one attempt only. After any other failure but Aborted, the
# change may have been made.
_TRANSIENT_REFUSALS = (_errors.ResourceExhausted, _errors.Unauthenticated, _errors.PermissionDenied)
_MIN_BACKOFF_SECONDS = 0.001
_MAX_BACKOFF_SECONDS = 0.1


@dataclass
class _Change:
    """What is known of one call's change. Its caches share it, so one assignment tells them all."""

    waiter: Waiter | None = None
    # Whether an attempt has been sent and its outcome is unknown.
    in_doubt: bool = False
    answered: bool = False

    @property
    def received(self) -> bool:
        """Whether the caller got the answer. If not, its retry must have the same number."""
        return self.answered and not (self.waiter and self.waiter.interrupted)


class Handle:
    """What the client knows of one cache. The cache is closed when this is collected."""

    def __init__(self, connections: _rpc.Connections, reply: bytes) -> None:
        info = cache_pb2.CacheInfo.FromString(reply)
        self.id = info.id
        # The server's advertised address, or empty.
        self.address = info.address
        self.connections = connections
        self.transport = connections.to(info.address)
        self.closed = False
        self.draining = info.draining
        self._process = os.getpid()
        # Held during a change.
        self.lock = TryLock()
        # The last change's number and whether the next was in doubt, before this latest call.
        self.history = info.change, False, _Change()
        _closing.OPEN[self.id] = self.transport
        WORKER.when_collected(self, partial(_closing.close_soon, self.id))

    @property
    def last_change(self) -> int:
        number, _, latest = self.history
        return number + latest.received

    @property
    def in_doubt(self) -> bool:
        """Whether the change after the last has been sent and its outcome is unknown."""
        _, doubted, latest = self.history
        return (doubted or latest.in_doubt) and not latest.received

    @property
    def inherited(self) -> bool:
        return self._process != os.getpid()

    def check_open(self) -> None:
        if self.closed:
            raise _errors.NotFound("the cache is closed")

    def request(self) -> bytes:
        """For the RPCs that take an id."""
        self.check_open()
        return cache_pb2.CacheRequest(id=self.id).SerializeToString()


async def describe(waiter: Waiter, handle: Handle) -> cache_pb2.CacheInfo:
    exchange = Exchange("DescribeCache", handle.request(), cache_pb2.CacheInfo.FromString)
    info = await waiter.call(handle.transport, exchange)
    handle.draining |= info.draining
    return info


async def read(
    waiter: Waiter,
    transport: Transport,
    handles: Sequence[Handle],
    layer: int,
    request: _wire.Request,
) -> _wire.Reply:
    _name_caches(request, handles, layer)
    attempt = partial(_attempt, transport, request, partial(waiter.call_once, transport))
    return _note_draining(handles, await waiter.retry(transport, attempt))


async def change(
    waiter: Waiter,
    transport: Transport,
    handles: Sequence[Handle],
    layer: int | None,
    request: _wire.Request,
) -> _wire.Reply:
    """Makes the change, or finds it made by an earlier attempt that is in doubt."""
    _name_caches(request, handles, layer)
    if len(set(handles)) < len(handles):
        raise _errors.InvalidArgument(
            "caches holds one cache twice, but a call may change each only once; fork() it to "
            "continue it in two ways"
        )
    # Two changes with one number could be mistaken for a change and its retry.
    reply = await exclusively(
        [handle.lock for handle in handles],
        "another change to the cache is under way; a cache takes one at a time",
        _ChangeCall(waiter, transport, handles, request).run,
    )
    return _note_draining(handles, reply)


class _ChangeCall:
    def __init__(
        self,
        waiter: Waiter,
        transport: Transport,
        handles: Sequence[Handle],
        request: _wire.Request,
    ) -> None:
        self._waiter, self._transport = waiter, transport
        self._handles, self._request = handles, request
        self._change = _Change(waiter)
        # Why the latest attempt that got no answer got none.
        self._unanswered = ""

    async def run(self) -> _wire.Reply:
        for handle in self._handles:
            handle.history = handle.last_change, handle.in_doubt, self._change
        self._request.header.caches.changes[:] = [h.history[0] + 1 for h in self._handles]
        try:
            return await self._resolve()
        except _TRANSIENT_REFUSALS as refusal:
            if not self._change.in_doubt:
                raise
            self._unanswered += f"; a later one got {refusal.code.name}: {refusal}"
            raise self._unknown(refusal) from refusal

    def _unknown(self, cause: _errors.Error) -> _errors.Unavailable:
        unknown = _errors.Unavailable(
            f"the change may have been made, as an attempt got no answer: {self._unanswered}"
        )
        unknown.request_id = cause.request_id
        return unknown

    async def _resolve(self) -> _wire.Reply:
        waiter, handles = self._waiter, self._handles
        attempt = partial(_attempt, self._transport, self._request, self._send)
        pause, number_was_used = _MIN_BACKOFF_SECONDS, False
        while True:
            try:
                return await waiter.retry(self._transport, attempt)
            except _errors.Aborted as aborted:
                infos = {handle: await describe(waiter, handle) for handle in handles}
                used = [h for h in handles if infos[h].change > h.last_change]
                contested = any(not h.in_doubt and (h in used or infos[h].busy) for h in handles)
                # An attempt that ended between the refusal and the description may have been this
                # very call, so only a refusal after its number was seen to be used is final.
                if contested or number_was_used or not any(h.in_doubt for h in handles):
                    follows_doubt = any(handle.history[1] for handle in used)
                    for handle in used:
                        handle.history = infos[handle].change, False, _Change()
                    if not follows_doubt:
                        raise
                    raise _errors.Aborted(
                        "an earlier call that got no answer did change the cache, and this call "
                        "differs from it, so this one changed nothing; check the cache's length "
                        "before you go on"
                    ) from aborted
                number_was_used = bool(used) and not any(info.busy for info in infos.values())
            await waiter.pause(pause)
            pause = min(2 * pause, _MAX_BACKOFF_SECONDS)

    async def _send(self, exchange: Exchange[_wire.Reply]) -> _wire.Reply:
        change = self._change
        # First, as nothing can be relied on to run after an interruption.
        doubted, change.in_doubt = change.in_doubt, True
        try:
            reply = await self._waiter.call_once(self._transport, exchange)
        except NoStream:
            change.in_doubt = doubted
            raise
        except (*_REFUSALS, *_TRANSIENT_REFUSALS, _errors.Aborted) as refusal:
            if not refusal._foreign:
                change.in_doubt = doubted
                raise
            # gRPC gives RESOURCE_EXHAUSTED for a reply that is too large, and a proxy anything.
            self._unanswered = f"gRPC or a proxy gave {refusal.code.name}: {refusal}"
            raise self._unknown(refusal) from refusal
        except _errors.Error as failure:
            self._unanswered = str(failure)
            raise
        change.answered = True
        return reply


def _note_draining(handles: Sequence[Handle], reply: _wire.Reply) -> _wire.Reply:
    # A truncation's reply has no stats.
    if hasattr(reply.header, "stats") and reply.header.stats.draining:
        for handle in handles:
            handle.draining = True
    return reply


def _name_caches(request: _wire.Request, handles: Sequence[Handle], layer: int | None) -> None:
    for handle in handles:
        handle.check_open()
        if handle.inherited:
            raise _errors.FailedPrecondition(
                "the cache belongs to the process that this one was forked from; cache.fork() "
                "gives this process one of its own"
            )
    ids = b"".join(handle.id for handle in handles)
    request.header.caches.CopyFrom(cache_pb2.Caches(ids=ids, layer=layer))


async def _attempt(
    transport: Transport, request: _wire.Request, send: Callable[..., Awaitable[_wire.Reply]]
) -> _wire.Reply:
    try:
        return await send(_rpc.step(request, transport.address))
    except (NoStream, StreamLost):
        # A unary RPC does not depend on the state of any stream.
        return await send(_rpc.unary(request))
