"""Bad arguments raise InvalidArgument naming the cause, whether client or server finds them."""

import grpc
import numpy as np
import pytest
import torch

import attnd


def zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


def expanded(*shape):
    return np.broadcast_to(np.float32(0), shape)


class Traced:
    """Half of the DLPack protocol, like an array inside jax.jit."""

    def __dlpack__(self, **options):
        raise NotImplementedError


X = zeros(6, 4, 8)
PACKED = {"q": X, "k": X, "v": X}
LIST = {"q": [X, X], "k": [X, X], "v": [X, X]}
PADDED = {"q": zeros(2, 4, 3, 8), "k": zeros(2, 4, 5, 8), "v": zeros(2, 4, 5, 8), "layout": "bhld"}

ATTENTION_REFUSALS = [
    (PACKED, {"q": X.astype(np.float64)}, r"q is float64.*astype\(np.float32\)"),
    (PACKED, {"v": torch.zeros(6, 4, 8, dtype=torch.int32)}, "v is int32"),
    (PACKED, {"k": torch.zeros(6, 4, 8, dtype=torch.float8_e5m2)}, "k is float8_e5m2"),
    (PACKED, {"k": np.ma.masked_equal(X, 0)}, "k is a masked array"),
    (PACKED, {"k": torch.zeros(6, 4, 8).to_sparse()}, "k cannot be read"),
    (PACKED, {"k": torch.zeros(6, 4, 8, device="meta")}, "k cannot be read"),
    (PACKED, {"k": torch.nested.nested_tensor([torch.zeros(6, 8)], layout=torch.jagged)}, "unbind"),
    (PACKED, {"k": Traced()}, "k cannot be read"),
    (PACKED, {"k": None}, "k is a NoneType"),
    (PACKED, {"k": X.astype(np.float16)}, "k .*float16.*float32"),
    (PACKED, {"q": zeros(6, 8)}, r"q has shape \[6, 8\]"),
    (PACKED, {"k": zeros(6, 3, 8), "v": zeros(6, 3, 8)}, "heads"),
    (PACKED, {"layout": "bhld"}, "leave layout out"),
    (PACKED, {"k": [X]}, "k is a list, but q is not"),
    (PADDED, {"layout": None}, "a layout is needed"),
    (PADDED, {"layout": "bshd"}, "layout is 'bshd'"),
    (PADDED, {"k": expanded(3, 4, 5, 8), "v": expanded(3, 4, 5, 8)}, "batch"),
    (LIST, {"layout": "blhd"}, "leave layout out"),
    (LIST, {"v": [X]}, "v has 1 sequences, but q has 2"),
    (LIST, {"q": [X, X.reshape(6, 8, 4)]}, r"q\[1\] is float32 \[6, 8, 4\]"),
    (LIST, {"q": [X, X.astype(np.float16)]}, r"q\[1\] is float16"),
    (LIST, {"k": [X, X[:2]], "v": [X[:2], X]}, r"v\[0\] has 2 rows, but k\[0\] has 6"),
    (LIST, {"q_lens": [6, 6]}, "leave out q_lens"),
    # Lengths.
    (PACKED, {"q_lens": [4, 4]}, "q_lens"),
    (PACKED, {"q_lens": [2, -1]}, r"q_lens\[1\] is -1"),
    (PACKED, {"q_lens": [2**31]}, r"q_lens\[0\] is 2147483648"),
    (PACKED, {"q_lens": [1.5]}, r"q_lens\[0\] is 1.5, but must be an integer"),
    (PACKED, {"q": expanded(2**31, 4, 8)}, "number of rows is 2147483648"),
    (PACKED, {"q_lens": 6}, "q_lens is 6, but must be a list"),
    (PACKED, {"q": X[:2], "q_lens": [2]}, "q_lens needs kv_lens"),
    (PACKED, {"kv_lens": [3, 3]}, "kv_lens has 2 entries, but no q_lens"),
    (PADDED, {"q_lens": [3, 3]}, "q_lens needs kv_lens"),
    (PADDED, {"kv_lens": []}, "kv_lens has 0 entries"),
    (PADDED, {"kv_lens": [5, 6]}, r"kv_lens\[1\]"),
    (PADDED, {"kv_lens": np.ones(2, bool)}, r"kv_lens\[0\] is True"),
    # Masks.
    (PADDED, {"mask": zeros(5, 3)}, r"\[5, 3\].*\[2, 4, 3, 5\].*swapped"),
    (PADDED, {"mask": zeros(2, 5)}, r"mask\[:, None, None, :\]"),
    (PADDED, {"mask": zeros(3, 3, 5)}, r"mask has shape \[3, 3, 5\]"),
    (PADDED, {"mask": expanded(3, 4, 3, 5)}, r"mask has shape \[3, 4, 3, 5\]"),
    (PADDED, {"mask": torch.zeros(1).expand(3, 6)}, r"mask has shape \[3, 6\]"),
    (PADDED, {"mask": zeros(3, 5, dtype=np.int64)}, "mask is int64.*mask != 0"),
    (PADDED, {"mask": [zeros(3, 5)] * 2}, "takes one array"),
    (PACKED, {"mask": zeros(1, 1, 6, 6)}, "too many axes"),
    (LIST, {"mask": zeros(6, 6)}, r"\[mask\] \* 2"),
    (LIST, {"mask": [None]}, "mask has 1 items"),
    (PACKED, {"q_lens": [2, 4], "mask": [expanded(2, 2)] * 2}, r"mask\[1\] has shape \[2, 2\]"),
    # Options.
    (PACKED, {"causal": "no"}, "causal is 'no'"),
    (PACKED, {"causal": expanded(2**20, 2**20)}, r"causal has shape \[1048576, 1048576\]"),
    (PACKED, {"q_offset": -(2**31) - 1}, "q_offset is -2147483649"),
    (PACKED, {"q_offset": []}, r"q_offset is \[\]"),
    (PACKED, {"window": (-1, 0)}, r"window\[0\] is -1.*None"),
    (PACKED, {"window": 4}, r"a pair \(left, right\)"),
    (PACKED, {"window": (2**31, 0), "q_offset": 2**31 - 1}, r"window\[0\] is 2147483648"),
    (PACKED, {"scale": np.nan}, "scale"),
    (PACKED, {"scale": 3.4028236e38}, r"scale is 3.4028236e\+38"),
    (PACKED, {"scale": 1e39}, r"scale is 1e\+39"),
    (PACKED, {"scale": 10**400}, "float32's range"),
    (PACKED, {"scale": "1"}, "scale is '1'"),
    (PACKED, {"softcap": -1}, "softcap"),
    (PACKED, {"softcap": 1e-60}, "round to 0"),
    (PACKED, {"max_bias": np.inf}, "max_bias"),
    (PACKED, {"alibi_slopes": []}, "must be 4 numbers"),
    (PACKED, {"sinks": zeros(4, 1)}, r"sinks has shape \[4, 1\]"),
    (PACKED, {"sinks": [[0.0]] * 4}, r"sinks\[0\] is \[0.0\]"),
    (PACKED, {"sinks": [0, 0, -1e300, 0]}, r"sinks\[2\]"),
    (PACKED, {"timeout": np.nan}, "timeout is nan"),
]

SCORES = {"x": zeros(6, 4, 5, 33)}
SOFTMAX_REFUSALS = [
    (SCORES, {"x": np.zeros(3)}, r"x is float64.*astype\(np.float32\)"),
    (SCORES, {"x": [1.0, 2.0]}, "x is a list"),
    (SCORES, {"x": np.float32(1)}, r"x has shape \[\], but needs 1 to 4 axes"),
    (SCORES, {"x": zeros(1, 1, 1, 1, 2)}, r"x has shape \[1, 1, 1, 1, 2\]"),
    (SCORES, {"mask": zeros(4, 4, 5, 33)}, r"\[4, 4, 5, 33\].*\[6, 4, 5, 33\]"),
    (SCORES, {"mask": expanded(5, 11)}, r"\[5, 11\].*\[6, 4, 5, 33\]"),
    (SCORES, {"mask": zeros(33, 5)}, r"\[33, 5\].*\[6, 4, 5, 33\].*swapped"),
    (SCORES, {"mask": zeros(6, 33)}, r"\[B, cols\], pass mask\[:, None, None, :\]"),
    (SCORES, {"x": zeros(5, 3), "mask": zeros(2, 5, 3)}, r"\[2, 5, 3\].*\[rows, cols\] = \[5, 3\]"),
    (SCORES, {"mask": zeros(33, dtype=np.uint8)}, "mask is uint8.*mask != 0"),
    (SCORES, {"axis": 4}, "axis is 4"),
    (SCORES, {"x": zeros(5, 3), "axis": -3}, "axis is -3"),
    (SCORES, {"axis": None}, "axis is None"),
    (SCORES, {"axis": (2, 3)}, r"axis is \(2, 3\)"),
    (SCORES, {"sinks": [0] * 6}, "must be 4 numbers"),
    (SCORES, {"sinks": [0] * 4, "axis": 1}, "sinks.*axis"),
    (SCORES, {"scale": np.inf}, "scale"),
    (SCORES, {"max_bias": -1}, "max_bias"),
    (SCORES, {"x": expanded(2**20, 2**20)}, "--max-"),
]

NO_GATES = {"g": None, "beta": None}
BHLD = {**PADDED, "q": PADDED["k"]}
GATED_DELTA_REFUSALS = [
    (PACKED, {"g": zeros(6, 4) + 0.9}, "g.*0.9.*logarithm"),
    (PACKED, {"g": zeros(6)}, r"g has shape \[6\], but needs \[tokens, Hs\] = \[6, 4\]"),
    (PACKED, {"g": zeros(6, 2)}, r"g has shape \[6, 2\]"),
    (PACKED, {"g": zeros(6, 4, 7)}, r"g has shape \[6, 4, 7\].*Dk = 8"),
    (PACKED, {"g": zeros(6, 4, dtype=np.int32)}, "g is int32"),
    (PACKED, {"g": [zeros(6, 4)]}, "g is a list, but q is not"),
    (PACKED, {"beta": zeros(6, 4, 8)}, r"beta has shape \[6, 4, 8\]"),
    (PACKED, {"beta": 0.5}, "beta is a float"),
    (BHLD, {"beta": zeros(2, 5, 4)}, r"\[batch, Hs, length\] = \[2, 4, 5\].*swapped"),
    (LIST, {"g": zeros(12, 4)}, "q is a list, but g is not"),
    (LIST, {"g": [None]}, "g has 1 sequences, but q has 2"),
    (LIST, {"g": [zeros(5, 4), zeros(7, 4)]}, r"g\[0\] has shape \[5, 4\]"),
    # Tokens.
    (LIST, {"q": [X, X[:2]], "k": [X[:2], X]}, r"k\[0\] has 2 rows, but q\[0\] has 6"),
    (LIST, {"lens": [6, 6]}, "leave out lens"),
    (PACKED, {"lens": [4, 4]}, "lens"),
    (PACKED, {"v": X[:5]}, "v .*5"),
    (BHLD, {"lens": [5]}, "lens has 1 entries"),
    (BHLD, {"lens": [5, 6]}, r"lens\[1\]"),
    (PACKED, {"token_mask": np.ones(6, np.int64)}, "int64.*positions.*token_mask != 0"),
    (PACKED, {"token_mask": zeros(6)}, "token_mask is float32.*bias"),
    (BHLD, {"token_mask": zeros(5, dtype=bool)}, r"\[5\], but needs \[batch, length\] = \[2, 5\]"),
    (LIST, {"token_mask": [None, zeros(5, dtype=bool)]}, r"token_mask\[1\] has shape \[5\]"),
    # Heads and states.
    (PACKED, {"k": zeros(6, 3, 8)}, "heads"),
    (PACKED, {"v": zeros(6, 4, 257)}, "257.*256"),
    (PACKED, {"initial_state": zeros(4, 8, 8)}, r"initial_state\[None\]"),
    (PACKED, {"v": X[..., :3], "initial_state": zeros(1, 4, 3, 8)}, r"\[1, 4, 8, 3\].*swapped"),
    (PACKED, {"initial_state": zeros(1, 4, 8, 8, dtype=int)}, "initial_state is int64"),
    (PACKED, {"lens": [], "initial_state": zeros(1, 4, 8, 8)}, r"= \[0, 4, 8, 8\]"),
    (LIST, {"initial_state": zeros(1, 4, 8, 8)}, r"\[1, 4, 8, 8\].*\[2, 4, 8, 8\]"),
    (LIST, {"initial_state": [None]}, "initial_state has 1 items"),
    (LIST, {"initial_state": [None, zeros(2, 8, 8)]}, r"initial_state\[1\] has shape"),
    (PACKED, {"delta": None}, "delta is None"),
    (PACKED, {"scale": np.nan}, "scale"),
    ({name: expanded(2**16, 64, 256) for name in "qkv"}, {"g": expanded(2**16, 1)}, "--max-"),
]

CASES = [
    pytest.param(operation, required | base | change, message, id=f"{operation}-{message}")
    for operation, required, refusals in (
        ("attention", {}, ATTENTION_REFUSALS),
        ("softmax", {}, SOFTMAX_REFUSALS),
        ("gated_delta", NO_GATES, GATED_DELTA_REFUSALS),
    )
    for base, change, message in refusals
]


@pytest.mark.parametrize(("operation", "arguments", "message"), CASES)
def test_the_cause_is_named(client, operation, arguments, message):
    with pytest.raises(attnd.InvalidArgument, match=message) as raised:
        getattr(client, operation)(**arguments)
    assert isinstance(raised.value, ValueError)
    assert raised.value.code == grpc.StatusCode.INVALID_ARGUMENT


def test_a_view_of_a_terabyte_is_refused_without_being_built(client):
    with pytest.raises(attnd.InvalidArgument, match="--max-"):
        client.attention(expanded(2**30, 32, 8), X, X)
