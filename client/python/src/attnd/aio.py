"""The client for asyncio, and its caches."""

from collections.abc import Coroutine, Generator, Mapping
from typing import Any, Self

from attnd import _cache_calls, _export
from attnd._arrays import Array
from attnd._cache import CacheOperations
from attnd._operations import Operations
from attnd._reports import CacheInfo, ServerInfo
from attnd._sharded import ShardedOperations
from attnd._waiting import Procedure, Suspending

__all__ = ["Cache", "Client", "ShardedCache"]


class Cache(CacheOperations[Coroutine[Any, Any, Any]]):
    """attnd.Cache with `await`."""

    def fork(self, *, timeout: float | None = None) -> "_Opening":
        """A cache with the same contents and a life of its own, to `await` or for `async with`."""
        return _Opening(self._client._run(self._fork, timeout))

    async def length(self, layer: int = 0, *, timeout: float | None = None) -> int:
        """The tokens that the layer has taken in, freed ones included. 0 if it does not exist."""
        return await self._length(layer, self._waiter(timeout))

    async def info(self, *, timeout: float | None = None) -> CacheInfo:
        """The cache's address, device, `keep` and layers."""
        return await _cache_calls.describe(self._waiter(timeout), self._handle)

    async def export(self, *, timeout: float | None = None) -> dict[str, Array]:
        """The contents at one moment, as plain arrays for np.savez and for any client's cache()."""
        return await _export.save(self._waiter(timeout), self._handle)

    async def close(self, *, timeout: float | None = None) -> None:
        """Frees the cache, unless it is closed or has expired. Later calls raise NotFound."""
        await _cache_calls.close(self._waiter(timeout), self._handle)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await _cache_calls.discard(Suspending(None), self._handle)

    def _waiter(self, timeout: float | None) -> Suspending:
        return Suspending(self._client._seconds(timeout))


class _Opening(Coroutine[Any, Any, Cache]):
    """A coroutine that gives a cache, and that `async with` takes too."""

    def __init__(self, opening: Coroutine[Any, Any, Cache]) -> None:
        self._opening = opening

    def __await__(self) -> Generator[Any, None, Cache]:
        return self._opening.__await__()

    def send(self, value: Any) -> Any:
        return self._opening.send(value)

    def throw(self, *exception: Any) -> Any:
        return self._opening.throw(*exception)

    def close(self) -> None:
        self._opening.close()

    async def __aenter__(self) -> Cache:
        self._cache = await self._opening
        return self._cache

    async def __aexit__(self, *exception: object) -> None:
        await self._cache.__aexit__(*exception)


class ShardedCache(ShardedOperations[Coroutine[Any, Any, Any]]):
    """attnd.ShardedCache with `await`."""

    async def length(self, layer: int = 0) -> int:
        """The tokens that the layer has taken in. 0 if it does not exist."""
        return self._length(layer)

    async def close(self, *, timeout: float | None = None) -> None:
        """Frees every server's share. The clients stay open."""
        await self._run(self._close, timeout)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._run(self._discard, None)

    async def _run(self, procedure: Procedure[Any], timeout: float | None) -> Any:
        return await Suspending(self._seconds(timeout)).run(procedure)


class Client(Operations[Coroutine[Any, Any, Any]]):
    """attnd.Client with `await`. Cancelling a task cancels its call on the server."""

    def cache(
        self,
        exported: Mapping[str, Any] | None = None,
        *,
        keep: Mapping[int, int] | None = None,
        timeout: float | None = None,
    ) -> _Opening:
        """Opens a cache as attnd.Client.cache does, to `await` or for `async with`."""

        async def open_cache() -> Cache:
            return Cache(self, await self._open(exported, keep, Suspending(self._seconds(timeout))))

        return _Opening(open_cache())

    async def info(self, *, timeout: float | None = None) -> ServerInfo:
        """The server's version, devices and limits."""
        return await self._info(Suspending(self._seconds(timeout)))

    async def close(self) -> None:
        """Frees its caches and disconnects. Calls under way, and later ones, raise Cancelled."""
        await self._close(Suspending(None))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def _run(self, procedure: Procedure[Any], timeout: float | None) -> Any:
        return await Suspending(self._seconds(timeout)).run(procedure)
