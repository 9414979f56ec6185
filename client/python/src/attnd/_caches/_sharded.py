"""The calls that the sharded caches of both clients offer.

The layers' segments define the cache's contents, and change only once a call has succeeded on every
server. Anything else that a server may have appended is truncated before the next call.
"""

import itertools
import os
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NoReturn, TypeVar

from attnd import _errors
from attnd._caches import _cache_calls, _segments, _sequence, _steps
from attnd._caches._cache import Done, SequenceCalls
from attnd._caches._repeats import Arguments
from attnd._caches._segments import Segment
from attnd._caches._shard import Shard
from attnd._caches._try_lock import TryLock, exclusively
from attnd._operations import _attention
from attnd._tensors import _arrays, _values
from attnd._tensors._arrays import Array
from attnd._transport._connections import Connections
from attnd._transport._waiting import Calls, Procedure, Waiter

T = TypeVar("T")


@dataclass(frozen=True)
class _Layer:
    # Its number on the servers. A first append that fails fixes a dtype and sizes on some of them,
    # so the next attempt takes a new one.
    number: int
    # The dtype and shapes of its keys and values, in words.
    geometry: str
    value_size: int
    segments: list[Segment]

    @property
    def length(self) -> int:
        return _segments.length(self.segments)


@dataclass(frozen=True)
class _Addition:
    """New keys and values, and the position of the first."""

    k: Array
    # Or the size of latent ones.
    v: Array | int
    start: int

    def reaches(self, segment: Segment) -> bool:
        return segment.end > self.start

    def cut(self, segments: list[Segment]) -> dict[str, Any]:
        rows = [slice(max(s.start - self.start, 0), max(s.end - self.start, 0)) for s in segments]
        keys = [self.k[each] for each in rows]
        if isinstance(self.v, int):
            return {"k": keys, "v": None, "value_size": self.v}
        return {"k": keys, "v": [self.v[each] for each in rows]}


class ShardedCalls(SequenceCalls[Done]):
    """Every server attends to its keys at the same time. If any fails, nothing is appended."""

    def __init__(self, clients: Sequence[Calls]) -> None:
        """Takes a client for each server. Nothing is sent until the first keys come.

        A call without a timeout has the shortest of the clients'.
        """
        given: Sequence[Any] = clients if _values.is_sequence(clients) else []
        if not given or not all(
            isinstance(getattr(c, "_connections", 0), Connections) for c in given
        ):
            raise _values.refusal("clients", clients, "a list with a client for each server")
        self._shards = [Shard(client._connections) for client in given]
        self._timeout = min((c._timeout for c in clients if c._timeout is not None), default=None)
        self._layers: dict[int, _Layer] = {}
        self._numbers = itertools.count()
        # The last call's waiter and the layers as it left them, until the next call adopts them.
        self._latest: tuple[Waiter, dict[int, _Layer]] | None = None
        self._lock = TryLock()
        self._process = os.getpid()
        self._closed = False

    @property
    def draining(self) -> bool:
        """Whether a reply has said that one of the servers is stopping."""
        return any(cache.home.draining for shard in self._shards for cache in shard.caches)

    def save(self, *args: object, **options: object) -> NoReturn:
        """Always raises FailedPrecondition."""
        raise _errors.FailedPrecondition(
            "a sharded cache cannot be saved, as a context lies on one server; use client.cache(), "
            "whose pages spill to host memory and disk when they outgrow the device"
        )

    async def _length(self, layer: Any, waiter: Waiter) -> int:
        self._check_open()
        held = (self._received() or self._layers).get(_values.layer(layer))
        return held.length if held else 0

    async def _close(self, waiter: Waiter) -> None:
        self._closed = True
        waiter = waiter.with_default_timeout(_cache_calls.DISCARD_SECONDS)
        await _on_each(waiter, {shard: shard.close for shard in self._shards})

    async def _attend(self, arguments: Arguments, waiter: Waiter) -> Any:
        if _values.flag("return_report", arguments["return_report"]):
            raise _values.refusal("return_report", True, "False: each server has its own report")
        wants_lse = _values.flag("return_lse", arguments["return_lse"])
        out, lse = await self._exclusively(partial(self._attend_locked, arguments, waiter))
        return (out, lse) if wants_lse else out

    async def _attend_locked(self, options: Arguments, waiter: Waiter) -> tuple[Any, Any]:
        index, batch = _values.layer(options["layer"]), _attention.read_batch(options, 1)
        layer, addition = self._layers.get(index), None
        if batch.k is not None:
            rows = _sequence.keys_and_values(batch.k, batch.v, batch.kv_lens, batch.value_size)
            layer, addition = self._extended(index, *rows)
        if layer is None:
            raise _errors.FailedPrecondition(
                f"the cache has no layer {index}; append keys and values to it first"
            )
        queries = _sequence.Queries(batch, layer.length, layer.value_size, options)
        work = partial(_attend_on_shard, layer.number, queries, options, addition)
        # In the order of the shards, so that the sums do not depend on who answers first.
        for results in await self._apply(waiter, index, layer, addition, layer.segments, work):
            for result in results:
                queries.add(*result)
        return queries.results()

    async def _append(self, arguments: Arguments, waiter: Waiter) -> None:
        await self._exclusively(partial(self._append_locked, arguments, waiter))

    async def _append_locked(self, arguments: Arguments, waiter: Waiter) -> None:
        index = _values.layer(arguments["layer"])
        rows = _sequence.keys_and_values(*_cache_calls.read_keys(arguments, 1))
        layer, addition = self._extended(index, *rows)

        async def store(shard: Shard, segments: list[Segment], waiter: Waiter) -> None:
            handles = [shard.caches[segment.cache_index] for segment in segments]
            await _cache_calls.append(waiter, handles, layer.number, addition.cut(segments))

        reached = list(filter(addition.reaches, layer.segments))
        await self._apply(waiter, index, layer, addition, reached, store)

    async def _truncate(self, n: Any, layer: Any, waiter: Waiter) -> None:
        await self._exclusively(partial(self._cut, waiter, *_cache_calls.truncation(n, layer)))

    async def _cut(self, waiter: Waiter, n: int, index: int | None) -> None:
        layers = dict(self._layers)
        for i, layer in self._layers.items():
            if index in (None, i):
                layers[i] = replace(layer, segments=_segments.truncated(layer.segments, n))
                self._mark_stale(layer, [s for s in layer.segments if s.end > n])
        self._layers = layers
        await self._maintain(waiter)

    def _extended(self, index: int, k: Array, v: Array | int) -> tuple[_Layer, _Addition]:
        """What the layer will be once it has k and v."""
        dtype, (heads, key_size) = _arrays.native_dtype(k), k.shape[1:]
        value_size, kind = (v, ", latent") if isinstance(v, int) else (v.shape[2], "")
        geometry = f"{dtype.name} with {heads} heads of sizes {key_size} and {value_size}{kind}"
        layer = self._layers.get(index) or _Layer(next(self._numbers), geometry, value_size, [])
        if geometry != layer.geometry:
            raise _errors.InvalidArgument(
                f"k and v are {geometry}, but layer {index} holds {layer.geometry}"
            )
        _values.int32("the layer's length after appending", layer.length + len(k))
        # Layers start on different servers, so that short contexts are spread too.
        shards = len(self._shards)
        segments = _segments.extended(layer.segments, len(k), shards, index % shards)
        return replace(layer, segments=segments), _Addition(k, v, layer.length)

    async def _apply(
        self,
        waiter: Waiter,
        index: int,
        layer: _Layer,
        addition: _Addition | None,
        segments: list[Segment],
        work: Callable[[Shard, list[Segment], Waiter], Coroutine[Any, Any, T]],
    ) -> list[T]:
        """Has every shard with some of `segments` do `work`, and then makes `layer` current."""

        async def work_on(shard: Shard, own: list[Segment], waiter: Waiter) -> T:
            await shard.open_caches(waiter, own[-1].cache_index + 1)
            return await work(shard, own, waiter)

        await self._maintain(waiter)
        if addition is not None:
            # Caches that gain nothing too: a failure leaves their change numbers in doubt.
            self._mark_stale(layer, segments)
        procedures: dict[Shard, Procedure[T]] = {
            shard: partial(work_on, shard, own)
            for i, shard in enumerate(self._shards)
            if (own := [segment for segment in segments if segment.shard == i])
        }
        try:
            results = await _on_each(waiter, procedures)
        finally:
            if self._closed:
                # It was closed meanwhile, perhaps before this call had opened its caches.
                await self._discard(waiter)
        self._latest = waiter, self._layers | {index: layer}
        return results

    def _mark_stale(self, layer: _Layer, segments: list[Segment]) -> None:
        for segment in segments:
            self._shards[segment.shard].stale.add((segment.cache_index, layer.number))

    async def _maintain(self, waiter: Waiter) -> None:
        def length(shard: int, cache_index: int, number: int) -> int:
            layers = (layer for layer in self._layers.values() if layer.number == number)
            held = (segment for layer in layers for segment in layer.segments)
            return sum(
                s.end - s.start for s in held if (s.shard, s.cache_index) == (shard, cache_index)
            )

        procedures: dict[Shard, Procedure[None]] = {
            shard: partial(shard.maintain, partial(length, i))
            for i, shard in enumerate(self._shards)
            if shard.needs_maintenance()
        }
        await _on_each(waiter, procedures)

    def _received(self) -> dict[int, _Layer] | None:
        """The layers as the last call left them, unless its caller never got its result."""
        latest = self._latest
        return latest[1] if latest and not latest[0].interrupted else None

    def _check_open(self) -> None:
        if self._closed:
            raise _errors.NotFound("the cache is closed")

    async def _exclusively(self, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Even a read takes the lock: it would see another call's keys on some servers only."""
        self._check_open()
        if self._process != os.getpid():
            raise _errors.FailedPrecondition(
                "the sharded cache belongs to the process that this one was forked from"
            )

        async def adopt_and_work() -> T:
            if layers := self._received():
                self._layers = layers
                for shard in self._shards:
                    shard.stale.clear()
            self._latest = None
            return await work()

        busy = "another call on the sharded cache is under way; it takes one at a time"
        return await exclusively([self._lock], busy, adopt_and_work)


async def _on_each(waiter: Waiter, procedures: dict[Shard, Procedure[T]]) -> list[T]:
    async def on(shard: Shard, waiter: Waiter) -> T:
        try:
            return await procedures[shard](waiter)
        except _errors.Error as failure:
            failure.args = (f"shard {shard.address}: {failure}",)
            raise

    return await waiter.gather([partial(on, shard) for shard in procedures])


async def _attend_on_shard(
    layer: int,
    queries: _sequence.Queries,
    options: dict[str, Any],
    addition: _Addition | None,
    shard: Shard,
    segments: list[Segment],
    waiter: Waiter,
) -> list[tuple[_sequence.Part, Array, Array]]:
    """One call, with a sequence for each segment."""
    parts = [queries.part(segment.start, segment.end) for segment in segments]
    changes = addition is not None and any(map(addition.reaches, segments))
    for_parts = {
        "q": [part.q for part in parts],
        **(addition.cut(segments) if addition and changes else {"k": None, "v": None}),
        "mask": [part.mask for part in parts],
        "q_offset": [part.q_offset for part in parts],
        "window": queries.window,
        "return_lse": True,
        **dict.fromkeys(("sinks", "layout", "q_lens", "kv_lens")),
    }
    prepared = _attention.prepare(options | for_parts, len(parts))
    handles = [shard.caches[segment.cache_index] for segment in segments]
    send = _steps.change if changes else _steps.read
    reply = await send(waiter, handles, layer, prepared.request)
    return list(zip(parts, *prepared.finish(reply), strict=True))
