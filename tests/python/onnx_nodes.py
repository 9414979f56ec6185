"""ONNX operators as calls to attnd. Tensors are rearranged and cast here, and never computed.

Each function takes a node's inputs and attributes under their names in the operator's schema, so
one that it does not know is an error. It returns the outputs by those names too.
"""

import contextlib

import numpy as np


def split_heads(x, heads):
    """[B, L, H * D] to [B, L, H, D]."""
    return x.reshape(*x.shape[:2], heads, x.shape[2] // heads)


def join_heads(x):
    return x.reshape(*x.shape[:2], x.shape[2] * x.shape[3])


def widen_mask(mask, kv_len):
    """ONNX hides the keys that lie past the end of a short mask."""
    hidden = False if mask.dtype == bool else -np.inf
    tail = np.full((*mask.shape[:-1], kv_len - mask.shape[-1]), hidden, mask.dtype)
    return np.concatenate([mask, tail], axis=-1)


def attend_with_past(client, q, k, v, past_key, past_value, **options):
    """Through caches, so that the present keys and values are the server's work too."""
    with contextlib.ExitStack() as stack:
        caches = [stack.enter_context(client.cache()) for _ in q]
        for cache, keys, values in zip(caches, past_key, past_value, strict=True):
            cache.append(keys[None], values[None], layout="bhld")
        out = client.attention(q, k, v, caches=caches, **options)
        exports = [cache.export() for cache in caches]
    present_key, present_value = (
        np.stack([export[name] for export in exports]).view(q.dtype).swapaxes(1, 2)
        for name in ("k.0", "v.0")
    )
    return {"y": out, "present_key": present_key, "present_value": present_value}


def attention(
    client,
    *,
    q,
    k,
    v,
    attn_mask=None,
    past_key=None,
    past_value=None,
    nonpad_kv_seqlen=None,
    is_causal=0,
    scale=None,
    softcap=None,
    q_num_heads=None,
    kv_num_heads=None,
    left_window_size=-1,
    right_window_size=-1,
    softmax_precision=None,  # ours is always float32
    qk_matmul_output_mode=0,  # scores never leave the kernel
):
    heads_joined = q.ndim == 3
    if heads_joined:
        q = split_heads(q, q_num_heads).swapaxes(1, 2)
        k, v = (split_heads(x, kv_num_heads).swapaxes(1, 2) for x in (k, v))
    past_len = 0 if past_key is None else past_key.shape[2]
    options = {
        "layout": "bhld",
        "mask": None if attn_mask is None else widen_mask(attn_mask, past_len + k.shape[2]),
        "causal": bool(is_causal),
        "window": tuple(None if n == -1 else n for n in (left_window_size, right_window_size)),
        "scale": scale,
        "softcap": softcap,
    }
    if nonpad_kv_seqlen is None:
        options["q_offset"] = past_len
    else:
        options["kv_lens"] = nonpad_kv_seqlen

    if past_key is None:
        outputs = {"y": client.attention(q, k, v, **options)}
    else:
        outputs = attend_with_past(client, q, k, v, past_key, past_value, **options)
    if heads_joined:
        outputs["y"] = join_heads(outputs["y"].swapaxes(1, 2))
    return outputs


def softmax(client, *, input, axis=-1):
    return {"output": client.softmax(input, axis=axis)}


def linear_attention(
    client,
    *,
    query,
    key,
    value,
    past_state=None,
    decay=None,
    beta=None,
    q_num_heads,
    kv_num_heads,
    v_num_heads=0,
    update_rule=b"gated_delta",
    scale=0.0,
    chunk_size=None,  # only a hint
):
    state_heads = v_num_heads or kv_num_heads
    state_dtype = query.dtype if past_state is None else past_state.dtype
    tensors = (
        split_heads(query, q_num_heads),
        split_heads(key, kv_num_heads),
        split_heads(value, state_heads),
        None if decay is None else split_heads(decay, state_heads),
        beta,
    )

    def run_until(stop):
        out, state = client.gated_delta(
            *(None if x is None else x[:, :stop] for x in tensors),
            layout="blhd",
            initial_state=past_state,
            scale=scale or None,
            delta=update_rule in (b"delta", b"gated_delta"),
        )
        return join_heads(out), state.astype(state_dtype)

    length = query.shape[1]
    out, state = run_until(length)
    # The state after each token is a prefix's last. The empty prefix gives np.stack a shape.
    states = np.stack([run_until(stop)[1] for stop in range(length + 1)], axis=1)[:, 1:]
    return {"output": out, "present_state": state, "states": states}


OPERATORS = {"Attention": attention, "Softmax": softmax, "LinearAttention": linear_attention}
