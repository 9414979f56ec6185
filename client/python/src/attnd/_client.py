"""The blocking client and its caches."""

from collections.abc import Mapping
from functools import partial
from typing import Any, Never, Self

from attnd import _signatures
from attnd._base import ClientCalls
from attnd._caches import _cache_calls, _contexts, _export
from attnd._caches._cache import CacheCalls, SequenceCalls
from attnd._caches._sharded import ShardedCalls
from attnd._operations._reports import CacheInfo, ContextInfo, ServerInfo
from attnd._tensors._arrays import Array
from attnd._transport._blocking import BlockingCalls


class _Sequence(BlockingCalls, SequenceCalls[None]):
    def length(self, layer: int = 0, *, timeout: float | None = None) -> int:
        """The tokens that the layer has taken in, freed ones included. 0 if it does not exist."""
        return self._run(partial(self._length, layer), timeout)

    def close(self, *, timeout: float | None = None) -> None:
        """Frees the cache, unless it is closed or has expired. Later calls raise NotFound."""
        self._run(self._close, timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._run(self._discard, None)


class Cache(_signatures.Cache, _Sequence, CacheCalls[None]):
    """One sequence's keys, values and recurrent states, in numbered layers on a server."""

    def fork(self, *, timeout: float | None = None) -> Self:
        """A cache with the same contents and an independent lifetime. The two share their pages."""
        return self._run(self._fork, timeout)

    def info(self, *, timeout: float | None = None) -> CacheInfo:
        """The cache's address, device, `keep` and layers."""
        return self._run(partial(_cache_calls.describe, handle=self._handle), timeout)

    def save(
        self,
        name: str,
        *,
        model: str | None = None,
        tokens: Any = None,
        metadata: bytes = b"",
        replace: bool = False,
        timeout: float | None = None,
    ) -> ContextInfo:
        """Saves the contents as a context, and returns once that would survive a power cut.

        After a failure, the same call may be made again: its own context is no conflict.

        Args:
            name: 1 to 256 bytes of UTF-8. It is text, and never a path.
            model: Your name for the weights. Needed with `tokens`.
            tokens: The ids that the cache has taken in, by which open_prefix finds the context.
            metadata: Your own, of up to 64 KiB. contexts() lists it.
            replace: Replaces a context of that name. Otherwise that raises AlreadyExists.
            timeout: Seconds to wait for the server. Default: the client's, but at least 600.
        """
        saving = partial(_contexts.save, self._handle, locals())
        return self._run(saving, _contexts.save_timeout(timeout, self._timeout))

    def export(self, *, timeout: float | None = None) -> dict[str, Array]:
        """The contents at one moment, as plain arrays for np.savez and for any client's cache()."""
        return self._run(partial(_export.save, handle=self._handle), timeout)


class ShardedCache(_signatures.Attends[Never], _Sequence, ShardedCalls[None]):
    """One sequence's keys and values, spread over several servers. It takes one call at a time."""


class Client(_signatures.Client, BlockingCalls, ClientCalls):
    """A client of an attnd server. Any number of threads may share one."""

    def cache(
        self,
        exported: Mapping[str, Any] | bytes | None = None,
        *,
        keep: Mapping[int, int] | None = None,
        key_bits: int | None = None,
        value_bits: int | None = None,
        timeout: float | None = None,
    ) -> Cache:
        """Opens a cache on the server. Close it, or use it in a `with`.

        Args:
            exported: What to fill it with: the result of Cache.export, np.load of a file that it
                was saved to, or the bytes of the C++ client's CacheExport.
            keep: For some layers, how many of the last keys and values stay after each change.
                Default: that of `exported`, or else every layer keeps all.
            key_bits, value_bits: 8 stores each layer's keys, or values, in 8 bits. Calls still take
                and give floats. Default: those of `exported`, or else as they are sent.
            timeout: Seconds to wait for the server. Default: the client's.
        """
        return Cache(self._run(partial(self._open, exported, locals()), timeout))

    def open(self, name: str, *, timeout: float | None = None) -> Cache:
        """Opens a new cache that starts as the saved context, like a fork of it."""
        opened = self._run(partial(_contexts.open_named, self._connections, name), timeout)
        return Cache(opened.handle)

    def open_prefix(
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
        """Opens a cache that holds the longest prefix of `tokens` that a saved context can give.

        Args:
            tokens: A list or tensor of ids.
            model: Only contexts that were saved with this `model` match.
            leave_tokens: So many of the last tokens are not matched. With 1, there is always one
                left to compute.
            keep, key_bits, value_bits: As for cache(), if nothing matches. Otherwise the cache has
                the context's.
            timeout: Seconds to wait for the server. Default: the client's.

        Returns:
            The cache, and how many of `tokens` it holds: 0 if nothing matches.
        """
        opened = self._run(partial(_contexts.open_prefix, self._connections, locals()), timeout)
        return Cache(opened.handle), opened.length

    def contexts(self, *, timeout: float | None = None) -> list[ContextInfo]:
        """The saved contexts of this client's owner, in the order of their names' bytes."""
        return self._run(partial(_contexts.list_all, self._connections.own), timeout)

    def delete(self, name: str, *, timeout: float | None = None) -> None:
        """Removes a saved context for good. Caches that were opened from it are unharmed."""
        self._run(partial(_contexts.delete, self._connections.own, name), timeout)

    def info(self, *, timeout: float | None = None) -> ServerInfo:
        """The server's version, devices and limits."""
        return self._run(self._info, timeout)

    def close(self) -> None:
        """Frees its caches and disconnects. Calls in flight, and later ones, raise Cancelled."""
        self._run(self._close, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
