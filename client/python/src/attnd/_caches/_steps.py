"""Calls that name caches, and the change numbers that make a change safe to send again."""

import functools
import os
import struct
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

from attnd import _errors
from attnd._caches import _moves
from attnd._caches._handle import Change, Handle, begin
from attnd._caches._try_lock import exclusively
from attnd._transport import _wire
from attnd._transport._connections import Connections, Send
from attnd._transport._rpc import Exchange
from attnd._transport._streams import NotSent
from attnd._transport._waiting import Waiter
from attnd.v1 import cache_pb2

# These reject the request itself, so an earlier attempt at it made no change either.
_REFUSALS = (_errors.InvalidArgument, _errors.NotFound, _errors.FailedPrecondition)
# These are transient, and apply to one attempt only. After any other failure but Aborted, the
# change may have been made.
_TRANSIENT_REFUSALS = (_errors.ResourceExhausted, _errors.Unauthenticated, _errors.PermissionDenied)
_MIN_BACKOFF_SECONDS = 0.001
_MAX_BACKOFF_SECONDS = 0.1
_IDS_FIELD = cache_pb2.Caches.IDS_FIELD_NUMBER
_CHANGES_FIELD = cache_pb2.Caches.CHANGES_FIELD_NUMBER


async def describe(waiter: Waiter, handle: Handle) -> cache_pb2.CacheInfo:
    exchange = Exchange("DescribeCache", handle.request(), cache_pb2.CacheInfo.FromString)
    info = await _moves.call(waiter, handle, exchange)
    handle.home.draining |= info.draining
    return info


async def read(
    waiter: Waiter,
    handles: Sequence[Handle],
    layer: int,
    request: _wire.Request,
    connections: Connections | None = None,
) -> _wire.Reply:
    """`connections` are those of the client that calls. Default: of the one that opened them."""
    request.caches = _name_caches(handles, layer)
    attempt = partial(_attempt, waiter, connections, handles[0], request, lambda send: send())
    return _note_draining(handles, await _moves.retry(waiter, handles, attempt))


async def change(
    waiter: Waiter,
    handles: Sequence[Handle],
    layer: int | None,
    request: _wire.Request,
    connections: Connections | None = None,
) -> _wire.Reply:
    """Makes the change, or finds it made by an earlier attempt that is in doubt."""
    request.caches = _name_caches(handles, layer)
    if len(set(handles)) < len(handles):
        raise _errors.InvalidArgument(
            "caches holds one cache twice, but a call may change each only once; fork() it to "
            "continue it in two ways"
        )
    # Two changes with one number could be mistaken for a change and its retry.
    reply = await exclusively(
        [handle.lock for handle in handles],
        "another change to the cache is under way; a cache takes one at a time",
        _ChangeCall(waiter, connections, handles, request).run,
    )
    return _note_draining(handles, reply)


class _ChangeCall:
    def __init__(
        self,
        waiter: Waiter,
        connections: Connections | None,
        handles: Sequence[Handle],
        request: _wire.Request,
    ) -> None:
        self._waiter, self._connections = waiter, connections
        self._handles, self._request = handles, request
        self._change = Change(waiter)
        # Why the latest attempt that got no answer got none.
        self._unanswered = ""

    async def run(self) -> _wire.Reply:
        numbers = begin(self._handles, self._change)
        changes = _wire.framed(_CHANGES_FIELD, struct.pack(f"<{len(numbers)}Q", *numbers))
        self._request.caches += changes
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
        attempt = partial(
            _attempt, waiter, self._connections, handles[0], self._request, self._send
        )
        pause, number_was_used = _MIN_BACKOFF_SECONDS, False
        while True:
            try:
                return await _moves.retry(waiter, handles, attempt)
            except _errors.Aborted as aborted:
                infos = {handle: await describe(waiter, handle) for handle in handles}
                used = [h for h in handles if infos[h].change > h.last_change]
                contested = any(not h.in_doubt and (h in used or infos[h].busy) for h in handles)
                # An attempt that ended between the refusal and the description may have been this
                # very call, so only a refusal after its number was seen to be used is final.
                if contested or number_was_used or not any(h.in_doubt for h in handles):
                    follows_doubt = any(handle.was_in_doubt for handle in used)
                    for handle in used:
                        handle.history = infos[handle].change, False, Change()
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

    async def _send(self, send: Send) -> _wire.Reply:
        change = self._change
        # First, as nothing can be relied on to run after an interruption.
        doubted, change.in_doubt = change.in_doubt, True
        try:
            reply = await send()
        except NotSent:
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
            handle.home.draining = True
    return reply


def _name_caches(handles: Sequence[Handle], layer: int | None) -> bytes:
    """A Caches message, put together by hand because protobuf's takes several times as long."""
    process = os.getpid()
    for handle in handles:
        if handle.closed or handle.process != process:
            handle.check_open()
            raise _errors.FailedPrecondition(
                "the cache belongs to the process that this one was forked from; cache.fork() "
                "gives this process one of its own"
            )
    return _wire.framed(_IDS_FIELD, b"".join([h.id for h in handles])) + _encode_layer(layer)


@functools.lru_cache(maxsize=256)
def _encode_layer(layer: int | None) -> bytes:
    return cache_pb2.Caches(layer=layer).SerializeToString()


def _attempt(
    waiter: Waiter,
    connections: Connections | None,
    handle: Handle,
    request: _wire.Request,
    watch: Callable[[Send], Awaitable[_wire.Reply]],
) -> Awaitable[_wire.Reply]:
    connections, transport = connections or handle.connections, handle.transport
    if connections is not handle.connections:
        # Another client has its own credentials, and its own way to a server that advertises none.
        is_advertised = transport is not handle.connections.own
        transport = connections.to(transport.address if is_advertised else "")
    return connections.attempt(waiter, transport, request, False, handle.server, watch)
