"""The attention interface: one layer's call, as a request to the server."""

import math
from typing import Any

import torch
from torch import Tensor

from attnd import _drop_in
from attnd._errors import InvalidArgument
from attnd.transformers import _latent, _server
from attnd.transformers._layer import OnServer, as_sent
from attnd.transformers._masks import Pattern


@torch.compiler.disable  # type: ignore[untyped-decorator]
def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    position_bias: Tensor | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes [B, H, L, D] tensors, and gives [B, L, H, D] and no weights."""
    sinks = s_aux if sinks is None else sinks
    _refuse_unserved(module, attention_mask, sinks, others)
    _drop_in.refuse_dropout("the attention dropout", dropout)
    if latents := _latent.behind(key, value):
        scaling = query.shape[3] ** -0.5 if scaling is None else scaling
        query, key, value = latents.absorb(query), latents.latent, latents.rotary
    _drop_in.refuse_gradients(
        query=query, key=key, value=value, mask=attention_mask, bias=position_bias, sinks=sinks
    )
    if attention_mask is None:
        causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
        options = _without_a_mask(bool(causal), sliding_window)
    else:
        options = _from_mask(attention_mask, lengths_allowed=not isinstance(key, OnServer))
    # T5 gives its cross-attention a bias of zeros.
    if position_bias is not None and position_bias.any():
        options["mask"] = _with_bias(options.get("mask"), position_bias)
    options |= {"layout": "blhd", "scale": scaling, "softcap": softcap, "sinks": sinks}
    if latents:
        options["value_size"] = key.shape[3]
    out = _send(module, query, key, value, options)
    return latents.project(out) if latents else out, None


def _send(
    module: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]
) -> Tensor:
    if isinstance(key, OnServer):
        _check_from_one_layer(module, key, value)
        _place_queries(key.positions, query.shape[2], options)
        return key.layer.attend(query, options)

    if (count := _keys_in_use(query.shape[2], key.shape[2], options)) < key.shape[2]:
        key, value = key[:, :, :count], value[:, :, :count]
        _keep_first_keys(count, options)
    q, *kv = as_sent((query, key, value), options)
    # Learned queries may be shared by the batch.
    q = q.expand(max(q.shape[0], key.shape[0]), -1, -1, -1)
    out: Tensor = _server.client().attention(q, *kv, **options)
    return out


def _check_from_one_layer(module: torch.nn.Module, key: OnServer, value: Tensor) -> None:
    paired = isinstance(value, OnServer) and value.layer is key.layer
    if not paired or (key.part, getattr(value, "part", None)) != (0, 1):
        raise InvalidArgument(
            f"{type(module).__name__} attends to cached keys with other values than theirs, which "
            "attnd.transformers.Cache does not offer; use the model's own cache"
        )
    key.layer.check_current(key)


def _place_queries(positions: range, queries: int, options: dict[str, Any]) -> None:
    """Among the keys at those positions of a cache."""
    left = (options.get("window") or (None,))[0]
    first_query = options.pop("q_offset", positions.stop - queries)
    # Left out where it changes nothing, so that each step has the options of the last.
    if first_query != positions.stop - queries and (options.get("causal") or options.get("window")):
        options["q_offset"] = first_query
    # DynamicCache drops the keys that leave a window, even if the model's mask shows them.
    if not positions.start or (left is not None and first_query - left >= positions.start):
        return
    mask = options.get("mask")
    kept = torch.arange(positions.stop, device=None if mask is None else mask.device)
    kept = kept >= positions.start
    if mask is None:
        options["mask"] = kept
    else:
        mask = _drop_in.stored(mask)
        options["mask"] = mask & kept if mask.dtype == torch.bool else mask.where(kept, -math.inf)


def _keys_in_use(queries: int, keys: int, options: dict[str, Any]) -> int:
    """No query sees a key past these, such as the slots of a static cache that are still empty."""
    if options.get("causal") and "q_offset" in options:
        return max(min(keys, options["q_offset"] + queries), 1)
    mask = options.get("mask")
    # Without q_offset, positions count from the last key.
    placed = options.get("causal") or options.get("window")
    if mask is None or placed or not mask.numel() or mask.shape[-1] != keys:
        return keys
    mask = _drop_in.stored(mask)
    least = torch.finfo(mask.dtype).min if mask.is_floating_point() else False
    if not (mask[..., -1] <= least).all():
        return keys
    visible = ~(mask <= least).reshape(-1, mask.shape[-1])
    # A row that is all finfo.min gives the mean of every value.
    if not visible.any() or (mask.is_floating_point() and not visible.any(dim=1).all()):
        return keys
    return int(visible.any(dim=0).nonzero()[-1]) + 1


def _keep_first_keys(count: int, options: dict[str, Any]) -> None:
    if options.get("mask") is not None:
        options["mask"] = options["mask"][..., :count]
    if "kv_lens" in options:
        options["kv_lens"] = [min(length, count) for length in options["kv_lens"]]


def _refuse_unserved(
    module: torch.nn.Module, mask: Tensor | None, sinks: Tensor | None, others: dict[str, Any]
) -> None:
    """Arguments that change what is computed must not be dropped in silence."""
    needs = []
    # A sparse layer also puts its choice of keys in a mask of its own, unless it expects a kernel.
    sparse = any(others.get(name) is not None for name in ("indices", "block_indices"))
    if sparse and (mask is None or isinstance(mask, Pattern)):
        needs.append("sparse attention by indices alone")
    if others.get("output_attentions"):
        needs.append("the attention weights (output_attentions)")
    if sinks is not None and sinks.ndim != 1:
        needs.append("a sink for each query")
    if needs:
        raise InvalidArgument(
            f"{type(module).__name__} asks for {needs[0]}, which attnd does not offer; use "
            'attn_implementation="eager"'
        )


def _without_a_mask(causal: bool, sliding_window: int | None) -> dict[str, Any]:
    """A window counts the query's own position."""
    window = None if sliding_window is None else (sliding_window - 1, sliding_window - 1)
    return {"causal": causal, "window": window}


def _from_mask(mask: Tensor, *, lengths_allowed: bool) -> dict[str, Any]:
    """A mask says all that is hidden, a sliding window included."""
    if not isinstance(mask, Pattern):
        return {"mask": mask}
    if mask.is_built():
        return {"mask": mask.contents()}
    if (real := mask.real_keys) is None:
        return dict(mask.options)
    # Padding on the right goes as lengths: it costs no arithmetic, and leaves the mask to a bias.
    if lengths_allowed and not (real[..., 1:] & ~real[..., :-1]).any():
        return mask.options | {"kv_lens": real.sum(dim=(1, 2, 3)).tolist()}
    return mask.options | {"mask": real}


def _with_bias(mask: Tensor | None, bias: Tensor) -> Tensor:
    """A request has one mask, so here the two do have to broadcast to one shape."""
    if mask is None:
        return bias
    mask, bias = _drop_in.stored(mask).to(bias.device), _drop_in.stored(bias)
    return torch.where(mask, bias, -math.inf) if mask.dtype == torch.bool else mask + bias
