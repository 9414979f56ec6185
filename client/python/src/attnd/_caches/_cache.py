"""The calls that the caches of both clients offer."""

import abc
import contextlib
from collections.abc import Sequence
from functools import partial
from typing import Any, Generic, Literal, Self, TypeVar

from attnd._caches import _cache_calls, _repeats, _steps
from attnd._caches._handle import Handle
from attnd._caches._repeats import Arguments, Prepare
from attnd._errors import Error, InvalidArgument
from attnd._operations import _attention, _gated_delta
from attnd._tensors import _values
from attnd._transport._connections import Connections
from attnd._transport._waiting import Calls, Waiter

# None, or a coroutine that gives it.
Done = TypeVar("Done")


class SequenceCalls(Calls, Generic[Done]):
    """What a cache offers whether it lies on one server or on several."""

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
        value_size: int | None = None,
        return_lse: bool = False,
        verify: bool = False,
        return_report: bool = False,
        timeout: float | None = None,
    ) -> Any:
        """Appends k and v, if they are given, and attends to all of the layer.

        Takes one sequence in any form, and every option of Client.attention. Lk, for positions and
        masks, is the layer's length after appending.
        """
        return self._run(partial(self._attend, locals()), timeout)

    def append(
        self,
        k: Any,
        v: Any = None,
        *,
        layer: int = 0,
        layout: Literal["bhld", "blhd"] | None = None,
        kv_lens: Any = None,
        value_size: int | None = None,
        timeout: float | None = None,
    ) -> Done:
        """Stores one sequence's keys and values, in any form, after those that the layer has.

        With `value_size` in place of v, each value is the first so many elements of its key.
        """
        done: Done = self._run(partial(self._append, locals()), timeout)
        return done

    def truncate(self, n: int, layer: int | None = None, *, timeout: float | None = None) -> Done:
        """Keeps the first `n` tokens of that layer, or of each.

        A recurrent state cannot go back: if one would be cut, this raises FailedPrecondition and
        changes nothing.
        """
        done: Done = self._run(partial(self._truncate, n, layer), timeout)
        return done

    @abc.abstractmethod
    async def _attend(self, arguments: Arguments, waiter: Waiter) -> Any: ...
    @abc.abstractmethod
    async def _append(self, arguments: Arguments, waiter: Waiter) -> None: ...
    @abc.abstractmethod
    async def _truncate(self, n: Any, layer: Any, waiter: Waiter) -> None: ...
    @abc.abstractmethod
    async def _length(self, layer: Any, waiter: Waiter) -> int: ...
    @abc.abstractmethod
    async def _close(self, waiter: Waiter) -> None: ...

    async def _discard(self, waiter: Waiter) -> None:
        """Closes it without masking an exception that is propagating."""
        with contextlib.suppress(Error):
            await self._close(waiter.with_timeout(_cache_calls.DISCARD_SECONDS))


class CacheCalls(SequenceCalls[Done]):
    def __init__(self, handle: Handle) -> None:
        """For the client to call: caches come from client.cache() and cache.fork()."""
        self._handle = handle
        self._timeout = handle.transport.settings.timeout

    @property
    def draining(self) -> bool:
        """Whether a reply has said that the server is stopping."""
        return self._handle.home.draining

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
    ) -> Any:
        """Runs the gated delta rule on from the layer's state, or from 0, and returns `out`.

        Takes one sequence in any form, and every option of Client.gated_delta but `initial_state`.
        """
        arguments, connections = locals() | {"caches": [self]}, self._handle.connections
        return self._run(partial(step, connections, _gated_delta.prepare, arguments), timeout)

    def select(self, start: int, positions: Any, *, timeout: float | None = None) -> Done:
        """Of the tokens from `start` on, keeps those at `positions`, in every layer.

        This accepts a branch of a speculative tree, with nothing sent again. The positions count
        from the first token and rise. Their tokens move up to `start`, `start` + 1 and so on. As
        with truncate(), a recurrent state that would be cut raises FailedPrecondition.
        """
        done: Done = self._run(partial(self._select, start, positions), timeout)
        return done

    async def _select(self, start: Any, positions: Any, waiter: Waiter) -> None:
        start = _values.int32("start", start, minimum=0)
        positions = _values.int32s("positions", positions, minimum=start)
        await _cache_calls.select(waiter, [self._handle], [start], [positions])

    async def _attend(self, arguments: Arguments, waiter: Waiter) -> Any:
        arguments = arguments | {"caches": [self]}
        return await step(self._handle.connections, _attention.prepare, arguments, waiter)

    async def _append(self, arguments: Arguments, waiter: Waiter) -> None:
        layer = _values.layer(arguments["layer"])
        await _cache_calls.append(waiter, [self._handle], layer, arguments)

    async def _truncate(self, n: Any, layer: Any, waiter: Waiter) -> None:
        length, layer = _cache_calls.truncation(n, layer)
        await _cache_calls.truncate(waiter, [self._handle], [length], layer)

    async def _close(self, waiter: Waiter) -> None:
        await _cache_calls.close(waiter, self._handle)

    async def _fork(self, waiter: Waiter) -> Self:
        return type(self)(await _cache_calls.fork(waiter, self._handle))

    async def _length(self, layer: Any, waiter: Waiter) -> int:
        layer = _values.layer(layer)
        layers = (await _cache_calls.describe(waiter, self._handle)).layers
        return layers[layer].length if layer in layers else 0


async def step(
    connections: Connections, prepare: Prepare, arguments: Arguments, waiter: Waiter
) -> Any:
    """An operation on one or more caches."""
    layer, handles = _values.layer(arguments["layer"]), _handles(arguments["caches"])
    prepared = _repeats.prepare(prepare, arguments, len(handles))
    send = _steps.read if arguments["k"] is None else _steps.change
    return prepared.finish(await send(waiter, handles, layer, prepared.request, connections))


def _handles(caches: Any) -> list[Handle]:
    """Reads the `caches` of a call."""
    if not _values.is_sequence(caches):
        raise InvalidArgument(
            f"caches is a {type(caches).__name__}, but must be a list, with one for each sequence"
        )
    if wrong := {kind for kind in set(map(type, caches)) if CacheCalls not in kind.__mro__}:
        i = next(i for i, cache in enumerate(caches) if type(cache) in wrong)
        raise InvalidArgument(
            f"caches[{i}] is a {type(caches[i]).__name__}, but must be a cache that client.cache() "
            "or cache.fork() opened"
        )
    return [cache._handle for cache in caches]
