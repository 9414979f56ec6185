"""The client for asyncio, and its caches."""

from collections.abc import Coroutine, Generator, Mapping
from functools import partial
from typing import Any, Never, Self

from attnd import _signatures
from attnd._base import ClientCalls
from attnd._caches import _cache_calls, _contexts, _export
from attnd._caches._cache import CacheCalls, SequenceCalls
from attnd._caches._sharded import ShardedCalls
from attnd._operations._reports import CacheInfo, ContextInfo, ServerInfo
from attnd._tensors._arrays import Array
from attnd._transport._async import AsyncCalls

__all__ = ["Cache", "Client", "ShardedCache"]

_Done = Coroutine[Any, Any, None]


class _Sequence(AsyncCalls, SequenceCalls[_Done]):
    async def length(self, layer: int = 0, *, timeout: float | None = None) -> int:
        """The tokens that the layer has taken in, freed ones included. 0 if it does not exist."""
        return await self._run(partial(self._length, layer), timeout)

    async def close(self, *, timeout: float | None = None) -> None:
        """Frees the cache, unless it is closed or has expired. Later calls raise NotFound."""
        await self._run(self._close, timeout)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._run(self._discard, None)


class Cache(_signatures.AioCache, _Sequence, CacheCalls[_Done]):
    """attnd.Cache with `await`."""

    def fork(self, *, timeout: float | None = None) -> "_Opening":
        """A cache with the same contents and its own lifetime, to `await` or for `async with`."""
        return _Opening(self._run(self._fork, timeout))

    async def info(self, *, timeout: float | None = None) -> CacheInfo:
        """The cache's address, device, `keep` and layers."""
        return await self._run(partial(_cache_calls.describe, handle=self._handle), timeout)

    async def save(
        self,
        name: str,
        *,
        model: str | None = None,
        tokens: Any = None,
        metadata: bytes = b"",
        replace: bool = False,
        timeout: float | None = None,
    ) -> ContextInfo:
        """Saves the contents as a context, as attnd.Cache.save does."""
        saving = partial(_contexts.save, self._handle, locals())
        return await self._run(saving, _contexts.save_timeout(timeout, self._timeout))

    async def export(self, *, timeout: float | None = None) -> dict[str, Array]:
        """The contents at one moment, as plain arrays for np.savez and for any client's cache()."""
        return await self._run(partial(_export.save, handle=self._handle), timeout)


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


class ShardedCache(_signatures.AioAttends[Never], _Sequence, ShardedCalls[_Done]):
    """attnd.ShardedCache with `await`."""


class Client(_signatures.AioClient, AsyncCalls, ClientCalls):
    """attnd.Client with `await`. Cancelling a task cancels its call on the server."""

    def cache(
        self,
        exported: Mapping[str, Any] | bytes | None = None,
        *,
        keep: Mapping[int, int] | None = None,
        key_bits: int | None = None,
        value_bits: int | None = None,
        timeout: float | None = None,
    ) -> _Opening:
        """Opens a cache as attnd.Client.cache does, to `await` or for `async with`."""
        opening = partial(self._open, exported, locals())

        async def open_cache() -> Cache:
            return Cache(await self._run(opening, timeout))

        return _Opening(open_cache())

    def open(self, name: str, *, timeout: float | None = None) -> _Opening:
        """Opens a new cache that starts as the saved context, to `await` or for `async with`."""

        async def open_cache() -> Cache:
            opening = partial(_contexts.open_named, self._connections, name)
            return Cache((await self._run(opening, timeout)).handle)

        return _Opening(open_cache())

    async def open_prefix(
        self,
        tokens: Any,
        *,
        model: str,
        leave_tokens: int = 0,
        keep: Mapping[int, int] | None = None,
        key_bits: int | None = None,
        value_bits: int | None = None,
        timeout: float | None = None,
    ) -> tuple[Cache, int]:
        """As attnd.Client.open_prefix: a new cache, and how many of `tokens` it holds."""
        opened = await self._run(
            partial(_contexts.open_prefix, self._connections, locals()), timeout
        )
        return Cache(opened.handle), opened.length

    async def contexts(self, *, timeout: float | None = None) -> list[ContextInfo]:
        """The saved contexts of this client's owner, in the order of their names' bytes."""
        return await self._run(partial(_contexts.list_all, self._connections.own), timeout)

    async def delete(self, name: str, *, timeout: float | None = None) -> None:
        """Removes a saved context for good. Caches that were opened from it are unharmed."""
        await self._run(partial(_contexts.delete, self._connections.own, name), timeout)

    async def info(self, *, timeout: float | None = None) -> ServerInfo:
        """The server's version, devices and limits."""
        return await self._run(self._info, timeout)

    async def close(self) -> None:
        """Frees its caches and disconnects. Calls in flight, and later ones, raise Cancelled."""
        await self._run(self._close, None)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()
