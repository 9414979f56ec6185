"""What a client knows of a cache: where it is, and which of its changes were made."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from attnd import _errors
from attnd._caches import _closing
from attnd._caches._home import Home
from attnd._caches._try_lock import TryLock
from attnd._transport._connections import Connections
from attnd._transport._rpc import Transport
from attnd._transport._waiting import Waiter
from attnd._transport._worker import WORKER
from attnd.v1 import cache_pb2

# An id's prefix identifies the run of the server that opened the cache.
_SERVER_BYTES = 8


@dataclass(slots=True)
class Change:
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
    """The cache is closed when this is collected."""

    def __init__(self, connections: Connections, reply: bytes, home: Home | None = None) -> None:
        """`reply` is a CacheInfo. A fork has its parent's `home`, since the two move together."""
        info = cache_pb2.CacheInfo.FromString(reply)
        self.id = info.id
        self.connections = connections
        self.home = home or Home(info.id[:_SERVER_BYTES], connections.to(info.address))
        self.home.draining |= info.draining
        self.closed = False
        self.process = os.getpid()
        # Held during a change.
        self.lock = TryLock()
        # One value, so that an interruption cannot leave it half updated: the last change's number
        # before the latest call, whether the next change was in doubt then, and that call's change.
        self.history = info.change, False, Change()
        _closing.OPEN[self.id] = self.home
        WORKER.when_collected(self, partial(_closing.close_soon, self.id))

    @property
    def server(self) -> bytes:
        return self.home.server

    @property
    def transport(self) -> Transport:
        return self.home.transport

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
    def was_in_doubt(self) -> bool:
        """Whether it was in doubt when the latest call began."""
        return self.history[1]

    @property
    def inherited(self) -> bool:
        return self.process != os.getpid()

    def check_open(self) -> None:
        if self.closed:
            raise _errors.NotFound("the cache is closed")

    def request(self) -> bytes:
        """For the RPCs that take an id."""
        self.check_open()
        return cache_pb2.CacheRequest(id=self.id).SerializeToString()


def begin(handles: Sequence[Handle], change: Change) -> list[int]:
    """Returns the change's number for each cache."""
    numbers, previous, received = [], None, False
    for handle in handles:
        number, doubted, latest = handle.history
        # The caches of a batch have usually had the same call last.
        if latest is not previous:
            previous, received = latest, latest.received
        number += received
        handle.history = number, not received and (doubted or latest.in_doubt), change
        numbers.append(number + 1)
    return numbers
