"""Serves latent attention (DeepSeek, Kimi) in its absorbed form.

Such a layer caches a latent c and a rotary key r for each token. Its expand_kv() makes each head's
key (Wk c, r) and value Wv c from them. As q . Wk c = Wk^T q . c, and Wv can follow the weighted
sum, all heads can instead attend to the one key (c, r), whose first part is also the value.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from attnd.transformers import _models
from attnd.transformers._placeholder import Placeholder

_NEEDED = ("expand_kv", "kv_b_proj", "qk_nope_head_dim", "v_head_dim", "num_heads", "config")


@dataclass
class Latents:
    """The arguments of a call of expand_kv(), each [B, 1, Lk, size]."""

    layer: Any
    expand: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
    latent: Tensor
    rotary: Tensor

    @functools.cached_property
    def expanded(self) -> tuple[Tensor, Tensor]:
        return self.expand(self.latent, self.rotary)

    @functools.cached_property
    def weight(self) -> Tensor:
        """[H, key size + value size, latent size]: each head's Wk, and then its Wv."""
        projection, like = self.layer.kv_b_proj, self.latent
        if _is_plain(projection):
            weight: Tensor = projection.weight
        else:
            # Quantized, adapted or offloaded: only running it tells what it multiplies by.
            identity = torch.eye(like.shape[3], dtype=like.dtype, device=like.device)
            weight = projection(identity[None])[0].T
        size = self.layer.qk_nope_head_dim + self.layer.v_head_dim
        return weight.reshape(-1, size, weight.shape[1])

    def absorb(self, query: Tensor) -> Tensor:
        """[B, H, Lq, D] queries of the expanded keys, as queries of (c, r)."""
        size = self.layer.qk_nope_head_dim
        tokens_first = query.transpose(1, 2)
        absorbed = torch.einsum("blhk,hkc->blhc", tokens_first[..., :size], self.weight[:, :size])
        return torch.cat((absorbed, tokens_first[..., size:]), dim=3).transpose(1, 2)

    def project(self, out: Tensor) -> Tensor:
        """[B, Lq, H, size] sums of latents, as sums of values."""
        return torch.einsum("blhc,hvc->blhv", out, self.weight[:, self.layer.qk_nope_head_dim :])


class Unexpanded(Placeholder):
    """Keys or values that are expanded only if the model itself computes with them."""

    latents: Latents
    # 0 for keys, 1 for values.
    part: int

    def contents(self) -> Tensor:
        return self.latents.expanded[self.part]


def patch(layer: Any) -> bool:
    """Whether it is latent attention."""
    if not all(hasattr(layer, name) for name in _NEEDED):
        return False
    if not _models.is_partial_of(_defer, layer.expand_kv):
        layer.expand_kv = functools.partial(_defer, layer, layer.expand_kv)
    return True


def behind(key: Tensor, value: Tensor) -> Latents | None:
    """The latents, if these are their keys and values, which the model has not touched."""
    if not (isinstance(key, Unexpanded) and isinstance(value, Unexpanded)):
        return None
    paired = key.latents is value.latents and (key.part, value.part) == (0, 1)
    return key.latents if paired and "expanded" not in vars(key.latents) else None


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _defer(layer: Any, expand: Callable[..., Any], latent: Tensor, rotary: Tensor) -> Any:
    if layer.config._attn_implementation != "attnd":
        return expand(latent, rotary)
    latents, pair = Latents(layer, expand, latent, rotary), []
    (batch, _, length, rotary_size), dtype, device = rotary.shape, rotary.dtype, rotary.device
    for part, size in enumerate((layer.qk_nope_head_dim + rotary_size, layer.v_head_dim)):
        tensor = Unexpanded.shaped((batch, layer.num_heads, length, size), dtype, device)
        tensor.latents, tensor.part = latents, part
        pair.append(tensor)
    return tuple(pair)


def _is_plain(projection: Any) -> bool:
    hooked = projection._forward_hooks or projection._forward_pre_hooks
    if type(projection) is not torch.nn.Linear or hooked or "forward" in vars(projection):
        return False
    return type(projection.weight) is torch.nn.Parameter
