"""The server's caches for a batch, one for each row, and the rollback of a change to them.

A rollback only replaces a `State`. What the server then holds in excess is truncated by sync(),
which comes before any other call and can be repeated, whatever became of the calls before it.
"""

import os
import threading
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from attnd import _errors
from attnd._client import Cache, Client
from attnd._operations._reports import CacheInfo
from attnd._tensors import _arrays
from attnd.transformers import _server

# A sliding layer keeps this many keys beyond its window, so that truncating undoes a decode step or
# a draft, with no fork. That is at most one more page.
SLACK = 32

Operation = Literal["attention", "gated_delta"]


class Span(NamedTuple):
    """The positions that a layer holds."""

    first: int = 0
    length: int = 0
    recurrent: bool = False


_EMPTY = Span()


class Refill(NamedTuple):
    """Keys and values that the server has freed and needs again."""

    # k and v, or a latent layer's k alone: [B, L, H, D].
    tensors: Sequence[Tensor]
    value_size: int | None


@dataclass
class Selection:
    """Of the tokens from `start` on, each row keeps those at its `positions`."""

    start: int
    positions: list[list[int]]
    sent: bool = False


class State(NamedTuple):
    caches: tuple[Cache, ...] = ()
    spans: Mapping[int, Span] = {}
    # The layers that may be longer on the server than their spans.
    stale: frozenset[int] = frozenset()
    # For some of those, all of the span.
    refills: Mapping[int, Refill] = {}
    # One that the spans have made, and the server may not have.
    selection: Selection | None = None


@dataclass
class Undo:
    """The state from before a transaction."""

    state: State
    # Whether its caches are forks, which the transaction does not touch.
    forked: bool = False


class OpenTransaction(Protocol):
    thread: int
    failed: bool
    undos: "dict[Rows, Undo]"

    def undo(self) -> None: ...


class Rows:
    """Opened by the first step, which tells the batch size."""

    def __init__(self, windows: dict[int, int], layers: int, bits: Mapping[str, Any]) -> None:
        # Of the layers that free their old keys. It can change until the first step.
        self.windows = windows
        # Client.cache()'s key_bits and value_bits.
        self.bits = bits
        self.state = State()
        self.transaction: OpenTransaction | None = None
        self._layers = layers
        self._client: Client | None = None
        self._process = os.getpid()
        self._closed = False
        self._retired: tuple[Cache, ...] = ()
        # Once a step has been made outside a transaction: the last step's layer and length, and
        # what has gone wrong.
        self._last_step: tuple[int, int] | None = None
        self._inconsistency: str | None = None

    def add_layer(self, like: int) -> int:
        number, self._layers = self._layers, self._layers + 1
        if like in self.windows:
            self.windows[number] = self.windows[like]
        return number

    def span(self, layer: int) -> Span:
        return self.state.spans.get(layer, _EMPTY)

    def check_usable(self) -> None:
        self.recover()
        if self.transaction and self.transaction.thread != threading.get_ident():
            raise _errors.Aborted(
                "another thread is using the cache, which takes one forward pass at a time; give "
                "each thread a copy.deepcopy of it"
            )
        if self._closed:
            raise _errors.NotFound("the cache is closed")
        if self._inconsistency:
            raise _errors.FailedPrecondition(
                f"{self._inconsistency}. Only a call of a model can be undone, so the cache's "
                "layers may hold different tokens; reset() it"
            )

    def recover(self) -> None:
        if self.transaction and self.transaction.failed:
            self.transaction.undo()

    def join(self, transaction: OpenTransaction) -> None:
        self.check_usable()
        self.transaction = transaction
        self.sync()
        transaction.undos[self] = Undo(self.state)

    def step(
        self,
        layer: int,
        tokens: int,
        operation: Operation,
        tensors: Sequence[Any],
        options: Mapping[str, Any],
    ) -> Tensor:
        """Calls that method of the client, which adds that many tokens to the layer."""
        client, after = self.begin_step(layer, tokens, operation, tensors[0].shape[0])
        call = getattr(client, operation)
        out: Tensor = call(*tensors, caches=self.state.caches, layer=layer, **options)
        self.end_step(layer, after)
        return out

    def begin_step(
        self, layer: int, tokens: int, operation: Operation, batch: int
    ) -> tuple[Client, Span | None]:
        """Gives whom to call, and the layer's span after the call if that changes it."""
        self.sync()
        client = self._open(batch)
        if not tokens:
            return client, None
        after = self.span_after(layer, tokens, recurrent=operation == "gated_delta")
        if self._last_step or not self.transaction:
            self._check_same_length(layer, after.length)
        if self.transaction:
            self._prepare_undo(layer, after)
        else:
            self._inconsistency = f"a step of layer {layer} failed"
        return client, after

    def end_step(self, layer: int, after: Span | None) -> None:
        if after:
            self.state = State(self.state.caches, {**self.state.spans, layer: after})
            self._inconsistency = None

    def span_after(self, layer: int, tokens: int, *, recurrent: bool = False) -> Span:
        first, length, _ = self.span(layer)
        length += tokens
        return Span(max(first, self.first_needed(layer, length) - SLACK), length, recurrent)

    def first_needed(self, layer: int, length: int) -> int:
        """The first key that the layer must hold to go on from `length`."""
        return max(length - self.windows[layer] + 1, 0) if layer in self.windows else 0

    def cut(self, layer: int, length: int, refill: Refill | None = None) -> None:
        """`refill` has the last keys and values before `length`, if the server no longer does."""
        state = self.state
        first = (
            length - refill.tensors[0].shape[1] if refill else min(self.span(layer).first, length)
        )
        self.state = state._replace(
            spans={**state.spans, layer: Span(first, length)},
            stale=state.stale | {layer},
            refills={**state.refills, layer: refill} if refill else state.refills,
        )

    def select_tokens(self, selection: Selection) -> None:
        """In every layer, which must drop at least one token."""
        length = selection.start + len(selection.positions[0])
        spans = {i: x._replace(length=length) for i, x in self.state.spans.items() if x.length}
        self.state = self.state._replace(spans=spans, selection=selection)

    def select_rows(self, indices: Sequence[int]) -> None:
        """Row i becomes what row indices[i] was. A row that is wanted twice is forked."""
        self.sync()
        if caches := self.state.caches:
            unclaimed = dict(enumerate(caches))
            chosen = [unclaimed.pop(i) if i in unclaimed else caches[i].fork() for i in indices]
            self.set_state(self.state._replace(caches=tuple(chosen)))

    def read(self, layer: int, like: Tensor) -> list[Tensor]:
        """The layer's keys and, unless it is latent, values, as [B, L, H, D]; or its states."""
        self.sync()
        rows = [_server.read_layer(cache, layer) for cache in self.state.caches]
        return [
            torch.stack([_arrays.from_numpy(row[name], like) for row in rows]) for name in rows[0]
        ]

    def fork(self) -> "Rows":
        self.sync()
        copy = Rows(dict(self.windows), self._layers, self.bits)
        copy.state = self.state._replace(caches=_forks(self.state.caches))
        copy._client, copy._last_step = self._client, self._last_step
        return copy

    def adopt(self, client: Client, cache: Cache, info: CacheInfo) -> None:
        """Starts as one row, which was opened from a saved context."""
        self.windows = {layer: size for layer, size in self.windows.items() if layer in info.keep}
        self.bits = {name: getattr(info, name) for name in self.bits}
        spans = {i: Span(x.first_kept, x.length, x.recurrent) for i, x in info.layers.items()}
        self._client, self.state = client, State((cache,), spans)

    def only_row(self) -> Cache:
        """Opened even if every layer is in the client."""
        self.sync()
        self._open(1)
        return self.state.caches[0]

    def write_state(self, layer: int, state: Tensor, length: int) -> None:
        """Replaces a state of the only row."""
        _server.write_state(self.only_row(), layer, _arrays.to_numpy("state", state), length)
        self.state = self.state._replace(spans={**self.state.spans, layer: Span(0, length, True)})

    def keep_forks(self) -> None:
        """Before a change that truncating cannot undo."""
        undo = self._undo()
        if undo and not undo.forked:
            undo.state = undo.state._replace(caches=_forks(undo.state.caches))
            undo.forked = True

    def sync(self, timeout: float | None = None) -> None:
        """Makes the server hold what `state` says."""
        self.check_usable()
        if self._process != os.getpid():
            self._inherit()
        if self._retired and not self._undo():
            retired, self._retired = self._retired, ()
            _discard(cache for cache in retired if cache not in self.state.caches)
        if self.state.selection:
            self._send_selection(self.state.selection, timeout)
        if not (state := self.state).stale:
            return
        # A model may crop in the middle of its pass.
        if (undo := self._undo()) and any(
            layer in state.refills or self.span(layer).length < span.length
            for layer, span in undo.state.spans.items()
        ):
            self.keep_forks()
        lengths = {layer: self.span(layer).length for layer in state.stale}
        lengths |= {layer: self.span(layer).first for layer in state.refills}
        _server.crop(state.caches, lengths, timeout)
        for layer, (tensors, value_size) in state.refills.items():
            for row, cache in enumerate(state.caches):
                held = (x[row] for x in tensors)
                cache.append(*held, layer=layer, value_size=value_size, timeout=timeout)
        self.state = State(state.caches, state.spans)

    def close(self) -> None:
        self.recover()
        self._closed = True
        caches, self._retired = {*self.state.caches, *self._retired}, ()
        self.state = State(spans=self.state.spans)
        _discard(caches)

    def set_state(self, state: State) -> None:
        self._retired += tuple(set(self.state.caches) - set(state.caches))
        self.state = state

    def _send_selection(self, selection: Selection, timeout: float | None) -> None:
        """Unlike a crop it cannot be made twice, so after a failure the length tells if it was."""
        state, again = self.state, selection.sent
        selection.sent = True
        layer, span = min(state.spans.items())
        if not again or state.caches[0].length(layer, timeout=timeout) != span.length:
            _server.select(
                state.caches, sorted(state.spans), selection.start, selection.positions, timeout
            )
        # That crop cuts nothing, but settles a call that got no answer.
        self.state = State(state.caches, state.spans, frozenset([layer] * again))

    def _undo(self) -> Undo | None:
        return self.transaction.undos.get(self) if self.transaction else None

    def _open(self, batch: int) -> Client:
        if self._client is None or not self.state.caches:
            self._client = _server.client()
            keep = {layer: window - 1 + SLACK for layer, window in self.windows.items()}
            # Forks are on one replica, as one call needs, and move to the next one together.
            first = self._client.cache(keep=keep, **self.bits)
            self.state = State((first, *_forks([first] * (batch - 1))))
        if batch != len(self.state.caches):
            raise _errors.InvalidArgument(
                f"the batch size is {batch}, but the cache holds {len(self.state.caches)} rows; "
                "reset() it, or use batch_repeat_interleave() or batch_select_indices()"
            )
        return self._client

    def _prepare_undo(self, layer: int, after: Span) -> None:
        undo = self._undo()
        if undo is None or undo.forked:
            return
        caches, spans, stale, refills, _ = undo.state
        length = spans.get(layer, _EMPTY).length
        if after.recurrent or (length and after.first > self.first_needed(layer, length)):
            self.keep_forks()
        elif caches:
            spans = {**spans, layer: Span(min(after.first, length), length)}
            undo.state = State(caches, spans, stale | {layer}, refills)

    def _check_same_length(self, layer: int, length: int) -> None:
        """Where the caller runs the layers itself, a pass that it gave up shows in the next one."""
        last, self._last_step = self._last_step, (layer, length)
        if last and last[0] < layer and last[1] != length:
            self._inconsistency = (
                f"layer {layer} is at {length} tokens, but layer {last[0]} at {last[1]}"
            )
            self.check_usable()

    def _inherit(self) -> None:
        """A forked child goes on with forks, as it would with its copy of a local cache."""
        forked = self.state._replace(caches=_forks(self.state.caches))
        self.state, self._retired, self._process = forked, (), os.getpid()


def _forks(caches: Sequence[Cache]) -> tuple[Cache, ...]:
    return tuple([cache.fork() for cache in caches])


def _discard(caches: Iterable[Cache]) -> None:
    """As at the end of a `with`, a cache that cannot be reached is left to expire."""
    for cache in caches:
        cache.__exit__()
