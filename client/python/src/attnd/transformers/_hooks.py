"""Wrappers of a few methods of Transformers' models, for what its interfaces do not expose.

They leave alone a model that has neither attn_implementation="attnd" nor an attnd cache.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from transformers import EncoderDecoderCache, GenerationMixin, PreTrainedModel

from attnd._errors import FailedPrecondition, InvalidArgument
from attnd.transformers import _gated_delta, _models
from attnd.transformers._cache import Cache
from attnd.transformers._stack import Stack
from attnd.transformers._transaction import atomically

_get_correct_attn_implementation = PreTrainedModel.get_correct_attn_implementation
_set_attn_implementation = PreTrainedModel.set_attn_implementation
_prepare_inputs_for_generation = GenerationMixin.prepare_inputs_for_generation
_wrappers: set[Callable[..., Any]] = set()


def install() -> None:
    for kind, name, wrapper in (
        (PreTrainedModel, "__call__", _as_one_pass(_call)),
        (PreTrainedModel, "get_correct_attn_implementation", _choose_at_loading),
        (PreTrainedModel, "set_attn_implementation", _switch),
        (GenerationMixin, "prepare_inputs_for_generation", _prepare_inputs),
    ):
        setattr(kind, name, wrapper)


def _call(model: PreTrainedModel, /, *args: Any, **kwargs: Any) -> Any:
    return super(PreTrainedModel, model).__call__(*args, **kwargs)


def _as_one_pass(method: Callable[..., Any]) -> Callable[..., Any]:
    """A cache sees each layer's call, but only this wrapper sees whether the pass finished."""

    @functools.wraps(method)
    def wrapper(model: PreTrainedModel, /, *args: Any, **kwargs: Any) -> Any:
        caches = []
        for argument in (*args, *kwargs.values()):
            if isinstance(argument, Stack):
                return _run_stacked(model, argument, method, args, kwargs)
            if _ours(argument):
                caches.append(argument)
        if caches or model.config._attn_implementation == "attnd":
            return _run(model, caches, functools.partial(method, model, *args, **kwargs))
        return method(model, *args, **kwargs)

    _wrappers.add(wrapper)
    return wrapper


# Not recursive, so that torch.compile still takes the model.
@torch.compiler.disable(recursive=False)  # type: ignore[no-untyped-call, untyped-decorator]
def _run(model: PreTrainedModel, caches: list[Any], call: Callable[[], Any]) -> Any:
    return atomically(*_participants(model, caches), call)


@torch.compiler.disable(recursive=False)  # type: ignore[no-untyped-call, untyped-decorator]
def _run_stacked(
    model: PreTrainedModel, stack: Stack, method: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    # As when a model calls its decoder.
    if stack._in_pass():
        return method(model, *args, **kwargs)

    def call() -> Any:
        result = method(model, *args, **stack._begin(model, args, kwargs))
        stack._end()
        return result

    return _run(model, list(stack.caches), call)


def _parts(cache: Any) -> list[Any]:
    if isinstance(cache, EncoderDecoderCache):
        return [cache.self_attention_cache, cache.cross_attention_cache]
    return [cache]


def _ours(argument: object) -> list[Cache]:
    return [part for part in _parts(argument) if isinstance(part, Cache)]


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _participants(model: PreTrainedModel, caches: list[Any]) -> tuple[list[Any], list[Any]]:
    """The rows on the server that a pass may change, and all that holds its context here."""
    if model.config._attn_implementation == "attnd":
        _models.check_can_be_served(model)
    if not caches:
        return [], []
    _models.check_takes_a_cache(model)
    pairs = [cache for cache in caches if isinstance(cache, EncoderDecoderCache)]
    for pair in pairs:
        for cross in _ours(pair.cross_attention_cache):
            cross._serve_cross_attention()
    ours = [part for cache in caches for part in _ours(cache)]
    for part in ours:
        if part._restored:
            part._fit_to(_models.layer_devices(model), _gated_delta.patched_layers(model))
    rows = [part._rows for part in ours]
    parts = [part for cache in caches for part in _parts(cache)]
    return rows, pairs + parts + _models.modules_with_states(model)


@functools.wraps(_get_correct_attn_implementation)
def _choose_at_loading(self: PreTrainedModel, *args: Any, **kwargs: Any) -> str:
    chosen: str = _get_correct_attn_implementation(self, *args, **kwargs)
    if chosen == "attnd":
        kind: Any = type(self)
        _models.refuse_in_class_tables(kind)
        # Libraries that wrap a model may call its forward() directly.
        if kind.forward not in _wrappers:
            kind.forward = _as_one_pass(kind.forward)
    return chosen


@functools.wraps(_set_attn_implementation)
def _switch(self: PreTrainedModel, attn_implementation: Any, *args: Any, **kwargs: Any) -> None:
    """Transformers only logs that a model cannot switch, and goes on computing locally."""
    chosen = attn_implementation
    if (chosen.get("") if isinstance(chosen, dict) else chosen) == "attnd":
        _models.check_can_switch(self)
    _set_attn_implementation(self, attn_implementation, *args, **kwargs)


@functools.wraps(_prepare_inputs_for_generation)
def _prepare_inputs(self: Any, input_ids: Any, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("is_first_iteration"):
        if isinstance(cache := kwargs.get("cache"), Stack):
            _check_uses_the_cache(self, kwargs)
            kwargs |= cache._start_generating(kwargs)
        elif _ours(cache):
            _check_uses_the_cache(self, kwargs)
            _check_prompt_is_new(self, input_ids, kwargs)
        if not self.config.is_encoder_decoder:
            _check_prompt_end(self.config.get_text_config(), kwargs.get("attention_mask"))
    prepare: Callable[..., Any] = _prepare_inputs_for_generation
    return prepare(self, input_ids, *args, **kwargs)


def _check_uses_the_cache(model: Any, inputs: dict[str, Any]) -> None:
    if inputs.get("use_cache") is False:
        raise InvalidArgument(
            f"with use_cache=False, {type(model).__name__} would add the whole text to the cache "
            "at every step; pass use_cache=True, or use the model's own cache"
        )


def _check_prompt_is_new(model: Any, input_ids: torch.Tensor, inputs: dict[str, Any]) -> None:
    """A generate() that failed leaves its whole passes behind. Repeated, it would add to them."""
    held, new = int(inputs["cache"].get_seq_length()), inputs.get("next_sequence_length")
    if new is None and model.config.is_encoder_decoder:
        mask = inputs.get("decoder_attention_mask")
        new = (input_ids if mask is None else mask).shape[1] - held
    if held and new is not None and new <= 0:
        raise FailedPrecondition(
            f"the cache holds {held} tokens, which leaves none of the prompt's {held + int(new)} "
            f"to compute; pass all those that it holds and one more, or crop({int(new) - 1}) or "
            "reset() it"
        )


def _check_prompt_end(config: Any, real: Any) -> None:
    """generate() reads a row's last token. One that sees no key has no result to match."""
    if config._attn_implementation != "attnd" or getattr(real, "ndim", None) != 2:
        return
    # A token may be the first of its chunk.
    chunked = getattr(config, "attention_chunk_size", None)
    reach = 1 if chunked else getattr(config, "sliding_window", None)
    if reach and (real.any(dim=1) > real[:, -reach:].any(dim=1)).any():
        raise InvalidArgument(
            f"a prompt ends in so much padding that {config.model_type}'s local attention sees "
            "nothing else there; use padding on the left"
        )
