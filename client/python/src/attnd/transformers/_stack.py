"""Several caches as the rows of one batch.

The model sees rows that are as long as the longest. The server sees each cache at its own length,
and no padding, so a cache ends as if it had stepped alone.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers import PreTrainedModel, cache_utils

from attnd._errors import FailedPrecondition, InvalidArgument
from attnd.transformers import _models
from attnd.transformers._layer import ServerLayer
from attnd.transformers._stacked_rows import StackedRows
from attnd.transformers._state_layer import StateLayer


class Stack(cache_utils.Cache):
    """What Cache.stack() gives. It holds nothing between passes, and needs no closing."""

    def __init__(self, caches: Sequence[Any]) -> None:
        super().__init__(layers=list(caches[0].layers))
        self.caches = tuple(caches)
        self._model = caches[0]._config.model_type
        # During a pass.
        self._rows: StackedRows | None = None

    @property
    def batch_size(self) -> int:
        return len(self.caches)

    @property
    def is_compileable(self) -> bool:
        return False

    @property
    def is_croppable(self) -> bool:
        return False

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def get_seq_length(self, layer_idx: int = 0) -> int:
        """That of the longest cache."""
        if (rows := self._in_pass()) is None:
            return max(self._lengths())
        # Such a layer takes positions from the answer, and not from position_ids.
        if rows.stepped and not rows.aligned:
            _models.refuse_stack(self._model, "asks for one length of all rows")
        return int(super().get_seq_length(layer_idx))

    def update(self, *args: Any, **kwargs: Any) -> Any:
        if self._in_pass() is None:
            self._refuse()
        return super().update(*args, **kwargs)

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise InvalidArgument(
            "a stack only steps its caches, in a call of a model; to change or copy them, or for "
            "beams or assisted decoding, use the caches themselves"
        )

    crop = reset = reorder_cache = activate_past_recording = __deepcopy__ = _refuse
    batch_repeat_interleave = batch_select_indices = _refuse

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _in_pass(self) -> StackedRows | None:
        return self._rows if self._rows and self._rows.in_pass() else None

    def _lengths(self) -> list[int]:
        return [cache._length() for cache in self.caches]

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _begin(
        self, model: PreTrainedModel, args: Sequence[Any], inputs: Mapping[str, Any]
    ) -> dict[str, Any]:
        """Gives the model's keyword arguments for this pass."""
        if len(args) > 1:
            raise InvalidArgument("with a stack, name every argument of the model but the first")
        tokens: Any = args[0] if args else inputs.get("input_ids")
        tokens = inputs.get("inputs_embeds") if tokens is None else tokens
        if getattr(tokens, "ndim", 0) < 2:
            raise InvalidArgument("a pass with a stack needs input_ids or inputs_embeds of [B, L]")
        self._check_batch(tokens)
        held = self._lengths()
        real = _real_tokens(inputs.get("attention_mask"), held, tokens.shape[1])
        if not real.any():
            raise InvalidArgument("attention_mask says that every token of the pass is padding")
        rows = StackedRows([cache._rows for cache in self.caches], held, real, self._model)
        self._rows = rows
        self.layers = [
            self._stacked(number, layers, rows)
            for number, layers in enumerate(zip(*(x.layers for x in self.caches), strict=True))
        ]
        inputs = {**inputs, "attention_mask": None}
        attends = any(isinstance(layer, ServerLayer) for layer in self.layers)
        if attends and not _models.takes_positions(type(model).forward):
            _models.refuse_stack(self._model, "takes no position_ids")
        if attends and inputs.get("position_ids") is None:
            positions = torch.tensor(held)[:, None] + (real.cumsum(dim=1) - 1).clamp(min=0)
            inputs["position_ids"] = positions.to(tokens.device)
        return inputs

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _end(self) -> None:
        """Gives each cache its part of what the pass has left in the client."""
        for number, layer in enumerate(self.layers):
            if isinstance(layer, ServerLayer | StateLayer):
                layer.unstack([cache.layers[number] for cache in self.caches])
        self._rows, self.layers = None, list(self.caches[0].layers)

    def _stacked(self, number: int, layers: Sequence[Any], rows: StackedRows) -> Any:
        for i, layer in enumerate(layers):
            if getattr(layer, "record_past", False) or getattr(layer, "_waiting", None):
                raise FailedPrecondition(
                    f"caches[{i}] records its past, or has keys that no pass has sent yet, so it "
                    "cannot step in a stack"
                )
        if isinstance(first := layers[0], ServerLayer):
            return ServerLayer(rows, number, first.window, self._model)
        if not isinstance(first, StateLayer):
            return first
        if rows.padded:
            raise InvalidArgument(
                f"padding would enter the states of {self._model}, so the rows of a stack must "
                "add as many tokens each; give each cache all but the last of its tokens alone"
            )
        return StateLayer.stack(layers)

    def _start_generating(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """generate() cuts all prompts where the longest cache ends. This cuts each at its own."""
        held, mask = self._lengths(), inputs.get("attention_mask")
        if (past_longest := inputs.get("next_sequence_length")) is None:
            # generate() drops a mask that is all ones, which _real_tokens() would have refused.
            if mask is None and len(set(held)) > 1:
                raise InvalidArgument(
                    f"the caches hold {held} tokens, so generate() needs the whole prompts, and no "
                    "prefill_chunk_size"
                )
            return {}
        if mask is None:
            mask = torch.ones(len(held), max(held) + past_longest, dtype=torch.bool)
        self._check_batch(mask)
        real = mask.to("cpu", torch.bool)
        new = real & (real.cumsum(dim=1) > torch.tensor(held)[:, None])
        for i in (~new[:, -1]).nonzero()[:, 0].tolist():
            raise FailedPrecondition(
                f"caches[{i}] holds {held[i]} tokens, so its prompt of {int(real[i].sum())} must "
                "have them all and end in one more; pad the prompts on the left"
            )
        new = new[:, int(new.any(dim=0).nonzero()[0]) :]
        return {"next_sequence_length": new.shape[1], "attention_mask": new}

    def _check_batch(self, rows: Tensor) -> None:
        if len(rows) != len(self.caches):
            raise InvalidArgument(
                f"the batch size is {len(rows)}, but the stack has {len(self.caches)} caches"
            )
        for i, cache in enumerate(self.caches):
            if cache.batch_size > 1:
                raise InvalidArgument(
                    f"caches[{i}] holds {cache.batch_size} rows, but each cache of a stack is one"
                )


def _real_tokens(mask: Any, held: list[int], tokens: int) -> Tensor:
    """[B, L] on the CPU: which of a pass's tokens are not padding."""
    if mask is None:
        return torch.ones(len(held), tokens, dtype=torch.bool)
    shape = list(getattr(mask, "shape", ()))
    if len(shape) != 2 or shape[0] != len(held) or shape[1] < tokens:
        raise InvalidArgument(
            f"attention_mask has shape {shape}, but with this stack and pass needs "
            f"[{len(held)}, {tokens} or more]"
        )
    real: Tensor = mask.to("cpu", torch.bool)
    earlier = shape[1] - tokens
    if earlier and (counts := real[:, :earlier].sum(dim=1).tolist()) != held:
        raise InvalidArgument(
            f"attention_mask has {counts} tokens before this pass's, but the caches hold {held}"
        )
    return real[:, earlier:]
