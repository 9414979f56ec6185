"""The gated delta operation: arguments to a request, and its reply to results."""

import math
from typing import Any

import numpy as np

from attnd._errors import InvalidArgument
from attnd._operations import _gates, _reports
from attnd._tensors import _arrays, _batch, _values
from attnd._tensors._arrays import FLOAT32, Array
from attnd._tensors._payload import WireTensor
from attnd._transport import _wire
from attnd.v1 import gated_delta_pb2


def prepare(options: dict[str, Any], caches: int | None) -> _wire.Prepared:
    """Takes Client.gated_delta's arguments by name, and the number of caches, if any."""
    q, k, v = _batch.operands(options["layout"], **{name: options[name] for name in "qkv"})
    _batch.check_same_rows("k", k, "q", q)
    _batch.check_same_rows("v", v, "q", q)
    lens = q.lengths("lens", options["lens"])
    sequences, heads = q.sequences(lens), max(k.heads, v.heads)
    state_shape: tuple[int, ...] = (sequences, heads, k.shape[-1], v.shape[-1])
    state_kind = q.given[0] if q.is_list and q.arrays else q.given
    initial_state = options.get("initial_state")
    if caches is not None:
        _batch.check_one_cache_each(sequences, caches)
        if initial_state is not None:
            raise InvalidArgument(
                "initial_state is given, but with a cache the state comes from its layer; leave "
                "initial_state out"
            )
    if not q.arrays:
        # An empty list has neither sizes nor a kind, so only a state that came in can give them.
        state_kind = initial_state if _arrays.is_tensor(initial_state) else np.empty(0, FLOAT32)
        if (given := _arrays.to_numpy("initial_state", state_kind)).ndim == 4:
            state_shape = (0, *given.shape[1:])

    tensors = {
        "q": q,
        "k": k,
        "v": v,
        "g": _gates.gate("g", options["g"], q, heads, channels=q.shape[-1], default=0),
        "beta": _gates.gate("beta", options["beta"], q, heads, channels=1, default=1),
        "token_mask": _gates.token_mask(options["token_mask"], q),
        "initial_state": _initial_state(initial_state, state_shape),
    }
    header = gated_delta_pb2.GatedDeltaRequest(
        layout=q.layout,
        lens=q.wire_lengths(lens),
        scale=_values.optional_float32("scale", options["scale"]),
        l2norm=_values.flag("l2norm", options["l2norm"]),
        delta=_values.flag("delta", options["delta"]),
        verify=_values.flag("verify", options["verify"]),
    )
    return_report = _values.flag("return_report", options["return_report"])
    out_bytes = math.prod(q.token_shape) * max(q.heads, heads) * v.shape[-1] * q.dtype.itemsize
    state_bytes = max(sequences, 1) * math.prod(state_shape[1:]) * FLOAT32.itemsize

    def finish(reply: _wire.Reply) -> Any:
        results = [q.restore(reply.tensors["out"])]
        if caches is None:
            state = reply.tensors["state"] if sequences else np.empty(state_shape, FLOAT32)
            results.append(_arrays.from_numpy(state, state_kind))
        return _reports.outcome(results, reply, return_report)

    reply_bytes = out_bytes if caches else out_bytes + state_bytes
    request = _wire.request("gated_delta", header, tensors, reply_bytes, q.gpu)
    return _wire.Prepared(request, finish)


def _initial_state(given: Any, shape: tuple[int, ...]) -> WireTensor | None:
    if given is None:
        return None
    if not isinstance(given, list | tuple):
        states = _read_state("initial_state", given, shape)
        return WireTensor.of(states, FLOAT32) if len(states) else None
    if len(given) != shape[0]:
        raise InvalidArgument(
            f"initial_state has {len(given)} items, but there are {shape[0]} sequences"
        )
    if all(state is None for state in given):
        return None
    zero = np.broadcast_to(np.float32(0), shape[1:])
    arrays = [
        zero if state is None else _read_state(f"initial_state[{i}]", state, shape[1:])
        for i, state in enumerate(given)
    ]
    return WireTensor(FLOAT32, shape, arrays)


def _read_state(name: str, tensor: Any, needed: tuple[int, ...]) -> Array:
    state = _arrays.any_float(name, tensor)
    # A list's item may be the whole state that a call on one sequence returned.
    if state.shape == needed or (len(needed) == 3 and state.shape == (1, *needed)):
        return state
    advice = ""
    if state.shape[:-2] + state.shape[:-3:-1] == needed:
        advice = "; are its last two axes swapped?"
    elif (1, *state.shape) == needed:
        advice = f"; pass {name}[None]"
    axes = "sequences, Hs, Dk, Dv" if len(needed) == 4 else "Hs, Dk, Dv"
    raise InvalidArgument(
        f"{name} has shape {list(state.shape)}, but needs [{axes}] = {list(needed)}{advice}"
    )
