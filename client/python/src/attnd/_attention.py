"""The attention operation: arguments to a request, and its reply to results."""

import math
from typing import Any

from attnd import _batch, _masks, _reports, _transport, _values, _wire
from attnd._batch import Operand
from attnd._errors import InvalidArgument
from attnd._payload import Piece
from attnd.v1 import attention_pb2


def prepare(q: Any, k: Any, v: Any, **options: Any) -> _transport.Exchange:
    """Takes every option of Client.attention but the timeout."""
    q, k, v = _batch.operands(options["layout"], q=q, k=k, v=v)
    _batch.check_same_rows("v", v, "k", k)
    q_lens, kv_lens = _lengths(q, k, options["q_lens"], options["kv_lens"])
    k, v = _batch.share_if_expanded(q.shape[0], k, v)
    offsets = _offsets(options["q_offset"], q.sequences(q_lens))
    reach = q.rows + k.rows + max(map(abs, offsets), default=0)
    left, right = _window(options["window"], reach)
    # An empty list has no head count to hold these against.
    per_head = {
        name: _values.per_head(name, options[name], q.heads, "q")
        for name in ("alibi_slopes", "sinks")
        if q.arrays
    }
    fields: dict[str, Any] = {
        "layout": q.layout,
        "q_lens": q.wire_lengths(q_lens),
        "kv_lens": q.wire_lengths(kv_lens),
        "q_offsets": offsets,
        "window_left": left,
        "window_right": right,
        **per_head,
    }
    for name in ("scale", "softcap", "max_bias"):
        fields[name] = _values.optional_float32(name, options[name])
    for name in ("causal", "return_lse", "verify"):
        fields[name] = _values.flag(name, options[name])
    return_report = _values.flag("return_report", options["return_report"])

    tensors = {"q": q, "k": k, "v": v}
    mask_pieces: list[Piece] = []
    if (mask := options["mask"]) is not None and q.is_padded:
        tensors["mask"] = _masks.padded_mask(mask, (q.shape[0], q.heads, q.rows, k.rows))
    elif mask is not None:
        masks, mask_pieces = _masks.mask_list(mask, q.heads, q_lens, kv_lens)
        fields["masks"] = masks if mask_pieces else None

    header = attention_pb2.AttentionRequest(**fields)
    row_bytes = v.shape[-1] * q.dtype.itemsize + (4 if header.return_lse else 0)
    request = _wire.request("attention", header, tensors, math.prod(q.shape[:-1]) * row_bytes)
    request.payload["masks"] = mask_pieces

    def finish(reply: _wire.Reply) -> Any:
        names = ("out", "lse") if header.return_lse else ("out",)
        results = [q.restore(reply.tensors[name]) for name in names]
        return _reports.outcome(results, reply.header, return_report)

    return _transport.exchange(request, finish)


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


def _offsets(q_offset: Any, sequences: int) -> list[int]:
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


def _window(window: Any, reach: int) -> tuple[int | None, int | None]:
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
    return _values.int32(name, bound, least=0)
