"""The server that the plug-in calls, and the calls that a cache does not offer to others."""

from collections.abc import Hashable
from functools import partial

from attnd import _drop_in
from attnd._caches import _cache_calls, _export
from attnd._client import Cache, Client
from attnd._tensors._arrays import Array
from attnd._transport._waiting import Waiter

_address: str | None = None


def choose(address: str | None) -> None:
    global _address
    _drop_in.check_address(address)
    _address = address


def client() -> Client:
    return _drop_in.client(_address)


def server_of(cache: Cache) -> Hashable:
    """Equal for caches that one call can step."""
    return cache._handle.server


def read_layer(cache: Cache, number: int) -> dict[str, Array]:
    """The layer's `k` and `v`, as far as they are kept, or else its `state`."""

    async def read(waiter: Waiter) -> dict[str, Array]:
        handle = cache._handle
        layer = (await _cache_calls.describe(waiter, handle)).layers[number]
        server = await _cache_calls.server_info(waiter, handle.transport)
        return await _export.read_layer(waiter, handle, server, number, layer)

    return cache._run(read, None)


def write_state(cache: Cache, number: int, state: Array, length: int) -> None:
    write = partial(_cache_calls.write_state, handle=cache._handle, layer=number)
    cache._run(partial(write, state=state, length=length), None)
