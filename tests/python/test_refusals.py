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


X = zeros(6, 4, 8)
PACKED = {"q": X, "k": X, "v": X}
LIST = {"q": [X, X], "k": [X, X], "v": [X, X]}
PADDED = {"q": zeros(2, 4, 3, 8), "k": zeros(2, 4, 5, 8), "v": zeros(2, 4, 5, 8), "layout": "bhld"}

REFUSALS = [
    (PACKED, {"q": X.astype(np.float64)}, r"q is float64.*astype\(np.float32\)"),
    (PACKED, {"v": torch.zeros(6, 4, 8, dtype=torch.int32)}, "v is int32"),
    (PACKED, {"k": torch.zeros(6, 4, 8, dtype=torch.float8_e5m2)}, "k cannot be read"),
    (PACKED, {"k": torch.zeros(6, 4, 8).to_sparse()}, "k cannot be read"),
    (PACKED, {"k": torch.zeros(6, 4, 8, device="meta")}, "k cannot be read"),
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
    (PACKED, {"causal": zeros(6, 6)}, "must be True or False"),
    (PACKED, {"q_offset": -(2**31) - 1}, "q_offset is -2147483649"),
    (PACKED, {"q_offset": []}, r"q_offset is \[\]"),
    (PACKED, {"window": (-1, 0)}, r"window\[0\] is -1.*None"),
    (PACKED, {"window": 4}, r"a pair \(left, right\)"),
    (PACKED, {"window": (2**31, 0), "q_offset": 2**31 - 1}, r"window\[0\] is 2147483648"),
    (PACKED, {"scale": np.nan}, "scale"),
    (PACKED, {"scale": 1e39}, r"scale is 1e\+39"),
    (PACKED, {"scale": 10**400}, "float32's range"),
    (PACKED, {"scale": "1"}, "scale is '1'"),
    (PACKED, {"softcap": -1}, "softcap"),
    (PACKED, {"softcap": 1e-60}, "round to 0"),
    (PACKED, {"max_bias": np.inf}, "max_bias"),
    (PACKED, {"alibi_slopes": []}, "must be 4 numbers"),
    (PACKED, {"sinks": zeros(4, 1)}, r"sinks\[0\] is \[0.0\]"),
    (PACKED, {"sinks": [0, 0, -1e300, 0]}, r"sinks\[2\]"),
    (PACKED, {"timeout": np.nan}, "timeout is nan"),
]


@pytest.mark.parametrize(("base", "change", "message"), REFUSALS, ids=[r[2] for r in REFUSALS])
def test_the_cause_is_named(client, base, change, message):
    with pytest.raises(attnd.InvalidArgument, match=message) as raised:
        client.attention(**(base | change))
    assert isinstance(raised.value, ValueError)
    assert raised.value.code == grpc.StatusCode.INVALID_ARGUMENT


def test_a_view_of_a_terabyte_is_refused_without_being_built(client):
    with pytest.raises(attnd.InvalidArgument, match="--max-"):
        client.attention(expanded(2**30, 32, 8), X, X)
