"""One server's share of a sharded cache."""

import math
import time
from collections.abc import Callable

from attnd import _errors
from attnd._caches import _cache_calls
from attnd._caches._steps import Handle
from attnd._transport._rpc import Connections
from attnd._transport._waiting import Waiter

# A lane that calls happen not to name must not expire while the others are in use. So all are
# named whenever this part of the server's idle time has passed.
_RENEWAL_FRACTION = 1 / 16


class Shard:
    """Caches, called lanes, each with at most one segment of each layer."""

    def __init__(self, connections: Connections) -> None:
        self._connections = connections
        self._renewal_seconds = math.inf
        self._renewed_at = time.monotonic()
        self.address = connections.own.address
        self.lanes: list[Handle] = []
        # Each (lane, layer) that may be longer on the server than it should be.
        self.overlong: set[tuple[int, int]] = set()

    async def open_lanes(self, waiter: Waiter, count: int) -> None:
        if not self.lanes:
            server = await _cache_calls.server_info(waiter, self._connections.own)
            self._renewal_seconds = server.limits.cache_idle_seconds * _RENEWAL_FRACTION
        while len(self.lanes) < count:
            # Beside the first, as the client's own address may lead to many servers.
            address = self.lanes[0].address if self.lanes else ""
            self.lanes.append(await _cache_calls.open_cache(waiter, self._connections, {}, address))

    def needs_tending(self) -> bool:
        return bool(self.overlong) or self._renewal_is_due()

    async def tend(self, right_length: Callable[[int, int], int], waiter: Waiter) -> None:
        """Cuts the lanes that are too long, and keeps all from expiring."""
        for lane, layer in sorted(self.overlong):
            if lane < len(self.lanes):
                length = right_length(lane, layer)
                try:
                    await _cache_calls.truncate(waiter, self.lanes[lane], length, layer)
                except _errors.Aborted:
                    # The change that failed was made after all. The handle now knows its number.
                    await _cache_calls.truncate(waiter, self.lanes[lane], length, layer)
            self.overlong.discard((lane, layer))
        if self._renewal_is_due():
            started = time.monotonic()
            for handle in self.lanes:
                await _cache_calls.describe(waiter, handle)
            self._renewed_at = started

    async def close(self, waiter: Waiter) -> None:
        for handle in self.lanes:
            await _cache_calls.close(waiter, handle)

    def _renewal_is_due(self) -> bool:
        return time.monotonic() - self._renewed_at > self._renewal_seconds
