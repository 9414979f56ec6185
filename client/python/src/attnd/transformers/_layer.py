"""One attention layer of a Cache. The server has its keys and values, and this counts them."""

import copy
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin

from attnd import _drop_in
from attnd._errors import FailedPrecondition, InvalidArgument
from attnd.transformers._placeholder import Placeholder
from attnd.transformers._rows import Refill, Rows

# Keys and values.
Pair = tuple[Tensor, Tensor]


class OnServer(Placeholder):
    """A layer's keys or its values, as they were when this was made."""

    layer: "ServerLayer"
    # 0 for keys, 1 for values.
    part: int
    # The positions that DynamicCache would have given, which for a sliding layer are not all.
    positions: range
    version: object

    def contents(self) -> Tensor:
        return self.layer.download(self)


class ServerLayer(CacheLayerMixin):  # type: ignore[no-untyped-call]
    """New tokens wait here from update() to attend(), so that a step is one call.

    Its attributes are replaced and never changed in place, so a copy of them is a snapshot.
    """

    is_croppable = True
    supports_early_init = False

    def __init__(self, rows: Rows, number: int, window: int | None, model: str) -> None:
        # Not the base's __init__, which assigns to `keys` and `values`.
        self.number = number
        self.window = window
        self.is_sliding = window is not None
        self.is_initialized = False
        # generate() turns this off again by assigning to it.
        self.record_past = False
        self._rows = rows
        self._model = model
        # [B, H, L, D].
        self._waiting: Pair | None = None
        # No tokens of k and of v, for their other sizes, dtypes and device.
        self._samples: tuple[Tensor, ...] = ()
        # While recording, the length that crop() must be able to go back to. Once the server has
        # freed keys that this needs, `_history` has them and all later ones, in pieces as sent.
        self._recorded_from = 0
        self._history: tuple[Sequence[Tensor], ...] = ()
        self._downloaded: Pair | None = None
        self._version = object()

    @property
    def keys(self) -> Tensor | None:  # type: ignore[override]
        return self._held(0)  # type: ignore[no-any-return]

    @property
    def values(self) -> Tensor | None:  # type: ignore[override]
        return self._held(1)  # type: ignore[no-any-return]

    @property
    def batch_size(self) -> int:
        return self._samples[0].shape[0] if self._samples else -1

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        self._samples = tuple(x.detach()[:, :, :0].clone() for x in (key_states, value_states))
        self.is_initialized = True

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Pair:
        self._rows.check_usable()
        _drop_in.refuse_gradients(key_states=key_states, value_states=value_states)
        self._check_fit(key_states, value_states)
        first = self._first_visible(self._length())
        k, v = key_states, value_states
        if self._waiting:
            k, v = _joined((self._waiting, (k, v)), dim=2)
        elif not self._rows.transaction:
            # Such as a learned prefix, which goes with the next pass. Its owner may change it.
            k, v = k.clone(), v.clone()
        self._change((k, v))
        positions = range(first, self._length())
        return self._placeholder(0, positions), self._placeholder(1, positions)

    def attend(self, query: Tensor, options: dict[str, Any]) -> Tensor:
        """Appends what is waiting. Cross-attention has nothing after its first step."""
        q, *new = as_sent((query, *(self._waiting or ())), options)
        # Learned queries may be shared by the batch.
        if q.shape[0] < (batch := self.batch_size):
            q = q.expand(batch, -1, -1, -1)
        if new:
            self._record(new)
        tokens = new[0].shape[1] if new else 0
        out = self._rows.step(self.number, tokens, "attention", (q, *new), options)
        self._waiting = None
        return out

    def download(self, tensor: OnServer) -> Tensor:
        """Only between passes. Within one, the model would compute its attention here."""
        if self._rows.transaction:
            raise InvalidArgument(
                f"layer {self.number}'s keys and values are on the server, but {self._model} "
                'computes with them. attnd.transformers.Cache needs attn_implementation="attnd", '
                "and a model that passes what it caches straight to its attention, as one with "
                "latents does after attnd.transformers.patch(); otherwise use the model's own cache"
            )
        self.check_current(tensor)
        if self._downloaded is None:
            pieces = [self._waiting] if self._waiting else []
            if self._rows.span(self.number).length:
                stored = self._rows.read(self.number, self._samples[0])
                sizes = [x.shape[3] for x in self._samples]
                k, v = stored[0].split(sizes, dim=3) if len(stored) == 1 else stored  # type: ignore[no-untyped-call]
                pieces.insert(0, (k.transpose(1, 2), v.transpose(1, 2)))
            self._downloaded = _joined([self._samples, *pieces], dim=2)
        whole = self._downloaded[tensor.part]
        return whole[:, :, whole.shape[2] - len(tensor.positions) :].to(tensor.dtype, copy=True)

    def check_current(self, tensor: OnServer) -> None:
        if tensor.version is not self._version:
            raise FailedPrecondition(
                f"these keys or values were taken from layer {self.number} of {self._model}'s "
                "cache, which has changed since; clone() them first, or use the model's own cache"
            )

    def saved(self) -> dict[str, Tensor]:
        if self._waiting:
            raise FailedPrecondition(
                f"layer {self.number} has keys that no pass of the model has sent to the server "
                "yet; save the cache after one"
            )
        return dict(zip("kv", self._samples, strict=False))

    def restore(self, saved: dict[str, Tensor]) -> None:
        self.lazy_initialization(saved["k"], saved["v"])

    def unstack(self, layers: Sequence[Self]) -> None:
        """Tells the layers whose rows this one has stepped."""
        samples = tuple(x[:1] for x in self._samples)
        for layer in layers:
            layer._samples, layer.is_initialized = samples, self.is_initialized
            layer._change(None)

    def move_to(self, device: torch.device) -> None:
        self._samples = tuple(x.to(device) for x in self._samples)

    def activate_past_recording(self, **kwargs: Any) -> None:
        if not self.record_past:
            self._forget()
        self.record_past = True

    def crop(self, tokens_to_remove: int) -> None:
        length = max(self.get_seq_length() + tokens_to_remove, 0)
        span = self._rows.span(self.number)
        if tokens_to_remove and self._waiting:
            k, v = (x[:, :, : max(length - span.length, 0)] for x in self._waiting)
            self._change((k, v) if k.shape[2] else None)
        if length < span.length:
            self._rows.cut(self.number, length, self._refill(length))
            self._change(None)
        self._forget()

    def check_can_select(self, start: int, length: int) -> None:
        """That it can keep `length` tokens, of which those from `start` on have moved."""
        first = self._rows.span(self.number).first
        if self._waiting or first > min(start, self._rows.first_needed(self.number, length)):
            raise FailedPrecondition(
                f"layer {self.number} has freed keys that {length} tokens need, or has keys that "
                "no pass has sent; for a large tree, call activate_past_recording() on a new cache"
            )

    def selected(self) -> None:
        self._change(None)
        self._forget()

    def reorder_cache(self, beam_idx: Tensor) -> None:
        """The Cache reorders the server's rows, for all layers at once."""

        def chosen(pair: Any) -> Any:
            return tuple(x[beam_idx.to(x.device)] for x in pair)

        self._samples, self._history = chosen(self._samples), tuple(map(chosen, self._history))
        self._change(self._waiting and chosen(self._waiting))

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        # The server counts from the first token, even when it has freed those outside a window.
        return self.get_seq_length() + query_length, 0

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def get_seq_length(self) -> int:
        return self._length()

    def get_max_length(self) -> int:
        return -1

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = copy.copy(self)
        twin._change(self._waiting)
        if id(self._rows) in memo:
            twin._rows = memo[id(self._rows)]
        # A model that loops over its layers adds copies of them to a new cache.
        elif self._rows.state.caches:
            raise InvalidArgument(
                f"layer {self.number} of {self._model}'s cache cannot be copied alone once it is "
                "in use; copy the whole cache, or use the model's own cache"
            )
        else:
            twin.number = self._rows.add_layer(like=self.number)
        return twin

    def _change(self, waiting: Pair | None) -> None:
        self._waiting, self._downloaded, self._version = waiting, None, object()

    def _length(self) -> int:
        waiting = self._waiting[0].shape[2] if self._waiting else 0
        return self._rows.span(self.number).length + waiting

    def _check_fit(self, k: Tensor, v: Tensor) -> None:
        """Takes new samples only if they would differ."""
        if k.ndim != 4 or v.ndim != 4 or k.shape[:3] != v.shape[:3]:
            raise InvalidArgument(
                f"{self._model} caches keys {list(k.shape)} and values {list(v.shape)}, but "
                "attnd.transformers.Cache needs [B, H, L, D] and [B, H, L, Dv]; use the model's "
                "own cache"
            )
        if self._samples and _alike(k, self._samples[0]) and _alike(v, self._samples[1]):
            return
        if self._samples and len(k) != self.batch_size:
            raise InvalidArgument(
                f"the batch size is {len(k)}, but the cache holds {self.batch_size} rows; reset() "
                "it, or use batch_repeat_interleave() or batch_select_indices()"
            )
        self.lazy_initialization(k, v)

    def _record(self, new: Sequence[Tensor]) -> None:
        """Keeps here what crop() may need and this step would free, as DynamicCache would."""
        rows, number = self._rows, self.number
        if not self.record_past:
            self._history = ()
            return
        if not self._history:
            needed = rows.first_needed(number, self._recorded_from)
            if rows.span_after(number, new[0].shape[1]).first <= needed:
                return
            # Undoing the pass drops the history, so it must then find these keys on the server.
            rows.keep_forks()
            if rows.span(number).length:
                self._history = (rows.read(number, new[0]),)
        self._history += ([x.clone() for x in new],)

    def _forget(self) -> None:
        self._recorded_from, self._history = self.get_seq_length(), ()

    def _refill(self, length: int) -> Refill | None:
        """The keys and values that the server needs again to go on from `length`."""
        span, needed = self._rows.span(self.number), self._rows.first_needed(self.number, length)
        if needed >= span.first or needed == length:
            return None
        first = span.length - sum(piece[0].shape[1] for piece in self._history)
        if needed < first:
            raise FailedPrecondition(
                f"layer {self.number} has freed keys, and so cannot go back to {length} tokens; "
                "call activate_past_recording() before the steps to crop, or keep a copy.deepcopy "
                "of the cache"
            )
        tensors = [x[:, needed - first : length - first] for x in _joined(self._history, dim=1)]
        return Refill(tensors, self._samples[0].shape[3] if len(tensors) == 1 else None)

    def _first_visible(self, length: int) -> int:
        return 0 if self.window is None else max(length - self.window + 1, 0)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _held(self, part: int) -> OnServer | None:
        positions = range(self._first_visible(self._length()), self._length())
        return self._placeholder(part, positions, whole=False) if self._samples else None

    def _placeholder(self, part: int, positions: range, *, whole: bool = True) -> OnServer:
        """One for attention is `whole`: as long as the masks, which count from the first token."""
        batch, heads, _, size = (like := self._samples[part]).shape
        shape = (batch, heads, positions.stop if whole else len(positions), size)
        tensor = OnServer.shaped(shape, like.dtype, like.device)
        tensor.layer, tensor.part, tensor.positions = self, part, positions
        tensor.version = self._version
        return tensor


def as_sent(tensors: Sequence[Tensor], options: dict[str, Any]) -> list[Tensor]:
    """q, k and v as [B, L, H, D]. A latent layer's k and v are two parts of its key, and no v."""
    sent = [x.transpose(1, 2) for x in _drop_in.autocast(*tensors)]
    if "value_size" in options and len(sent) == 3:
        return [sent[0], torch.cat(sent[1:], dim=3)]
    return sent


def _alike(x: Tensor, sample: Tensor) -> bool:
    batch, heads, _, size = x.shape
    return (sample.shape, sample.dtype, sample.device) == (
        (batch, heads, 0, size),
        x.dtype,
        x.device,
    )


def _joined(pieces: Any, dim: int) -> Any:
    return tuple(torch.cat(parts, dim) for parts in zip(*pieces, strict=True))
