"""attnd.torch.scaled_dot_product_attention against PyTorch's own, in float64."""

import sys

import pytest
import torch
from drop_in_support import answered
from support import assert_close, normal, run
from torch.nn.attention import bias
from torch.nn.functional import scaled_dot_product_attention as pytorch_sdpa

import attnd
from attnd.torch import scaled_dot_product_attention as sdpa


@pytest.fixture(autouse=True)
def _address(server, monkeypatch):
    monkeypatch.setenv("ATTND_ADDRESS", server.address)


def tensor(*shape, seed=0):
    return torch.from_numpy(normal(*shape, seed=seed))


def inputs(q=(2, 4), k=None, v=None, queries=5, keys=7):
    """q, k and v with these leading axes."""
    k = q if k is None else k
    v = k if v is None else v
    return tensor(*q, queries, 16), tensor(*k, keys, 16, seed=1), tensor(*v, keys, 8, seed=2)


def check(q, k, v, attn_mask=None, **options):
    """Gives the one call that the server answered."""
    with answered() as calls:
        out = sdpa(q, k, v, attn_mask, **options)
    if attn_mask is not None and attn_mask.is_floating_point():
        attn_mask = attn_mask.double()
    assert out.dtype == q.dtype
    assert out.is_contiguous()
    assert_close(out, pytorch_sdpa(q.double(), k.double(), v.double(), attn_mask, **options))
    (call,) = calls
    return call


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("leading", [(), (3,), (2, 4), (2, 3, 4), (2, 1, 3, 2)])
def test_any_number_of_leading_axes(leading, dtype):
    check(*(x.to(dtype) for x in inputs(leading)))


@pytest.mark.parametrize(
    "leading",
    [
        [(2, 4), (1, 4), (1, 4)],
        [(1, 4), (2, 4), (2, 4)],
        [(2, 1), (2, 4), (2, 4)],
        [(2, 4), (2, 1), (2, 4)],
        [(2, 4), (), (4,)],
        [(), (), (3, 2)],
        [(2, 1, 4), (3, 1), (2, 3, 4)],
    ],
)
def test_leading_axes_broadcast(leading):
    check(*inputs(*leading))


@pytest.mark.parametrize(("queries", "keys"), [(6, 6), (1, 7), (3, 7), (7, 3)])
def test_is_causal_aligns_top_left(queries, keys):
    call = check(*inputs(queries=queries, keys=keys), is_causal=True)
    assert call.options["mask"] is None


@pytest.mark.parametrize("make", [bias.causal_upper_left, bias.causal_lower_right])
def test_causal_biases(make):
    q, k, v = inputs()
    expected = pytorch_sdpa(q.double(), k.double(), v.double(), make(5, 7))
    assert_close(sdpa(q, k, v, make(5, 7)), expected)
    with pytest.raises(attnd.InvalidArgument, match="bias for 4 queries"):
        sdpa(q, k, v, make(4, 7))


@pytest.mark.parametrize(("k", "v", "sent"), [(3, 3, 3), (1, 1, 1), (12, 12, 12), (2, 3, 6)])
def test_grouped_heads_are_repeated_only_if_k_and_v_differ(k, v, sent):
    call = check(*inputs((2, 12), (2, k), (2, v)), enable_gqa=True, is_causal=True)
    assert call.tensors[1].shape[1] == sent


@pytest.mark.parametrize("scale", [0.0, -0.3, 0.5])
def test_scale(scale):
    check(*inputs(), scale=scale)


@pytest.mark.parametrize("dtype", [torch.bool, torch.float32])
@pytest.mark.parametrize(
    "shape",
    [
        (5, 7),
        (1, 7),
        (5, 1),
        (4, 5, 7),
        (3, 1, 1, 7),
        (2, 1, 1, 1, 7),
        (2, 1, 1, 4, 5, 7),
        (2, 1, 3, 1, 5, 7),
        (2, 2, 3, 4, 5, 7),
    ],
)
def test_masks_broadcast_and_are_never_expanded(shape, dtype):
    mask = tensor(*shape, seed=3)
    mask = mask > -0.5 if dtype == torch.bool else mask.masked_fill(mask < -0.5, -torch.inf)
    q, k, v = inputs((2, 2, 3, 4))
    for given in (mask, mask.expand(2, 2, 3, 4, 5, 7)):
        assert check(q, k, v, given).options["mask"].numel() == mask.numel()


def test_a_row_with_nothing_visible_is_zero():
    mask = torch.arange(5)[:, None].expand(5, 7) != 2
    assert not sdpa(*inputs(), mask)[:, :, 2].any()


def test_a_mask_and_is_causal_both_apply():
    q, k, v = inputs()
    mask = torch.arange(7) != 1
    assert_close(sdpa(q, k, v, mask, 0.0, True), pytorch_sdpa(q, k, v, mask.expand(5, 7).tril()))


def test_transposed_inputs():
    check(*(x.transpose(1, 2).contiguous().transpose(1, 2) for x in inputs()))


@pytest.mark.parametrize("sizes", [{"q": (0, 4)}, {"q": (2, 0)}, {"queries": 0}, {"keys": 0}])
def test_empty_inputs(sizes):
    q, k, v = inputs(**sizes)
    assert torch.equal(sdpa(q, k, v), torch.zeros(*q.shape[:-1], 8))


def test_autocast_sets_the_dtype():
    q, k, v = inputs()
    with torch.autocast("cpu", torch.bfloat16):
        out = sdpa(q, k.bfloat16(), v)
        assert out.dtype == pytorch_sdpa(q, k.bfloat16(), v).dtype == torch.bfloat16
    assert_close(out, pytorch_sdpa(*(x.bfloat16().double() for x in (q, k, v))))


def test_it_can_be_called_from_compiled_code():
    q, k, v = inputs()
    compiled = torch.compile(lambda q: sdpa(2 * q, k, v) + 1, backend="eager")
    assert_close(compiled(q), pytorch_sdpa(2 * q, k, v) + 1)


@pytest.mark.parametrize("name", ["query", "key", "value", "attn_mask"])
def test_a_need_for_gradients_is_refused(name):
    arguments = dict(zip(("query", "key", "value"), inputs(), strict=True), attn_mask=tensor(5, 7))
    arguments[name].requires_grad_()
    with pytest.raises(attnd.InvalidArgument, match=f"{name} requires a gradient.*no_grad"):
        sdpa(**arguments)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert_close(sdpa(**arguments), pytorch_sdpa(**arguments))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dropout_p": 0.1}, "dropout_p is 0.1.*no dropout"),
        ({"query": normal(5, 16)}, "query is a ndarray"),
        ({"query": tensor(16)}, r"query has shape \[16\]"),
        ({"query": tensor(2, 4, 5, 16).to_sparse()}, "query is nested or sparse"),
        ({"query": tensor(2, 4, 5, 8)}, r"need \[..., L, E\]"),
        ({"query": tensor(2, 4, 5, 16).half()}, "one dtype"),
        ({"query": tensor(3, 4, 5, 16)}, "do not broadcast$"),
        ({"query": tensor(2, 8, 5, 16)}, "pass enable_gqa=True"),
        ({"query": tensor(2, 6, 5, 16), "enable_gqa": True}, "must divide"),
        ({"attn_mask": tensor(2, 5, 7)}, r"attn_mask has shape \[2, 5, 7\]"),
        ({"attn_mask": tensor(2, 2, 4, 5, 7)}, "does not broadcast"),
        ({"attn_mask": tensor(5, 7).long()}, "must be bool or float"),
        ({"is_causal": "yes"}, "is_causal is 'yes'"),
        ({"address": 50051}, "address is 50051"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    arguments = dict(zip(("query", "key", "value"), inputs(), strict=True))
    with pytest.raises(attnd.InvalidArgument, match=message):
        sdpa(**arguments | changes)


def test_float64_is_refused():
    with pytest.raises(attnd.InvalidArgument, match="float64"):
        sdpa(*(x.double() for x in inputs()))


def test_the_address_is_read_at_each_call(server, other_client, monkeypatch):
    with answered() as calls:
        sdpa(*inputs())
        monkeypatch.setenv("ATTND_ADDRESS", other_client.address)
        sdpa(*inputs())
        sdpa(*inputs(), address=server.address)
    assert [c.address for c in calls] == [server.address, other_client.address, server.address]


def test_pytorch_is_imported_only_when_the_drop_in_is_used():
    program = """
import sys, attnd
assert not {"torch", "transformers"} & sys.modules.keys()
sys.modules["torch"] = None
attnd.torch
"""
    assert (
        "ModuleNotFoundError: import of torch halted" in run(sys.executable, "-c", program).stdout
    )
