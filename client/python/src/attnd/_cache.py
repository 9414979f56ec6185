"""The calls that the caches of both clients offer."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, Literal, Self, TypeVar

from attnd import _cache_calls, _values
from attnd._errors import InvalidArgument
from attnd._steps import Handle
from attnd._waiting import Waiter

if TYPE_CHECKING:
    from attnd._operations import Operations

# The start of an id names one run of one server.
_SERVER_ID_BYTES = 8

Outcome = TypeVar("Outcome")


class CacheOperations(Generic[Outcome]):
    """`Outcome` is a call's result, or a coroutine that gives it."""

    def __init__(self, client: "Operations[Outcome]", handle: Handle) -> None:
        """For the client to call: caches come from client.cache() and cache.fork()."""
        self._client = client
        self._handle = handle

    @property
    def draining(self) -> bool:
        """Whether a reply has said that the server is stopping. If so, export the cache soon."""
        return bool(self._handle.draining)

    def attention(
        self,
        q: Any,
        k: Any = None,
        v: Any = None,
        *,
        layer: int = 0,
        layout: Literal["bhld", "blhd"] | None = None,
        q_lens: Any = None,
        kv_lens: Any = None,
        mask: Any = None,
        causal: bool = False,
        q_offset: Any = None,
        window: Sequence[int | None] | None = None,
        scale: float | None = None,
        softcap: float | None = None,
        alibi_slopes: Any = None,
        max_bias: float | None = None,
        sinks: Any = None,
        return_lse: bool = False,
        verify: bool = False,
        return_report: bool = False,
        timeout: float | None = None,
    ) -> Outcome:
        """Appends k and v, if they are given, and attends to all of the layer.

        Takes one sequence in any form, and every option of Client.attention. Lk, for positions and
        masks, is the layer's length after appending.
        """
        return self._client._run(
            partial(self._client._attend, locals() | {"caches": [self]}), timeout
        )

    def gated_delta(
        self,
        q: Any,
        k: Any,
        v: Any,
        g: Any,
        beta: Any,
        *,
        layer: int = 0,
        layout: Literal["bhld", "blhd"] | None = None,
        lens: Any = None,
        scale: float | None = None,
        l2norm: bool = False,
        token_mask: Any = None,
        delta: bool = True,
        verify: bool = False,
        return_report: bool = False,
        timeout: float | None = None,
    ) -> Outcome:
        """Runs the gated delta rule on from the layer's state, or from 0, and returns `out`.

        Takes one sequence in any form, and every option of Client.gated_delta but `initial_state`.
        """
        return self._client._run(
            partial(self._client._recur, locals() | {"caches": [self]}), timeout
        )

    def append(
        self,
        k: Any,
        v: Any,
        *,
        layer: int = 0,
        layout: Literal["bhld", "blhd"] | None = None,
        kv_lens: Any = None,
        timeout: float | None = None,
    ) -> Outcome:
        """Stores one sequence's keys and values, in any form, after those that the layer has."""
        return self._client._run(
            lambda waiter: _cache_calls.append(
                waiter, [self._handle], _values.layer(layer), k, v, layout=layout, kv_lens=kv_lens
            ),
            timeout,
        )

    def truncate(
        self, n: int, layer: int | None = None, *, timeout: float | None = None
    ) -> Outcome:
        """Keeps the first `n` tokens of that layer, or of each.

        A recurrent state cannot go back: if one would be cut, this raises FailedPrecondition and
        changes nothing.
        """
        return self._client._run(
            lambda waiter: _cache_calls.truncate(
                waiter, self._handle, *_cache_calls.truncation(n, layer)
            ),
            timeout,
        )

    async def _fork(self, waiter: Waiter) -> Self:
        return type(self)(self._client, await _cache_calls.fork(waiter, self._handle))

    async def _length(self, layer: Any, waiter: Waiter) -> int:
        layer = _values.layer(layer)
        layers = (await _cache_calls.describe(waiter, self._handle)).layers
        return layers[layer].length if layer in layers else 0


def handles(caches: Any) -> list[Handle]:
    """Reads the `caches` of a call."""
    if not isinstance(caches, Sequence):
        raise InvalidArgument(
            f"caches is a {type(caches).__name__}, but must be a list, with one for each sequence"
        )
    found: list[Handle] = []
    for i, cache in enumerate(caches):
        if not isinstance(cache, CacheOperations):
            raise InvalidArgument(
                f"caches[{i}] is a {type(cache).__name__}, but must be a cache that client.cache() "
                "or cache.fork() opened"
            )
        found.append(cache._handle)
        if found[i].id[:_SERVER_ID_BYTES] != found[0].id[:_SERVER_ID_BYTES]:
            raise InvalidArgument(
                f"caches[{i}] was opened on {found[i].transport.address} and caches[0] on "
                f"{found[0].transport.address}: different servers, or different runs of one. A "
                "call goes to one server; move a cache with client.cache(cache.export())"
            )
    return found
