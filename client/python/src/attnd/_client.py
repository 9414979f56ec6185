"""The blocking client and its caches."""

from collections.abc import Mapping
from functools import partial
from typing import Any, Self

from attnd import _cache_calls, _export
from attnd._arrays import Array
from attnd._cache import CacheOperations
from attnd._operations import Operations
from attnd._reports import CacheInfo, ServerInfo
from attnd._sharded import ShardedOperations
from attnd._waiting import Blocking, Procedure


class Cache(CacheOperations[Any]):
    """One sequence's keys, values and recurrent states, in numbered layers on a server."""

    def fork(self, *, timeout: float | None = None) -> Self:
        """A cache with the same contents and a life of its own. The two share their pages."""
        return self._waiter(timeout).run(self._fork)

    def length(self, layer: int = 0, *, timeout: float | None = None) -> int:
        """The tokens that the layer has taken in, freed ones included. 0 if it does not exist."""
        return self._waiter(timeout).run(partial(self._length, layer))

    def info(self, *, timeout: float | None = None) -> CacheInfo:
        """The cache's address, device, `keep` and layers."""
        return self._waiter(timeout).run(partial(_cache_calls.describe, handle=self._handle))

    def export(self, *, timeout: float | None = None) -> dict[str, Array]:
        """The contents at one moment, as plain arrays for np.savez and for any client's cache()."""
        return self._waiter(timeout).run(partial(_export.save, handle=self._handle))

    def close(self, *, timeout: float | None = None) -> None:
        """Frees the cache, unless it is closed or has expired. Later calls raise NotFound."""
        self._waiter(timeout).run(partial(_cache_calls.close, handle=self._handle))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        Blocking(None).run(partial(_cache_calls.discard, handle=self._handle))

    def _waiter(self, timeout: float | None) -> Blocking:
        return Blocking(self._client._seconds(timeout))


class ShardedCache(ShardedOperations[Any]):
    """One sequence's keys and values, spread over several servers. It takes one call at a time."""

    def length(self, layer: int = 0) -> int:
        """The tokens that the layer has taken in. 0 if it does not exist."""
        return self._length(layer)

    def close(self, *, timeout: float | None = None) -> None:
        """Frees every server's share. The clients stay open."""
        self._run(self._close, timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._run(self._discard, None)

    def _run(self, procedure: Procedure[Any], timeout: float | None) -> Any:
        return Blocking(self._seconds(timeout)).run(procedure)


class Client(Operations[Any]):
    """A client of an attnd server. Any number of threads may share one."""

    def cache(
        self,
        exported: Mapping[str, Any] | None = None,
        *,
        keep: Mapping[int, int] | None = None,
        timeout: float | None = None,
    ) -> Cache:
        """Opens a cache on the server. Close it, or use it in a `with`.

        Args:
            exported: What to fill it with: the result of Cache.export, or np.load of a file that
                it was saved to.
            keep: For some layers, how many of the last keys and values stay after each change.
                Default: that of `exported`, or else every layer keeps all.
            timeout: Seconds to wait for the server. Default: the client's.
        """
        return Cache(
            self, Blocking(self._seconds(timeout)).run(partial(self._open, exported, keep))
        )

    def info(self, *, timeout: float | None = None) -> ServerInfo:
        """The server's version, devices and limits."""
        return Blocking(self._seconds(timeout)).run(self._info)

    def close(self) -> None:
        """Frees its caches and disconnects. Calls under way, and later ones, raise Cancelled."""
        Blocking(None).run(self._close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _run(self, procedure: Procedure[Any], timeout: float | None) -> Any:
        return Blocking(self._seconds(timeout)).run(procedure)
