"""All of a client's ways to its servers, and the choice among them for each request."""

import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeAlias

from attnd._errors import Unavailable
from attnd._transport import _exchanges
from attnd._transport._address import Destination
from attnd._transport._regions import Regions
from attnd._transport._rpc import Transport
from attnd._transport._settings import Settings
from attnd._transport._split import Scattered
from attnd._transport._streams import NotSent, StreamLost
from attnd._transport._waiting import Waiter
from attnd._transport._wire import Reply, Request

Send: TypeAlias = Callable[[], Awaitable[Reply]]

# How long calls keep to one stream after a balancer has scattered those of one.
_SCATTERED_SECONDS = 60


class Connections:
    """A client's own transport, one for each address that a cache has named, and its regions."""

    def __init__(self, settings: Settings) -> None:
        self.own = Transport(settings.address, settings.destination, settings)
        self.regions = Regions(self.own) if settings.shared_memory else None
        # For a server that has stopped, where the last of its caches went on.
        self.successors: dict[bytes, Transport] = {}
        self._by_address = {settings.address: self.own}

    def to(self, address: str) -> Transport:
        """An empty address stands for the client's own."""
        if address and address not in self._by_address:
            transport = Transport(address, Destination(address), self.own.settings)
            self._by_address.setdefault(address, transport)
        return self._by_address[address] if address and not self.own.channels.closed else self.own

    def transports(self) -> list[Transport]:
        return list(self._by_address.values())

    async def call(self, waiter: Waiter, request: Request) -> Reply:
        """For a request that names no cache."""
        return await waiter.balance(self.own, partial(self.attempt, waiter, self.own, request))

    async def stage(self, waiter: Waiter, request: Request, server: bytes) -> None:
        """Does what can be done for a call on one cache while an earlier change is under way."""
        if self.regions and (lease := await self.regions.take(waiter, request, server)):
            await lease.stage(waiter, request)
            request.staged = lease

    async def attempt(
        self,
        waiter: Waiter,
        transport: Transport,
        request: Request,
        wants_healthy: bool = False,
        server: bytes = b"",
        watch: Callable[[Send], Awaitable[Reply]] = lambda send: send(),
    ) -> Reply:
        """Takes the quickest way that is open, and the next if that one fails by itself.

        `server` is where the request's caches are. Each sending goes through `watch`.
        """
        lease, request.staged = request.staged, None
        if self.regions and (lease := lease or await self.regions.take(waiter, request, server)):
            try:
                return await watch(partial(lease.send, waiter, request))
            except Unavailable:
                pass
        exchange = _exchanges.quickest(request, transport, wants_healthy)
        try:
            return await watch(partial(waiter.call_once, transport, exchange))
        except Scattered:
            transport.scatters_until = time.monotonic() + _SCATTERED_SECONDS
        except (NotSent, StreamLost):
            pass
        exchange = _exchanges.plain(request, wants_healthy)
        return await watch(partial(waiter.call_once, transport, exchange))

    def close(self) -> None:
        """Runs on the worker."""
        self.own.channels.close()
        for transport in self.transports():
            transport.channels.close()
        if self.regions:
            self.regions.close()
