"""The attention operation: arguments to a request, and its reply to results."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from attnd._errors import InvalidArgument
from attnd._operations import _masks, _reports
from attnd._tensors import _batch, _values
from attnd._tensors._batch import Operand
from attnd._tensors._payload import WireTensor
from attnd._transport import _wire
from attnd.v1 import attention_pb2

_MAX_HEAD_SIZE = 576


@dataclass(frozen=True)
class Batch:
    """A call's tensors and valid rows. One that only attends to caches has no k, v or kv_lens.

    Nor has a latent one any v.
    """

    q: Operand
    k: Operand | None
    v: Operand | None
    q_lens: list[int]
    kv_lens: list[int]
    value_size: int | None


def read_keys(given: Mapping[str, Any], **others: Any) -> tuple[list[Operand], int | None]:
    """The operands `others`, k and, unless the call is latent, v. And then its value_size."""
    size, k, v = read_value_size(given), given["k"], given["v"]
    if size is not None and v is not None:
        raise InvalidArgument(
            "value_size takes the values from the start of each key, so leave v out, or value_size"
        )
    if size is not None:
        found = _batch.operands(given.get("layout"), **others, k=k)
        if found[-1].arrays and size > found[-1].shape[-1]:
            raise _values.refusal(
                "value_size", size, f"at most k's head size, {found[-1].shape[-1]}"
            )
        return found, size
    if v is None and k is not None:
        raise InvalidArgument("v is None; pass it, or value_size if each key starts with its value")
    found = _batch.operands(given.get("layout"), **others, k=k, v=v)
    _batch.check_same_rows("v", found[-1], "k", found[-2])
    return found, None


def read_value_size(given: Mapping[str, Any]) -> int | None:
    size = given.get("value_size")
    return None if size is None else _values.int32("value_size", size, minimum=1)


def read_batch(options: dict[str, Any], caches: int | None) -> Batch:
    q, k, v, layout = (options[name] for name in ("q", "k", "v", "layout"))
    q_lens, kv_lens = options["q_lens"], options["kv_lens"]
    is_latent = options["value_size"] is not None
    if caches is not None and (k is None) != (v is None) and (k is None or not is_latent):
        raise InvalidArgument(
            f"{'k' if k is None else 'v'} is None; pass both k and v to append them, or neither to "
            "attend to what the cache holds"
        )
    if caches is not None and k is None:
        if kv_lens is not None:
            raise InvalidArgument("kv_lens counts the rows of k, which is None; leave kv_lens out")
        (q,) = _batch.operands(layout, q=q)
        q_lens, kv_lens = q.lengths("q_lens", q_lens), []
        # With no caches the call is an ordinary one of no sequences, and any keys will do.
        k = v = None if caches else q
        value_size = read_value_size(options) if caches else None
    else:
        (q, *keys), value_size = read_keys(options, q=q)
        q_lens, kv_lens = _lengths(q, keys[0], q_lens, kv_lens)
        k, v, *_ = *_batch.share_if_expanded(q.shape[0], *keys), None
    if caches is not None:
        _batch.check_one_cache_each(q.sequences(q_lens), caches)
    return Batch(q, k, v, q_lens, kv_lens, value_size)


def prepare(options: dict[str, Any], caches: int | None) -> _wire.Prepared:
    """Takes Client.attention's arguments by name, and the number of caches, if any."""
    batch = read_batch(options, caches)
    q, k, v, q_lens, kv_lens = batch.q, batch.k, batch.v, batch.q_lens, batch.kv_lens
    offsets = read_offsets(options["q_offset"], q.sequences(q_lens))
    # Only the server knows how many keys a cache has.
    key_rows = None if caches or k is None else k.rows
    reach = (
        q.rows
        + (_values.INT32_MAX if key_rows is None else key_rows)
        + max(map(abs, offsets), default=0)
    )
    left, right = read_window(options["window"], reach)
    # An empty list has no head count to check these against.
    per_head = {
        name: _values.per_head(name, options[name], q.heads, "q")
        for name in ("alibi_slopes", "sinks")
        if q.arrays
    }
    fields: dict[str, Any] = {
        "layout": q.layout,
        "q_lens": q.wire_lengths(q_lens),
        "kv_lens": [] if k is None else q.wire_lengths(kv_lens),
        "q_offsets": offsets,
        "window_left": left,
        "window_right": right,
        # An empty list has a head size of 1.
        "value_size": batch.value_size if q.arrays else batch.value_size and 1,
        **per_head,
    }
    for name in ("scale", "softcap", "max_bias"):
        fields[name] = _values.optional_float32(name, options[name])
    for name in ("causal", "return_lse", "verify"):
        fields[name] = _values.flag(name, options[name])
    return_report = _values.flag("return_report", options["return_report"])

    tensors: dict[str, WireTensor | list[WireTensor] | None] = {"q": q, "k": k, "v": v}
    if (mask := options["mask"]) is not None and q.is_padded:
        scores = (q.shape[0], q.heads, q.rows, key_rows if caches is None else None)
        tensors["mask"] = _masks.padded_mask(mask, scores)
    elif mask is not None:
        keys = [None] * caches if caches else kv_lens
        masks, tensors["masks"] = _masks.mask_list(mask, q.heads, q_lens, keys)
        fields["masks"] = masks if tensors["masks"] else None

    header = attention_pb2.AttentionRequest(**fields)
    value_size = (batch.value_size or _MAX_HEAD_SIZE) if v is None else v.shape[-1]
    row_bytes = value_size * q.dtype.itemsize + (4 if header.return_lse else 0)
    reply_bytes = math.prod(q.shape[:-1]) * row_bytes
    request = _wire.request("attention", header, tensors, reply_bytes, q.gpu)

    def finish(reply: _wire.Reply) -> Any:
        names = ("out", "lse") if header.return_lse else ("out",)
        results = [q.restore(reply.tensors[name]) for name in names]
        return _reports.outcome(results, reply, return_report)

    return _wire.Prepared(request, finish)


def _lengths(q: Operand, k: Operand, q_lens: Any, kv_lens: Any) -> tuple[list[int], list[int]]:
    queries = q.lengths("q_lens", q_lens)
    if q_lens is not None and kv_lens is None:
        if q.is_padded or q.rows != k.rows:
            where = (
                "in a padded batch" if q.is_padded else f"as q has {q.rows} rows and k has {k.rows}"
            )
            raise InvalidArgument(f"q_lens needs kv_lens too, {where}")
        return queries, queries
    # Padded keys may have a batch size of 1, so it is q that has a row for each sequence.
    keys = (q if q.is_padded else k).lengths("kv_lens", kv_lens)
    if not q.is_padded and len(keys) != len(queries):
        other = "no q_lens means one sequence" if q_lens is None else f"q_lens has {len(queries)}"
        raise InvalidArgument(f"kv_lens has {len(keys)} entries, but {other}")
    return queries, keys


def read_offsets(q_offset: Any, sequences: int) -> list[int]:
    if q_offset is None:
        return []
    q_offset = _values.plain("q_offset", q_offset)
    if not _values.is_sequence(q_offset):
        return [_values.int32("q_offset", q_offset)]
    if len(q_offset) not in (1, sequences):
        raise _values.refusal(
            "q_offset", q_offset, f"one integer, or one for each of {sequences} sequences"
        )
    return _values.int32s("q_offset", q_offset)


def read_window(window: Any, reach: int) -> tuple[int | None, int | None]:
    """`reach` is at least the distance from any query's position to any key."""
    if window is None:
        return None, None
    window = _values.plain("window", window)
    if not _values.is_sequence(window) or len(window) != 2:
        raise _values.refusal("window", window, "a pair (left, right), with None for no bound")
    return _bound("window[0]", window[0], reach), _bound("window[1]", window[1], reach)


def _bound(name: str, given: Any, reach: int) -> int | None:
    given = _values.plain(name, given)
    if given is None or (isinstance(given, float) and given == math.inf):
        return None
    bound = _values.integer(name, given)
    if bound < 0:
        raise _values.refusal(name, bound, "at least 0; use None for no bound")
    if bound > _values.INT32_MAX and bound >= reach:
        return None
    return _values.int32(name, bound, minimum=0)
