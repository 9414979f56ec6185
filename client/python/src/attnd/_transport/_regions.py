"""A client's regions of shared memory, kept from one call to the next."""

import math
import os
import platform
import time
import weakref
from functools import partial

from attnd import _errors
from attnd._transport import _mailbox, _wire
from attnd._transport._mailbox import Region
from attnd._transport._rpc import Transport
from attnd._transport._streams import NotSent
from attnd._transport._waiting import Waiter
from attnd._transport._worker import WORKER

# Python has no fences, so a mailbox needs a processor that keeps loads and stores in order.
_IS_SUPPORTED = platform.machine() == "x86_64"
_MIN_BYTES = 256 << 10
# Further calls at once go over gRPC, so none waits for a region.
_MAX_REGIONS = 16
# A region that has not been needed for this long is released, since all callers share the server's
# budget for them. A call that would fit in an eighth of one does not need it.
_IDLE_SECONDS = 2.0
_TICK_SECONDS = 0.25
# How long calls go over gRPC without asking, after the server had not even the smallest region.
_REFUSED_SECONDS = 1


class Regions:
    """Thread-safe with no lock: whoever pops an idle region owns it."""

    def __init__(self, transport: Transport) -> None:
        """`transport` is the client's own."""
        self._transport = transport
        self._open: set[weakref.ref[Region]] = set()
        # With the time at which a call last needed its size.
        self._idle: dict[Region, float] = {}
        self._closed = False
        # Whether the socket has ever answered. Until then, a failure is likely a wrong path.
        self._has_answered = False
        # The socket's server, once the client's own address is known to lead there too.
        self._own = b""
        # The servers that turned out not to be the socket's. b"" stands for the client's own.
        self._others: set[bytes] = set()
        self._refused_until = 0.0

    async def take(self, waiter: Waiter, request: _wire.Request, server: bytes) -> "Lease | None":
        """For a call on the caches of `server`, or with b"" for a call on none."""
        if not _IS_SUPPORTED or server in self._others:
            return None
        if self._closed:
            raise _errors.Cancelled("the client is closed")
        if len(call := request.encode_call()) > _mailbox.MAX_CALL_BYTES:
            return None
        places = _mailbox.layout(len(call), request.header.field_bytes, request.header.reply_bytes)
        size = max(places.end, _MIN_BYTES)
        wanted, process = server or self._own, os.getpid()
        # Most recently used first, so that those which only a burst needed expire.
        for region in reversed(self._idle.copy()):
            # A forked child must not write to its parent's.
            fits = region.size >= size and region.owner == process and region.server == wanted
            if fits and (needed := self._idle.pop(region, None)) is not None:
                return Lease(self, region, call, places, needed if 8 * size < region.size else None)
        opened = await self._open_region(waiter, size, server)
        return Lease(self, opened, call, places, None) if opened else None

    def give_back(self, region: Region, needed: float | None) -> None:
        now = time.monotonic()
        # The server may yet write to a region whose call has not ended.
        if self._closed or not region.is_free() or (needed and now - needed > _IDLE_SECONDS):
            self.discard(region)
        else:
            self._idle[region] = needed or now

    def discard(self, region: Region) -> None:
        self._open.discard(weakref.ref(region))
        region.close()

    def close(self) -> None:
        self._closed = True
        self._idle.clear()
        for region in filter(None, [each() for each in self._open.copy()]):
            self.discard(region)

    async def _open_region(self, waiter: Waiter, size: int, server: bytes) -> Region | None:
        if time.monotonic() < self._refused_until:
            return None
        # None of them will do, and they count against the server's budget.
        for region in self._idle.copy():
            if self._idle.pop(region, None) is not None:
                self.discard(region)
        own = [x for each in self._open.copy() if (x := each()) and x.owner == os.getpid()]
        if len(own) >= _MAX_REGIONS:
            return None
        region = Region(self._transport.settings)
        self._open.add(weakref.ref(region, self._open.discard))
        # Up to an eighth more, so that requests which grow slowly seldom need a new one.
        step = 1 << (size.bit_length() - 4)
        try:
            await region.open(waiter, size + -size % step)
            self._has_answered = True
            is_new = not server and region.server not in (b"", self._own)
            if is_new and await region.belongs_to(waiter, self._transport):
                self._own = region.server
        except BaseException as failure:
            self.discard(region)
            is_gone = isinstance(failure, _errors.Unavailable) and self._has_answered
            if not (is_gone or isinstance(failure, NotSent)):
                raise
            if size == _MIN_BYTES:
                self._refused_until = time.monotonic() + _REFUSED_SECONDS
            return None
        if not region.server or region.server != (server or self._own):
            self._others.add(server)
            self.discard(region)
            return None
        self._watch(weakref.ref(self), weakref.ref(region))
        return region

    def _expire(self, region: Region) -> bool:
        """Whether it is closed now."""
        unused = time.monotonic() - self._idle.get(region, math.inf)
        if unused >= _IDLE_SECONDS and self._idle.pop(region, None) is not None:
            self.discard(region)
        return weakref.ref(region) not in self._open

    @staticmethod
    def _watch(owner: "weakref.ref[Regions]", watched: weakref.ref[Region]) -> None:
        """One timer for a region's whole life, as one for each call would wake the worker."""
        if (regions := owner()) and (region := watched()) and not regions._expire(region):
            WORKER.later(_TICK_SECONDS, partial(Regions._watch, owner, watched))


class Lease:
    """A region, taken for one call."""

    def __init__(
        self,
        regions: Regions,
        region: Region,
        call: bytes,
        places: _mailbox.Layout,
        needed: float | None,
    ) -> None:
        self._regions, self._region, self._call, self._needed = regions, region, call, needed
        self._places = places
        self._is_packed = False

    async def stage(self, waiter: Waiter, request: _wire.Request) -> None:
        """Copies the tensors in ahead of time. The request may name one cache after this."""
        await self._region.pack(waiter, request, self._places.inputs)
        self._is_packed = True

    async def send(self, waiter: Waiter, request: _wire.Request) -> _wire.Reply:
        try:
            if self._is_packed:
                self._call = request.encode_call()
            else:
                await self._region.pack(waiter, request, self._places.inputs)
            reply = await self._region.call(waiter, request, self._places, self._call)
        except (_errors.InvalidArgument, _errors.ResourceExhausted, _errors.FailedPrecondition):
            self._regions.give_back(self._region, self._needed)
            raise
        except BaseException:
            # Threads that an interrupted call has left may still be copying to it.
            self._regions.discard(self._region)
            raise
        self._regions.give_back(self._region, self._needed)
        return reply
