"""One server's part of a sharded cache."""

import math
import time
from collections.abc import Callable

from attnd import _errors
from attnd._caches import _cache_calls
from attnd._caches._handle import Handle
from attnd._transport._connections import Connections
from attnd._transport._waiting import Waiter

# A cache that no call happens to use must not expire while the others are in use. So all are
# touched whenever this fraction of the server's idle timeout has passed.
_RENEWAL_FRACTION = 1 / 16


class Shard:
    """Caches on one server, each with at most one segment of each layer."""

    def __init__(self, connections: Connections) -> None:
        self._connections = connections
        self._renewal_seconds = math.inf
        self._renewed_at = time.monotonic()
        self.address = connections.own.address
        self.caches: list[Handle] = []
        # Each (index of a cache, layer) that may be longer on the server than it should be.
        self.stale: set[tuple[int, int]] = set()

    async def open_caches(self, waiter: Waiter, count: int) -> None:
        if not self.caches:
            server = await _cache_calls.server_info(waiter, self._connections.own)
            self._renewal_seconds = server.limits.cache_idle_seconds * _RENEWAL_FRACTION
        while len(self.caches) < count:
            # On the first one's server, as the client's own address may lead to many servers.
            address = self.caches[0].transport.address if self.caches else ""
            self.caches.append(
                await _cache_calls.open_cache(waiter, self._connections, {}, address)
            )

    def needs_maintenance(self) -> bool:
        return bool(self.stale) or self._renewal_is_due()

    async def maintain(self, right_length: Callable[[int, int], int], waiter: Waiter) -> None:
        """Truncates the caches that are too long, and keeps all from expiring."""
        for index, layer in sorted(self.stale):
            if index < len(self.caches):
                length = right_length(index, layer)
                try:
                    await _cache_calls.truncate(waiter, [self.caches[index]], [length], layer)
                except _errors.Aborted:
                    # The change that failed was made after all. The handle now knows its number.
                    await _cache_calls.truncate(waiter, [self.caches[index]], [length], layer)
            self.stale.discard((index, layer))
        if self._renewal_is_due():
            started = time.monotonic()
            for handle in self.caches:
                await _cache_calls.describe(waiter, handle)
            self._renewed_at = started

    async def close(self, waiter: Waiter) -> None:
        for handle in self.caches:
            await _cache_calls.close(waiter, handle)

    def _renewal_is_due(self) -> bool:
        return time.monotonic() - self._renewed_at > self._renewal_seconds
