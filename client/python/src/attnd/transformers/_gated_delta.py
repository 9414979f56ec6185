"""Serves gated delta layers, for which Transformers has no interface.

Such a layer calls two functions of its model's file. Each is replaced by one that goes to the
server while a patched layer is running, and to the original otherwise.
"""

import functools
import sys
from collections.abc import Callable
from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from attnd import _drop_in
from attnd._errors import FailedPrecondition, InvalidArgument
from attnd.transformers import _models, _server
from attnd.transformers._cache import Cache
from attnd.transformers._stack import Stack

_RULES = {
    "torch_chunk_gated_delta_rule",
    "torch_recurrent_gated_delta_rule",
    # Kimi's have a gate per channel.
    "chunk_kimi_delta_attention",
    "recurrent_kimi_delta_attention",
}


@dataclass
class _Call:
    """A patched layer's forward that is under way."""

    layer: Any
    cache: Any
    served: bool = False


_call: ContextVar[_Call | None] = ContextVar("attnd_gated_delta_call", default=None)


def patch(layer: torch.nn.Module) -> bool:
    """Whether it is a gated delta layer."""
    rules = _rules_of(type(layer))
    for file, name in rules:
        if not _models.is_partial_of(_rule, getattr(file, name)):
            _divert(file, name)
    if rules and not _models.is_partial_of(_forward, layer.forward):
        layer.forward = functools.partial(_forward, layer, layer.forward)
    return bool(rules)


def patched_layers(model: torch.nn.Module) -> set[int]:
    layers: list[Any] = [x for x in model.modules() if _models.is_partial_of(_forward, x.forward)]
    return {layer.layer_idx for layer in layers}


def _rules_of(kind: type) -> list[tuple[ModuleType, str]]:
    return [
        (sys.modules[base.__module__], name)
        for base in kind.__mro__
        for name in _RULES & _models.names_used(vars(base).get("forward"))
    ]


def _divert(file: ModuleType, name: str) -> None:
    original = getattr(file, name)
    setattr(file, name, functools.update_wrapper(functools.partial(_rule, original), original))


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _forward(
    layer: torch.nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    cache = next((x for x in (*args, *kwargs.values()) if isinstance(x, Cache | Stack)), None)
    call = _Call(layer, cache)
    # A context of its own, as Ctrl-C could keep a `finally` from resetting the variable.
    context = copy_context()
    context.run(_call.set, call)
    result = context.run(forward, *args, **kwargs)
    if not call.served:
        raise FailedPrecondition(
            f"{type(layer).__name__} ran without calling its delta rule, so the server did not "
            "compute it; has another library replaced its forward?"
        )
    return result


def _rule(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if (call := _call.get()) is None:
        return original(*args, **kwargs)
    call.served = True
    return _serve(call, *args, **kwargs)


def _serve(
    call: _Call,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    **unused: Any,
) -> tuple[Tensor, Tensor | None]:
    """Tensors are [B, L, H, ...]."""
    _drop_in.refuse_gradients(
        query=query, key=key, value=value, g=g, beta=beta, initial_state=initial_state
    )
    if cu_seqlens is not None:
        raise InvalidArgument(
            "a patched layer got cu_seq_lens_q, but takes one sequence a row; pad the batch"
        )
    inputs = (query, key, value, g, beta)
    options: dict[str, Any] = {"layout": "blhd", "l2norm": use_qk_l2norm_in_kernel}
    number = call.layer.layer_idx
    if call.cache is not None and call.cache.layers[number].claim_for_server(initial_state):
        out = call.cache._rows.step(number, query.shape[1], "gated_delta", inputs, options)
        # The model stores a state whatever happens, so it gets one with nothing in it.
        return out, query.new_empty(len(query), 0)
    out, state = _server.client().gated_delta(*inputs, initial_state=initial_state, **options)
    return out, state if output_final_state else None
