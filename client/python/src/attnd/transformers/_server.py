"""The server that the plug-in calls, and the calls that a cache does not offer to others."""

from collections.abc import Hashable, Mapping, Sequence
from functools import partial

from attnd import _drop_in
from attnd._caches import _cache_calls, _export
from attnd._client import Cache, Client
from attnd._errors import Aborted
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
        server = await _cache_calls.server_info(waiter, handle)
        return await _export.read_layer(waiter, handle, server, number, layer)

    return cache._run(read, None)


def crop(caches: Sequence[Cache], lengths: Mapping[int, int], timeout: float | None) -> None:
    """Truncates each of those layers to its length, in one call for all the caches."""
    cropping = partial(_cache_calls.crop, handles=[x._handle for x in caches], lengths=lengths)
    try:
        caches[0]._run(cropping, timeout)
    except Aborted:
        # A call that got no answer took effect after all. The client now knows.
        caches[0]._run(cropping, timeout)


def select(
    caches: Sequence[Cache],
    layers: list[int],
    start: int,
    positions: list[list[int]],
    timeout: float | None,
) -> None:
    selecting = partial(_cache_calls.select, handles=[x._handle for x in caches], layers=layers)
    caches[0]._run(partial(selecting, starts=[start], positions=positions), timeout)


def write_state(cache: Cache, number: int, state: Array, length: int) -> None:
    write = partial(_cache_calls.write_state, handle=cache._handle, layer=number)
    cache._run(partial(write, state=state, length=length), None)
