"""The Transformers cache whose contents stay on the server."""

import contextlib
import copy
from collections.abc import Callable, Container, Iterable, Mapping
from functools import partial
from typing import Any, Self

import torch
from transformers import PreTrainedConfig, cache_utils

from attnd import _client, _errors
from attnd._caches import _cache_calls, _contexts
from attnd._errors import FailedPrecondition, InvalidArgument
from attnd._operations._reports import ContextInfo
from attnd._tensors import _values
from attnd.transformers import _context, _server
from attnd.transformers._layer import ServerLayer
from attnd.transformers._rows import Rows, Selection
from attnd.transformers._stack import Stack
from attnd.transformers._state_layer import StateLayer
from attnd.transformers._transaction import atomically

_SERVED = (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer)


class Cache(cache_utils.Cache):
    """Keeps a model's keys and values on the server, and the states of its patched layers.

    A call of a model that fails leaves it as it was. Close it, or use it in a `with`; one that is
    dropped is freed soon after it is collected. copy.deepcopy forks it.
    """

    def __init__(
        self,
        config: PreTrainedConfig,
        *,
        key_bits: int | None = None,
        value_bits: int | None = None,
        offloading: bool = False,
    ) -> None:
        """Nothing is opened until the first step.

        Args:
            config: The model's.
            key_bits, value_bits: 8 has the server store keys, or values, in 8 bits. Latents follow
                key_bits. Default: as the model makes them.
            offloading: Must be False. Models pass it when they make a cache of this class.
        """
        if not isinstance(config, PreTrainedConfig):
            raise InvalidArgument(f"config is a {type(config).__name__}, but must be model.config")
        if offloading:
            raise _values.refusal("offloading", offloading, "False: the keys are on the server")
        super().__init__(layers=[])
        self._config, self._bits = config, {"key_bits": key_bits, "value_bits": value_bits}
        _cache_calls.option_fields(self._bits)
        self._start()

    def _start(self) -> None:
        try:
            usual: list[Any] = cache_utils.DynamicCache(config=self._config).layers
        except AttributeError as error:
            raise InvalidArgument(
                f"the config of {self._config.model_type} does not say what layers a cache needs "
                f"({error}); use the model's own cache"
            ) from error
        windows = {i: x.sliding_window for i, x in enumerate(usual) if hasattr(x, "sliding_window")}
        # A layer that borrows another's keys reads them after that one's step would free them.
        borrows = any(isinstance(layer, cache_utils.DummyLayer) for layer in usual)
        rows = Rows({} if borrows else dict(windows), len(usual), self._bits)
        model = self._config.model_type
        layers: list[Any] = []
        for i, layer in enumerate(usual):
            if type(layer) in _SERVED:
                layers.append(ServerLayer(rows, i, windows.get(i), model))
            elif type(layer) is cache_utils.LinearAttentionLayer:
                layers.append(StateLayer(layer.number_of_states))
            elif type(layer) is cache_utils.DummyLayer:
                layers.append(layer)
            else:
                raise InvalidArgument(
                    f"layer {i} of {model} needs a {type(layer).__name__}, which "
                    "attnd.transformers.Cache does not offer; use the model's own cache"
                )
        self._rows, self.layers = rows, layers
        # From the opening of a saved context until the first pass, which shows the model.
        self._restored = False

    @classmethod
    def open(cls, config: PreTrainedConfig, name: str, *, timeout: float | None = None) -> Self:
        """A cache of one row that starts as the saved context.

        Raises:
            attnd.NotFound: No context has that name.
            attnd.InvalidArgument: It is of a model with another shape than `config`'s.
        """
        cache, client = cls(config), _server.client()
        opening = partial(_contexts.open_named, client._connections, name)
        cache._adopt(client, client._run(opening, timeout))
        return cache

    @classmethod
    def open_prefix(
        cls,
        config: PreTrainedConfig,
        tokens: Any,
        *,
        model: str,
        key_bits: int | None = None,
        value_bits: int | None = None,
        timeout: float | None = None,
    ) -> Self:
        """A cache with the longest prefix of `tokens` that a context saved as `model` can give.

        It leaves at least one token to compute, and is empty if nothing matches. get_seq_length()
        tells how many it holds. generate() takes it with all of `tokens`. The bits are for an empty
        one: a context has its own.
        """
        cache, client = cls(config, key_bits=key_bits, value_bits=value_bits), _server.client()
        given = {"tokens": tokens, "model": model, "leave_tokens": 1, "keep": None}
        opening = partial(_contexts.open_prefix, client._connections, given)
        cache._adopt(client, client._run(opening, timeout))
        return cache

    @staticmethod
    def stack(caches: Iterable["Cache"]) -> Stack:
        """A cache whose rows are those caches, of one row each or empty, and of any lengths.

        A pass with it adds each row's tokens to that row's cache, without the padding, and changes
        all of them or none. Making one calls no server, so each step may have its own.
        """
        members = list(caches) if isinstance(caches, Iterable) else []
        if not members or not all(isinstance(cache, Cache) for cache in members):
            raise _values.refusal(
                "caches", caches, "a list of one or more attnd.transformers.Cache"
            )
        if len(set(map(id, members))) < len(members):
            raise InvalidArgument("caches has one cache twice; make one of them a copy.deepcopy")
        first = members[0]
        _context.check_is_whole(first._config, "stacked")
        for i, cache in enumerate(members):
            if cache._config is not first._config or len(cache) != len(first):
                shapes = (_context.shape(x._config, x.layers) for x in (cache, first))
                _context.check_shape(f"caches[{i}]", *shapes)
        return Stack(members)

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
        """Saves a cache of one row, its states in the client too, as attnd.Cache.save does."""
        given = dict(locals())
        self._check_can_be_saved(tokens)
        given["client_state"] = _context.encode(self._config, self.layers)
        given["whole_only"] = _context.matches_only_whole(self._config, self.layers)
        for number, layer in enumerate(self.layers):
            # A state that was taken back has left an old one on the server, of another length.
            if isinstance(layer, StateLayer) and (span := self._rows.span(number)).recurrent:
                state: Any = layer.recurrent_states[0]
                if span.length != (length := int(layer.get_seq_length())):
                    self._rows.write_state(number, state[0].float(), length)
        row = self._rows.only_row()
        saving = partial(_contexts.save, row._handle, given)
        return row._run(saving, _contexts.save_timeout(timeout, row._timeout))

    @property
    def draining(self) -> bool:
        """Whether a reply has said that the server is stopping, and this cache will be lost."""
        return any(cache.draining for cache in self._rows.state.caches)

    @property
    def batch_size(self) -> int:
        """-1 while it is empty."""
        return max((getattr(layer, "batch_size", -1) for layer in self.layers), default=-1)

    @property
    def is_compileable(self) -> bool:
        """Or generate() would compile a model whose layers are all recurrent."""
        return False

    def close(self) -> None:
        """Frees what the server holds. What cannot be reached is left to expire."""
        self._rows.close()

    def reset(self) -> None:
        """Frees what the server holds, and starts again as a new cache."""
        self.close()
        self._start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        memo[id(self._rows)], memo[id(self._config)] = self._rows.fork(), self._config
        twin = copy.copy(self)
        twin.__dict__ = copy.deepcopy(vars(self), memo)
        return twin

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def get_seq_length(self, layer_idx: int = 0) -> int:
        self._rows.recover()
        return int(super().get_seq_length(layer_idx))

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        """Row i becomes what row beam_idx[i] was. Rows that are chosen twice share their pages."""
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(max(self.batch_size, 0)).repeat_interleave(repeats))

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        self._change(partial(self._select_rows, indices))

    def activate_past_recording(self, **kwargs: Any) -> None:
        """Lets crop() undo the steps that follow. States then stay in the client."""
        self._change(partial(self._record, kwargs))

    def crop(self, tokens_to_remove: int) -> None:
        """Removes the last `-tokens_to_remove` tokens. One that is refused changes nothing."""
        if tokens_to_remove > 0:
            raise _values.refusal("tokens_to_remove", tokens_to_remove, "0 or negative")
        self._change(partial(self._crop, int(tokens_to_remove)))

    def select(self, start: int, positions: Any) -> None:
        """Of the tokens from `start` on, keeps those at `positions`: a speculative tree's branch.

        The positions count from the first token and rise: [n] for every row, or [B, n]. Nothing is
        sent again. One that is refused changes nothing.
        """
        self._check_between_passes("select tokens")
        self._change(partial(self._select_tokens, _values.integer("start", start), positions))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _change(self, action: Callable[[], None]) -> None:
        atomically([self._rows], [self], action)
        # The change has committed, so a failure here is left for the next use to raise.
        with contextlib.suppress(_errors.Error):
            self._rows.sync()

    def _select_rows(self, indices: torch.Tensor) -> None:
        if (count := self.batch_size) < 0:
            return
        try:
            chosen: Any = torch.arange(count)[torch.as_tensor(indices).cpu()]
        except IndexError as error:
            raise InvalidArgument(f"the cache holds {count} rows: {error}") from None
        if chosen.ndim != 1 or not len(chosen):
            raise _values.refusal("indices", indices, "a list that chooses at least one row")
        self._rows.select_rows(chosen.tolist())
        super().reorder_cache(chosen)

    def _select_tokens(self, start: int, positions: Any) -> None:
        layers = [x for x in self.layers if isinstance(x, ServerLayer) and x.get_seq_length()]
        held = {layer.get_seq_length() for layer in layers}
        if len(held) != 1 or any(isinstance(layer, StateLayer) for layer in self.layers):
            raise FailedPrecondition(
                "select() needs a cache that is not empty, and whose layers are all attention of "
                "one length: a recurrent state cannot leave tokens out"
            )
        rows = _read_positions(positions, range(start, end := max(held)), self.batch_size)
        if (length := start + len(rows[0])) < end:
            for layer in layers:
                layer.check_can_select(start, length)
            self._rows.select_tokens(Selection(start, rows))
            for layer in layers:
                layer.selected()

    def _record(self, options: dict[str, Any]) -> None:
        # Windows then free nothing, so crop() can go back any distance, and again after that.
        # generate() passes options: it needs no more than to go back as far as its last crop().
        if not self._rows.state.caches and not options:
            self._rows.windows = {}
        for number in range(len(self.layers)):
            self._take_back(number)
        super().activate_past_recording(**options)  # type: ignore[no-untyped-call]

    def _crop(self, tokens_to_remove: int) -> None:
        for number, layer in enumerate(self.layers):
            if isinstance(layer, StateLayer) and not layer.can_remove(-tokens_to_remove):
                raise FailedPrecondition(
                    f"layer {number} has a recurrent state, and no record of it from "
                    f"{-tokens_to_remove} tokens ago; call activate_past_recording("
                    "recurrent_states_to_keep=n) before the steps to crop, or keep a copy.deepcopy "
                    "of the cache"
                )
        super().crop(tokens_to_remove)

    def _check_between_passes(self, action: str) -> None:
        self._rows.check_usable()
        if self._rows.transaction:
            raise FailedPrecondition(f"a cache cannot {action} during a pass of its model")

    def _check_can_be_saved(self, tokens: Any) -> None:
        self._check_between_passes("be saved")
        _context.check_is_whole(self._config, "saved")
        if len(self.layers) != len(Cache(self._config).layers):
            raise InvalidArgument(
                f"{self._config.model_type} adds layers to its cache, so that cannot be saved"
            )
        if self.batch_size < 0:
            raise FailedPrecondition("the cache is empty; run the model with it before saving it")
        if self.batch_size != 1:
            raise FailedPrecondition(
                f"the cache holds {self.batch_size} rows, but a context is one; choose it with "
                "batch_select_indices(), in a copy.deepcopy if the others are still needed"
            )
        counted = (x for x in self.layers if isinstance(x, ServerLayer | StateLayer))
        held = max(int(layer.get_seq_length()) for layer in counted)
        if tokens is not None and (count := len(_contexts.token_ids(tokens))) != held:
            hint = "; generate() does not take in its last token" * (count == held + 1)
            raise InvalidArgument(f"there are {count} tokens, but the cache holds {held}{hint}")

    def _adopt(self, client: _client.Client, opened: _contexts.Opened) -> None:
        with contextlib.ExitStack() as unless_adopted:
            row = unless_adopted.enter_context(_client.Cache(opened.handle))
            if opened.name:
                _context.restore(self._config, self.layers, opened.name, opened.client_state)
                self._rows.adopt(client, row, opened.contents)
                self._restored = True
                unless_adopted.pop_all()

    def _fit_to(self, devices: Mapping[int, torch.device], patched: Container[int]) -> None:
        """Puts each state of a saved context where this model's layer looks for it."""
        for number, layer in enumerate(self.layers):
            if number not in patched:
                self._take_back(number)
            if isinstance(layer, ServerLayer | StateLayer) and number in devices:
                layer.move_to(devices[number])
        self._restored = False

    def _take_back(self, number: int) -> None:
        if isinstance(layer := self.layers[number], StateLayer) and layer.on_server:
            empty: Any = layer.recurrent_states[0]
            layer.take_back(self._rows.read(number, like=empty)[0])

    def _serve_cross_attention(self) -> None:
        """The config's windows are those of the decoder's own attention."""
        if not self._rows.state.caches:
            self._rows.windows = {}
            for layer in self.layers:
                if isinstance(layer, ServerLayer):
                    layer.window, layer.is_sliding = None, False

    def _length(self) -> int:
        """By an attention layer if there is one, as a state's count may be on a GPU."""
        self._rows.recover()
        counting = (x for kind in (ServerLayer, StateLayer) for x in self.layers if type(x) is kind)
        return int(next(counting).get_seq_length())


def _read_positions(positions: Any, allowed: range, batch: int) -> list[list[int]]:
    """For each row."""
    if not 0 <= allowed.start <= allowed.stop:
        raise _values.refusal("start", allowed.start, f"from 0 to the length, {allowed.stop}")
    given = positions.tolist() if hasattr(positions, "tolist") else positions
    nested = _values.is_sequence(given) and len(given) and _values.is_sequence(given[0])
    rows = [_values.int32s("positions", row) for row in (given if nested else [given] * batch)]
    rising = all(row == sorted(set(row)) and all(x in allowed for x in row) for row in rows)
    if not rising or [len(row) for row in rows] != [len(rows[0])] * batch:
        needed = f"[n] or [{batch}, n], and rise from {allowed.start} to below {allowed.stop}"
        raise _values.refusal("positions", positions, needed)
    return rows
