"""The operations in float64 PyTorch, sharing no code with the server or client."""

import numpy as np
import torch

TOLERANCES = {"float32": 1e-5, "float16": 1e-3, "bfloat16": 5e-3}


def exact(array):
    """A NumPy array (bfloat16 too), tensor or list as a CPU tensor: bool kept, the rest float64."""
    if isinstance(array, torch.Tensor):
        return array.detach().to("cpu", torch.bool if array.dtype == torch.bool else torch.float64)
    array = np.asarray(array)
    return torch.from_numpy(array.astype(bool if array.dtype == bool else np.float64))


def relative_error(result, reference):
    result, reference = exact(result), exact(reference)
    assert result.shape == reference.shape
    difference = (result - reference).norm()
    return 0.0 if difference == 0 else float(difference / reference.norm())


def mask_slopes(max_bias, heads):
    """ggml's factor on a float mask, for each head."""
    n = 1 << (heads.bit_length() - 1)
    exponents = [(h + 1) / n if h < n else (2 * (h - n) + 1) / (2 * n) for h in range(heads)]
    return exact([2 ** (-max_bias * exponent) for exponent in exponents])


def attention(
    q,
    k,
    v,
    *,
    mask=None,
    causal=False,
    q_offset=None,
    window=None,
    scale=None,
    softcap=None,
    alibi_slopes=None,
    max_bias=None,
    sinks=None,
):
    """One sequence: q [Lq, H, D], k [Lk, Hkv, D], v [Lk, Hkv, Dv] to out [Lq, H, Dv], lse [Lq, H].

    `mask` broadcasts to [H, Lq, Lk], and its head axis may be any divisor of H.
    """
    q, k, v = (exact(x).transpose(0, 1) for x in (q, k, v))
    heads, q_len, size = q.shape
    kv_len = k.shape[1]
    k, v = (x.repeat_interleave(heads // len(x), dim=0) for x in (k, v))
    positions = torch.arange(q_len) + (kv_len - q_len if q_offset is None else int(q_offset))
    ahead = torch.arange(kv_len) - positions[:, None]

    scores = q @ k.mT * (size**-0.5 if scale is None else scale)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    visible = torch.ones_like(scores, dtype=torch.bool)
    if mask is not None:
        mask = exact(mask)
        mask = mask[(None,) * (3 - mask.ndim)]
        mask = mask.repeat(heads // len(mask), 1, 1)
        if mask.dtype == torch.bool:
            visible &= mask
        else:
            visible &= mask != -torch.inf
            scores = scores + mask_slopes(max_bias or 0, heads)[:, None, None] * mask
    if alibi_slopes is not None:
        scores = scores - exact(alibi_slopes)[:, None, None] * ahead.abs()
    left, right = window or (None, None)
    if causal:
        visible &= ahead <= 0
    if left is not None:
        visible &= ahead >= -left
    if right is not None:
        visible &= ahead <= right

    sinks = exact([-np.inf] * heads if sinks is None else sinks)
    sink_column = sinks[:, None, None].expand(heads, q_len, 1)
    scores = torch.cat([scores.masked_fill(~visible, -torch.inf), sink_column], dim=-1)
    lse = scores.logsumexp(-1)
    weights = scores.softmax(-1).masked_fill(lse[..., None] == -torch.inf, 0)
    return (weights[..., :-1] @ v).transpose(0, 1), lse.T


def padded_attention(q, k, v, *, q_lens=None, kv_lens=None, mask=None, q_offset=None, **options):
    """A [B, H, L, D] batch to out [B, H, Lq, Dv] and lse [B, H, Lq], with 0 and -inf in padding."""
    q, k, v = exact(q), exact(k), exact(v)
    out = q.new_zeros((*q.shape[:3], v.shape[3]))
    lse = q.new_full(q.shape[:3], -torch.inf)
    if mask is not None:
        mask = exact(mask)
        mask = mask[(None,) * (4 - mask.ndim)]
    for b in range(len(q)):
        q_len = q.shape[2] if q_lens is None else q_lens[b]
        kv_len = k.shape[2] if kv_lens is None else kv_lens[b]
        rows, row_lse = attention(
            q[b, :, :q_len].transpose(0, 1),
            k[b % len(k), :, :kv_len].transpose(0, 1),
            v[b % len(v), :, :kv_len].transpose(0, 1),
            mask=None if mask is None else mask[b % len(mask), :, :q_len, :kv_len],
            q_offset=q_offset[b] if np.ndim(q_offset) else q_offset,
            **options,
        )
        out[b, :, :q_len], lse[b, :, :q_len] = rows.transpose(0, 1), row_lse.T
    return out, lse


def softmax(x, *, mask=None, scale=1.0, max_bias=None, sinks=None, axis=-1):
    """`x` has the last 1 to 4 axes of [B, H, rows, cols]."""
    x = exact(x)
    scores = scale * x[(None,) * (4 - x.ndim)]
    axis = axis % x.ndim - x.ndim
    batch, heads = scores.shape[:2]
    if mask is not None:
        mask = exact(mask)
        mask = mask[(None,) * (4 - mask.ndim)]
        mask = mask.repeat(batch // mask.shape[0], heads // mask.shape[1], 1, 1)
        visible = mask
        if mask.dtype != torch.bool:
            visible = mask != -torch.inf
            scores = scores + mask_slopes(max_bias or 0, heads)[:, None, None] * mask
        scores = scores.masked_fill(~visible, -torch.inf)
    lse = scores.logsumexp(axis, keepdim=True)
    if sinks is not None:
        lse = torch.logaddexp(lse, exact(sinks)[:, None, None])
    return (scores - lse).exp().masked_fill(lse == -torch.inf, 0).reshape(x.shape)


def gated_delta(
    q, k, v, g, beta, *, initial_state=None, scale=None, l2norm=False, token_mask=None, delta=True
):
    """One sequence of [L, heads, size] tensors to out [L, Ho, Dv] and state [Hs, Dk, Dv]."""
    q, k, v = exact(q), exact(k), exact(v)
    length, _, size = q.shape
    heads = max(k.shape[1], v.shape[1])
    out_heads = max(q.shape[1], heads)

    def spread(x, count):
        return x.repeat_interleave(count // x.shape[1], dim=1)

    if l2norm:
        q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    q, k, v = spread(q, out_heads), spread(k, heads), spread(v, heads)
    g = exact(np.zeros((length, 1)) if g is None else g)
    decay = (g if g.ndim == 3 else g[..., None]).exp()
    beta = exact(np.ones((length, 1)) if beta is None else beta)
    state = q.new_zeros(heads, size, v.shape[2]) if initial_state is None else exact(initial_state)
    out = q.new_zeros(length, out_heads, v.shape[2])
    for t in range(length):
        if token_mask is not None and not token_mask[t]:
            continue
        state = decay[t, :, :, None] * state
        recalled = (k[t, :, None] @ state)[:, 0] if delta else 0
        state = state + k[t, :, :, None] * (beta[t].reshape(-1, 1) * (v[t] - recalled))[:, None]
        out[t] = (q[t, :, None] @ state.repeat_interleave(out_heads // heads, dim=0))[:, 0]
    return out * (size**-0.5 if scale is None else scale), state
