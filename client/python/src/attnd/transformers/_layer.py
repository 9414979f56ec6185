"""One attention layer of a Cache: its keys and values are on the server, and only counted here."""

from typing import Any

from torch import Tensor
from transformers.cache_utils import CacheLayerMixin

from attnd import _drop_in
from attnd._errors import InvalidArgument
from attnd.transformers._rows import Rows
from attnd.transformers._stand_in import StandIn


class OnServer(StandIn):
    """All of a layer's keys, or all of its values."""

    layer: "ServerLayer"

    def contents(self) -> Tensor:
        raise InvalidArgument(
            f"layer {self.layer.number}'s keys and values are on the server, but something here "
            'computes with them. attnd.transformers.Cache needs attn_implementation="attnd", and a '
            "model that passes what it caches straight to its attention"
        )


class ServerLayer(CacheLayerMixin):  # type: ignore[no-untyped-call]
    """New tokens wait here from update() to attend(), so that a step is one call."""

    is_croppable = True
    supports_early_init = False

    def __init__(self, rows: Rows, number: int, *, is_sliding: bool) -> None:
        # Not the base's __init__, which assigns to `keys` and `values`.
        self.number = number
        self.is_sliding = is_sliding
        self.is_initialized = False
        self._rows = rows
        self._length = 0
        self._new: list[Tensor] = []
        # No tokens of k and of v, for their other sizes, dtypes and device.
        self._samples: list[Tensor] = []

    @property
    def keys(self) -> Tensor | None:  # type: ignore[override]
        return self._stand_in(self._samples[0]) if self._samples else None

    @property
    def values(self) -> Tensor | None:  # type: ignore[override]
        return self._stand_in(self._samples[1]) if self._samples else None

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        self._samples = [x.detach()[:, :, :0].clone() for x in (key_states, value_states)]
        self.is_initialized = True

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        self._rows.check_usable()
        if self._new:
            raise InvalidArgument(
                f"layer {self.number}'s last keys never reached attnd's attention, so the cache "
                'lacks them; load the model with attn_implementation="attnd", and reset() the cache'
            )
        self.lazy_initialization(key_states, value_states)
        self._new = [key_states, value_states]
        return self._stand_in(key_states), self._stand_in(value_states)

    def attend(self, q: Tensor, options: dict[str, Any]) -> Tensor:
        """Appends what is waiting. Cross-attention has nothing after its first step."""
        new, self._new = self._new, []
        k, v = [_drop_in.autocast(x).transpose(1, 2) for x in new] or (None, None)
        with self._rows.step(len(q)) as (client, caches):
            out: Tensor = client.attention(q, k, v, caches=caches, layer=self.number, **options)
            self._length += new[0].shape[2] if new else 0
        return out

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove and self._length:
            length = max(self._length + int(tokens_to_remove), 0)
            with self._rows.step(len(self._rows.caches)) as (_, caches):
                for cache in caches:
                    cache.truncate(length, self.number)
            self._length = length

    def reorder_cache(self, beam_idx: Tensor) -> None:
        """The Cache reorders the rows, for all layers at once."""
        self._samples = [x[beam_idx.to(x.device)] for x in self._samples]

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        # The server counts from the first token, even when it has freed those outside a window.
        return self._length + query_length, 0

    def get_seq_length(self) -> int:
        return self._length

    def get_max_length(self) -> int:
        return -1

    def _stand_in(self, like: Tensor) -> OnServer:
        batch, heads, _, size = like.shape
        length = self._length + (self._new[0].shape[2] if self._new else 0)
        tensor = OnServer.shaped((batch, heads, length, size), like.dtype, like.device)
        tensor.layer = self
        return tensor
