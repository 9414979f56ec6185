"""A step with an earlier one's options and shapes takes a short path, to the same effect."""

import numpy as np
import pytest
import torch
from support import assert_same, delta_inputs, normal, tokens

import attnd
from attnd._caches import _repeats
from attnd._operations import _attention
from attnd._transport._worker import WORKER

STEP = Q, K, V = tokens(2)


def as_torch(value):
    if isinstance(value, list):
        return [as_torch(item) for item in value]
    return torch.from_numpy(value) if isinstance(value, np.ndarray) else value


def padded(*arrays):
    """For two sequences, as transposed views."""
    return [np.stack([x, -x]).swapaxes(1, 2) for x in arrays]


def lists(*arrays):
    return [[x, x[1:]] for x in arrays]


DELTA = delta_inputs(2)
CALLS = {
    "packed": ("attention", STEP, {"q_lens": [1, 1], "causal": True, "window": (3, None)}),
    "padded": ("attention", padded(*STEP), {"layout": "bhld", "sinks": normal(4), "scale": 0.3}),
    "lists": ("attention", lists(*STEP), {"return_lse": True, "q_offset": 1}),
    "bool mask": ("attention", padded(*STEP), {"layout": "bhld", "mask": normal(2, 1, 2, 2) > 0}),
    "wide mask": ("attention", padded(*STEP), {"layout": "bhld", "mask": np.eye(2)}),
    "latent": ("attention", lists(Q, K), {"value_size": 5}),
    "delta": ("gated_delta", lists(*DELTA), {"l2norm": True}),
    "masked delta": ("gated_delta", DELTA, {"lens": [1, 1], "token_mask": np.array([True, False])}),
}


@pytest.fixture
def checks(monkeypatch):
    """Has an item for each time that attention's arguments were read in full."""
    found, read = [], _attention.read_batch
    monkeypatch.setattr(_repeats, "_FORMS", {})
    monkeypatch.setattr(_attention, "read_batch", lambda *given: found.append(1) or read(*given))
    return found


@pytest.mark.parametrize("kind", [lambda value: value, as_torch], ids=["numpy", "torch"])
@pytest.mark.parametrize("name", CALLS)
def test_both_paths_send_and_return_the_same(relay, checks, name, kind):
    operation, inputs, options = CALLS[name]
    options = {key: x if isinstance(x, list) else kind(x) for key, x in options.items()}
    results = []
    for _ in range(2):
        with relay.client.cache() as a, relay.client.cache() as b:
            call = getattr(relay.client, operation)
            results.append(call(*kind(list(inputs)), caches=[a, b], layer=3, **options))
        getattr(relay.calls[-1], operation).caches.ids = b""
        assert len(_repeats._FORMS) == 1
    assert len(checks) == (operation == "attention")
    assert relay.calls[0] == relay.calls[1]
    assert type(results[0]) is type(results[1])
    torch.testing.assert_close(*results, rtol=0, atol=0)


def negated(x):
    """A view whose memory holds the opposite of its elements."""
    return torch._neg_view(-x)


def strided(x):
    return x.repeat_interleave(2, -1)[..., ::2]


@pytest.mark.parametrize("disguise", [negated, strided, lambda x: x.clone().requires_grad_()])
@pytest.mark.parametrize("as_list", [False, True])
def test_a_tensor_may_lie_otherwise_than_the_last_one(client, cache, checks, disguise, as_list):
    q, k, v = (x.bfloat16() for x in as_torch(STEP))
    cache.append(k, v)
    outs = [
        client.attention([q, x], caches=[cache, cache]) if as_list else cache.attention(x)
        for x in (q, disguise(q), disguise(q))
    ]
    assert len(checks) == (1 if as_list or disguise not in (negated, strided) else 2)
    torch.testing.assert_close(outs[1:], outs[:1] * 2, rtol=0, atol=0)


@pytest.mark.parametrize("bad", [torch.tensor(Q).to_sparse(), torch.tensor(Q).to("meta")])
def test_a_bad_item_of_a_list_is_named_and_changes_nothing(client, cache, bad):
    q, k, v = as_torch(STEP)
    with client.cache() as other:
        client.attention([q, q], [k, k], [v, v], caches=[cache, other])
        with pytest.raises(attnd.InvalidArgument, match=r"q\[1\] cannot be read"):
            client.attention([q, bad], [k, k], [v, v], caches=[cache, other])
        client.attention([q, q], [k, k], [-v, -v], caches=[cache, other])
        assert other.length() == 4


def test_the_layer_and_the_elements_may_differ(client, cache, checks):
    outs = [cache.attention(Q, K, V + layer, layer=layer) for layer in range(3)]
    assert len(checks) == 1
    for layer, out in enumerate(outs):
        assert_same(out, cache.attention(Q, layer=layer))
        np.testing.assert_allclose(out, client.attention(Q, K, V) + layer, atol=1e-5)


def test_an_option_that_was_changed_in_place_is_seen(cache):
    cache.append(K, V)
    sinks = torch.zeros(4)
    before = cache.attention(Q, sinks=sinks)
    sinks += 50
    assert np.abs(cache.attention(Q, sinks=sinks)).max() < 1e-9 < np.abs(before).max()


@pytest.mark.parametrize(
    ("good", "bad"),
    [
        ({"q_offset": 1}, {"q_offset": True}),
        ({"q_offset": 1}, {"q_offset": 1.0}),
        ({"window": (1, 0)}, {"window": (True, 0)}),
        ({"q": Q}, {"q": np.ma.masked_less(Q, 0)}),
        ({"q": Q}, {"q": Q.view(np.int32)}),
        ({"q": torch.tensor(Q)}, {"q": torch.tensor(Q).to_sparse()}),
        ({"mask": np.ones((2, 2), bool)}, {"mask": np.ones((2, 2), np.uint8)}),
    ],
)
def test_a_bad_argument_is_not_taken_for_an_equal_good_one(cache, good, bad):
    cache.append(K, V)
    cache.attention(**{"q": Q} | good)
    with pytest.raises(attnd.InvalidArgument):
        cache.attention(**{"q": Q} | bad)


def test_autocast_changes_nothing(client, cache):
    q, k, v = as_torch(tokens(2, np.float16))
    cache.append(k, v)
    with torch.autocast("cpu", torch.bfloat16):
        outs = [client.attention([q, q], caches=[cache, cache]) for _ in range(2)]
    torch.testing.assert_close(*outs, rtol=0, atol=0)


def test_an_expanded_mask_is_still_sent_once(relay):
    with relay.client.cache() as cache:
        cache.append(K, V)
        for mask in normal(4, 2, 2), *[np.broadcast_to(normal(2), (4, 2, 2))] * 2:
            cache.attention(Q, mask=mask)
    assert [len(call.attention.masks.data) for call in relay.calls[1:]] == [64, 8, 8]


def test_a_step_on_an_open_stream_does_not_pass_through_the_worker(cache, monkeypatch):
    cache.attention(*STEP)
    with monkeypatch.context() as patch:
        patch.setattr(WORKER, "submit", None)
        cache.attention(*STEP)
    assert cache.length() == 4
