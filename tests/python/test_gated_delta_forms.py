"""The gated delta rule's gates, token masks and states in each form of a batch."""

import ml_dtypes
import numpy as np
import oracle
import pytest
import torch
from support import assert_delta_close, assert_same, delta_inputs, normal, pad

from attnd.v1 import gated_delta_pb2

LENS = [3, 0, 17, 4]
STATES = normal(4, 4, 16, 8)


def batch(lens=LENS, **geometry):
    """gated_delta's tensors by name, as lists."""
    rows = [delta_inputs(length, seed=i, **geometry) for i, length in enumerate(lens)]
    return dict(zip(["q", "k", "v", "g", "beta"], map(list, zip(*rows, strict=True)), strict=True))


def per_token(make, *tail):
    return [make(normal(length, *tail, seed=9)) for length in LENS]


def falling(x):
    return -np.abs(x)


def check(results, tensors, initial_state=None, **options):
    """`results` are a list of outputs and the array of states."""
    assert len(results[0]) == len(results[1]) == len(tensors["q"])
    for i, result in enumerate(zip(*results, strict=True)):
        own = {name: None if items is None else items[i] for name, items in tensors.items()}
        start = None if initial_state is None else initial_state[i]
        assert_delta_close(result, oracle.gated_delta(**own, initial_state=start, **options))


def send(client, form, tensors, **options):
    """Sends lists in `form`, with NaN in any padding, and returns the outputs as a list."""
    if form == "list":
        return client.gated_delta(**tensors, **options)

    def join(items):
        if form == "packed":
            return pad([np.concatenate(items)], 30)[0]
        padded = pad(items, 20)
        return padded.swapaxes(1, 2) if form == "bhld" and padded.ndim > 2 else padded

    joined = {name: None if items is None else join(items) for name, items in tensors.items()}
    layout = None if form == "packed" else form
    out, state = client.gated_delta(**joined, layout=layout, lens=LENS, **options)
    if form == "packed":
        *outs, padding = np.split(out, np.cumsum(LENS))
    else:
        out = out.swapaxes(1, 2) if form == "bhld" else out
        outs = [row[:length] for row, length in zip(out, LENS, strict=True)]
        padding = out[np.arange(20) >= np.array(LENS)[:, None]]
    assert (padding == 0).all()
    return outs, state


VARIANTS = {
    "plain": ({}, {}),
    "no-gates": ({"g": None, "beta": None}, {}),
    "shared-gates": ({"g": per_token(falling, 1), "beta": per_token(lambda x: x % 1, 1)}, {}),
    "channels": ({"g": per_token(falling, 4, 16)}, {}),
    "shared-channels": ({"g": per_token(falling, 1, 16)}, {}),
    "trailing-1": ({"g": per_token(falling, 4, 1), "beta": per_token(lambda x: x % 1, 4, 1)}, {}),
    "token-mask": ({"token_mask": per_token(lambda x: x > -0.5)}, {"initial_state": STATES}),
    "l2norm": ({"k": per_token(lambda x: 5 * x, 2, 16)}, {"l2norm": True, "scale": -2}),
    "no-delta": ({}, {"delta": False, "initial_state": list(STATES)}),
    "zero-scale": ({}, {"scale": 0.0}),
}


@pytest.mark.parametrize("form", ["list", "packed", "bhld", "blhd"])
@pytest.mark.parametrize(("changes", "options"), VARIANTS.values(), ids=VARIANTS)
def test_options_match_the_oracle(client, form, changes, options):
    tensors = batch() | changes
    check(send(client, form, tensors, **options), tensors, **options)


def test_the_items_of_a_list_need_not_be_alike(client):
    tensors = batch([3, 5, 17, 4])
    g, beta = tensors["g"], tensors["beta"]
    tensors["g"] = [g[0][:, :1].astype(np.float64), None, falling(normal(17, 4, 16)), g[3]]
    tensors["beta"] = [None, beta[1].astype(np.float16), torch.tensor(beta[2]).bfloat16(), None]
    tensors["token_mask"] = [np.array([True, False, True]), None, torch.arange(17) % 3 > 0, None]
    states = [None, STATES[1].astype(np.float16), torch.tensor(STATES[2]).double(), None]
    check(client.gated_delta(**tensors, initial_state=states), tensors, states)


def test_gates_travel_no_wider_than_they_were_given(spied):
    client, sent = spied
    g = [None, *per_token(lambda x: falling(x).astype(ml_dtypes.bfloat16), 1)[1:]]
    tensors = batch() | {"g": g, "beta": [None] * 4, "token_mask": [None] * 4}
    check(client.gated_delta(**tensors, initial_state=[None] * 4), tensors)
    [(method, [message])] = sent
    request = gated_delta_pb2.GatedDeltaRequest.FromString(message)
    assert (method, request.g.shape, len(request.g.data)) == ("GatedDelta", [24, 1], 48)
    assert not any(map(request.HasField, ["beta", "token_mask", "initial_state"]))


def test_states_from_separate_calls_go_on_in_one_batch(client):
    states = [client.gated_delta(*delta_inputs(5, seed=seed))[1] for seed in range(4)]
    results = client.gated_delta(**batch(), initial_state=states)
    check(results, batch(), np.concatenate(states))
    assert_same(results[1][1], states[1][0])


def test_an_empty_list_takes_its_sizes_from_the_state_if_there_is_one(client):
    out, state = client.gated_delta([], [], [], [], None, token_mask=[], initial_state=[])
    assert (out, state.shape, state.dtype) == ([], (0, 1, 1, 1), np.float32)
    _, state = client.gated_delta([], [], [], None, None, initial_state=torch.ones(0, 4, 16, 8))
    assert (type(state), state.shape) == (torch.Tensor, (0, 4, 16, 8))


@pytest.mark.parametrize(
    ("tokens", "options", "sequences"),
    [
        ((0,), {}, 1),
        ((0,), {"lens": []}, 0),
        ((5,), {"lens": []}, 0),
        ((0, 5), {"layout": "blhd"}, 0),
        ((0, 5), {"layout": "blhd", "lens": []}, 0),
        ((3, 0), {"layout": "blhd"}, 3),
    ],
)
def test_without_tokens_the_state_comes_back(client, tokens, options, sequences):
    q, v, gate = normal(*tokens, 4, 16), normal(*tokens, 4, 8), np.zeros((*tokens, 4))
    options = options | {"initial_state": STATES[:sequences], "token_mask": np.ones(tokens, bool)}
    out, state = client.gated_delta(q, q, v, gate, gate, verify=True, **options)
    assert_same(out, np.zeros_like(v))
    assert_same(state, STATES[:sequences])


def test_large_requests_are_chunked(spied):
    client, sent = spied
    lens = [301, 2, 290]
    tensors = batch(lens, heads=(4, 4, 4), sizes=(128, 64))
    tensors["g"] = [falling(normal(128, 4, length, dtype=np.float64)).T for length in lens]
    tensors["token_mask"] = [normal(length) > -1 for length in lens]
    states = normal(3, 4, 128, 64, dtype=np.float16)
    check(client.gated_delta(**tensors, initial_state=states), tensors, states)
    assert [method for method, _ in sent] == ["Chunked"]


def test_a_small_request_may_have_large_states(client):
    tensors = batch([1] * 5, heads=(1, 1, 4), sizes=(256, 256))
    check(client.gated_delta(**tensors), tensors)
