"""PyTorch's scaled_dot_product_attention, computed by an attnd server."""

import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from attnd import _drop_in
from attnd._errors import InvalidArgument
from attnd._tensors import _values

__all__ = ["scaled_dot_product_attention"]


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    address: str | None = None,
) -> Tensor:
    """Stands in for torch.nn.functional.scaled_dot_product_attention, in inference.

    Args:
        query, key, value: [..., L, E], [..., S, E] and [..., S, Ev]. Leading axes broadcast.
        attn_mask: Bool (False hides a key) or float (added), broadcastable to [..., L, S]; or one
            of torch.nn.attention.bias's causal biases.
        dropout_p: Must be 0.
        is_causal: Query i sees keys 0 to i, whatever L and S are.
        scale: Default: 1 / sqrt(E).
        enable_gqa: Lets key and value have a divisor of query's heads, which are axis -3.
        address: The server's. Default: $ATTND_ADDRESS as it is now, or else 127.0.0.1:50051.

    Returns:
        [..., L, Ev], in query's dtype and on its device.

    Raises:
        attnd.Error: InvalidArgument if there is dropout or a gradient would be needed.
    """
    out: Tensor = _attend(
        query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa, address
    )
    return out


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    causal: bool,
    scale: float | None,
    enable_gqa: bool,
    address: str | None,
) -> Tensor:
    _drop_in.refuse_dropout("dropout_p", dropout_p)
    _check_tensors(query, key, value)
    _drop_in.refuse_gradients(query=query, key=key, value=value)
    query, key, value = _drop_in.autocast(query, key, value)
    if not query.dtype == key.dtype == value.dtype:
        raise InvalidArgument(
            f"query, key and value are {query.dtype}, {key.dtype} and {value.dtype}, but must have "
            "one dtype"
        )
    leading = _leading_shape(query, key, value, _values.flag("enable_gqa", enable_gqa))
    queries, keys = query.shape[-2], key.shape[-2]
    causal, q_offset = _values.flag("is_causal", causal), 0
    if (bias_offset := _causal_bias_offset(mask, causal, queries, keys)) is not None:
        mask, causal, q_offset = None, True, bias_offset
    if mask is not None:
        _check_mask(mask, (*leading, queries, keys))
        _drop_in.refuse_gradients(attn_mask=mask)
        mask = _drop_in.stored(mask)

    shape = (*leading, queries, value.shape[-1])
    if not math.prod(shape) or not keys:
        return query.new_zeros(shape)
    batch = _Batch(leading[:-1], mask)
    kv_heads = math.lcm(_heads(key), _heads(value))
    out: Tensor = _drop_in.client(address).attention(
        batch.fold(query, leading[-1] if leading else 1),
        batch.fold(key, kv_heads),
        batch.fold(value, kv_heads),
        layout="bhld",
        mask=None if mask is None else batch.fold_mask(mask),
        causal=causal,
        q_offset=q_offset,
        scale=scale,
    )
    return batch.unfold(out).reshape(shape)


class _Batch:
    """The axes before the heads, as the server's one batch axis.

    The server reads a mask as mask[b % Bm]. So the axes that the mask lacks go first, and then it
    needs no expanding.
    """

    def __init__(self, sizes: Sequence[int], mask: Tensor | None) -> None:
        self._axes = list(range(len(sizes)))
        if mask is not None:
            mask_sizes = self._with_all_axes(mask).shape
            self._axes.sort(key=lambda axis: mask_sizes[axis] > 1)
        self._sizes = [sizes[axis] for axis in self._axes]

    def fold(self, tensor: Tensor, heads: int) -> Tensor:
        tensor = self._ordered(tensor)
        if 1 < _heads(tensor) < heads:
            tensor = tensor.repeat_interleave(heads // _heads(tensor), dim=-3)
        tail = (heads, *tensor.shape[-2:])
        return tensor.expand(*self._sizes, *tail).reshape(math.prod(self._sizes), *tail)

    def fold_mask(self, mask: Tensor) -> Tensor:
        mask = self._ordered(mask)
        return mask.reshape(-1, *mask.shape[-3:])

    def unfold(self, out: Tensor) -> Tensor:
        out = out.reshape(*self._sizes, *out.shape[1:])
        return out.movedim(list(range(len(self._axes))), self._axes).contiguous()

    def _ordered(self, tensor: Tensor) -> Tensor:
        return self._with_all_axes(tensor).permute(*self._axes, -3, -2, -1)

    def _with_all_axes(self, tensor: Tensor) -> Tensor:
        return tensor[(None,) * (len(self._axes) + 3 - tensor.ndim)]


def _heads(tensor: Tensor) -> int:
    return tensor.shape[-3] if tensor.ndim > 2 else 1


def _check_dense(name: str, tensor: object) -> None:
    if not isinstance(tensor, Tensor):
        raise InvalidArgument(f"{name} is a {type(tensor).__name__}, but must be a torch.Tensor")
    if tensor.is_nested or tensor.layout != torch.strided:
        raise InvalidArgument(
            f"{name} is nested or sparse, but must be dense; Client.attention takes lists of "
            "sequences of different lengths"
        )


def _check_tensors(query: Tensor, key: Tensor, value: Tensor) -> None:
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        _check_dense(name, tensor)
        if tensor.ndim < 2:
            raise InvalidArgument(
                f"{name} has shape {list(tensor.shape)}, but needs [..., length, size]"
            )
    if query.shape[-1] != key.shape[-1] or key.shape[-2] != value.shape[-2]:
        raise InvalidArgument(
            f"{_show_shapes(query, key, value)}, but need [..., L, E], [..., S, E] and [..., S, Ev]"
        )


def _leading_shape(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> tuple[int, ...]:
    """The result's shape without its last two axes."""
    tensors = (query, key, value)
    shapes = [tuple(tensor.shape[:-2]) for tensor in tensors]
    heads = _heads(query)
    grouped = all(shapes) and all(_heads(x) and heads % _heads(x) == 0 for x in (key, value))
    if enable_gqa and not grouped:
        raise InvalidArgument(
            f"{_show_shapes(*tensors)}, but with enable_gqa each needs heads at axis -3, and key's "
            "and value's must divide query's"
        )
    if enable_gqa:
        shapes = [(*shape[:-1], heads) for shape in shapes]
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        forgot = grouped and any(_heads(x) not in (1, heads) for x in (key, value))
        advice = "; for fewer key heads than query heads, pass enable_gqa=True" if forgot else ""
        raise InvalidArgument(
            f"{_show_shapes(*tensors)}, whose leading axes do not broadcast{advice}"
        ) from None


def _check_mask(mask: Tensor, scores: tuple[int, ...]) -> None:
    """Stricter than the server, which also takes any divisor of the batch and heads."""
    _check_dense("attn_mask", mask)
    if mask.dtype != torch.bool and not mask.is_floating_point():
        raise InvalidArgument(
            f"attn_mask is {mask.dtype}, but must be bool or float; if 1 marks what is visible, "
            "pass attn_mask.bool()"
        )
    pairs = zip(mask.shape[::-1], scores[::-1], strict=False)
    if mask.ndim > len(scores) or any(size not in (1, full) for size, full in pairs):
        raise InvalidArgument(
            f"attn_mask has shape {list(mask.shape)}, which does not broadcast to "
            f"[..., L, S] = {list(scores)}"
        )


def _causal_bias_offset(mask: Any, is_causal: bool, queries: int, keys: int) -> int | None:
    """The first query's position if `mask` is a CausalBias, a tensor whose data means nothing."""
    # Whoever holds one has imported its module already.
    bias = sys.modules.get("torch.nn.attention.bias")
    if bias is None or not isinstance(mask, bias.CausalBias):
        return None
    if is_causal:
        raise InvalidArgument("attn_mask is a causal bias already; leave out is_causal")
    if (mask.seq_len_q, mask.seq_len_kv) != (queries, keys):
        raise InvalidArgument(
            f"attn_mask is a causal bias for {mask.seq_len_q} queries and {mask.seq_len_kv} keys, "
            f"but there are {queries} and {keys}"
        )
    return keys - queries if mask.variant == bias.CausalVariant.LOWER_RIGHT else 0


def _show_shapes(query: Tensor, key: Tensor, value: Tensor) -> str:
    return (
        f"query, key and value have shapes {list(query.shape)}, {list(key.shape)} and "
        f"{list(value.shape)}"
    )
