"""attnd.transformers.Cache and patch(), against Transformers' own cache in small models."""

import copy
import gc
import sys
from pathlib import Path

import pytest
import torch
from drop_in_support import (
    Twins,
    answered,
    assert_model_close,
    assert_same_generation,
    cached_models,
    generate,
    ids,
    import_transformers,
    padded_batch,
    small_config,
    small_models,
)
from support import cache_use, eventually, run

import attnd

transformers = import_transformers()
pytestmark = pytest.mark.usefixtures("leaves_no_cache", "registered")
Cache, patch = attnd.transformers.Cache, attnd.transformers.patch


def held(calls):
    """The layers of the first row's cache, as the server describes them."""
    return calls[-1].options["caches"][0].info().layers


@pytest.mark.parametrize("kind", ["llama", "gemma2", "gpt_oss", "llama4_text"])
def test_a_step_sends_only_its_new_token(kind):
    local, served = cached_models(kind)
    with Cache(served.config) as cache, answered() as calls:
        result = generate(served, padded_batch(), cache=cache)
        assert [layer.length for layer in held(calls).values()] == [17, 17]
    assert_same_generation(result, generate(local, padded_batch()))
    assert [call.tensors[1].shape[1] for call in calls] == [12] * 2 + [1] * 10


def test_a_sliding_layer_frees_the_keys_that_leave_its_window():
    with Twins("gemma2") as twins:
        twins.step(ids(100))
        twins.step(ids(1))
        # Four of the window, and 32 for going back.
        assert [layer.first_kept for layer in twins.held().values()] == [101 - 4 - 32, 0]


def test_keys_outside_a_window_are_hidden_as_dynamic_cache_drops_them():
    # Llama's mask knows of no window, but its config's cache does.
    with Twins("llama", sliding_window=5) as twins:
        for length in (9, 1, 50, 3):
            twins.step(ids(length))


@pytest.mark.parametrize("kind", ["llama", "gemma2", "qwen3_next"])
def test_beam_search(kind, client):
    local, served = cached_models(kind)
    before = cache_use(client)[0]
    options = {"num_beams": 3, "num_return_sequences": 3}
    with Cache(served.config) as cache:
        result = generate(served, padded_batch(), cache=cache, **options)
        eventually(lambda: cache_use(client)[0] == before + 9)
    assert_same_generation(result, generate(local, padded_batch(), **options))


def test_beam_search_reorders_states_that_are_all_in_the_client():
    local, served = cached_models("mamba")
    with Cache(served.config) as cache:
        result = generate(served, padded_batch(), cache=cache, num_beams=3)
    assert_same_generation(result, generate(local, padded_batch(), num_beams=3))


@pytest.mark.parametrize("kind", ["llama", "gemma2", "qwen3_next"])
def test_assisted_decoding_crops_the_rejected_tokens(kind):
    local, served = cached_models(kind)
    batch = {"input_ids": torch.arange(1, 96)[None].repeat(1, 2)[:, :100]}
    with Cache(served.config) as cache, answered() as calls:
        result = generate(served, batch, cache=cache, prompt_lookup_num_tokens=3)
        last = calls[-1].options["layer"]
        sent = sum(call.tensors[1].shape[1] for call in calls if call.options["layer"] == last)
        assert held(calls)[last].length == 105 < sent
    assert_same_generation(result, generate(local, batch))


@pytest.mark.parametrize("kind", ["llama", "qwen3_next"])
def test_a_copy_goes_on_by_itself(kind):
    local, served = cached_models(kind)
    first, second = ids(12, 12).split(1)
    second[:, :8] = first[:, :8]
    with Cache(served.config) as cache:
        served(first[:, :8], cache=cache)
        with copy.deepcopy(cache) as fork:
            for tokens, each in ((first, cache), (second, fork)):
                logits = served(tokens[:, 8:], cache=each).logits
                assert_model_close(logits, local(tokens).logits[:, 8:])
                each.close()


@pytest.mark.parametrize("kind", ["llama", "qwen3_next", "mamba"])
def test_rows_can_be_repeated_selected_and_reset(kind):
    local, served = cached_models(kind)
    tokens = ids(9, 9)
    with Cache(served.config) as cache:
        served(tokens[:, :8], cache=cache)
        cache.batch_repeat_interleave(2)
        cache.batch_select_indices(torch.tensor([3, 0, 2]))
        chosen = tokens[[1, 0, 1]]
        assert_model_close(served(chosen[:, 8:], cache=cache).logits, local(chosen).logits[:, 8:])
        with pytest.raises(attnd.InvalidArgument, match="holds 3 rows"):
            cache.batch_select_indices(torch.tensor([3]))
        cache.reset()
        assert_model_close(served(tokens, cache=cache).logits, local(tokens).logits)


def test_qwen3_next_gives_the_same_logits_with_both_kinds_of_layer_served():
    local, served = cached_models("qwen3_next")
    for side in ("left", "right"):
        batch = padded_batch((70, 33, 2), side)
        real = batch["attention_mask"].bool()
        with answered() as attention, answered("gated_delta") as delta:
            assert_model_close(served(**batch).logits[real], local(**batch).logits[real])
        # The counts also show that the other model of the class is not served.
        assert (len(attention), len(delta)) == (1, 2)


def test_qwen3_next_keeps_its_states_on_the_server_only_in_a_cache():
    local, served = cached_models("qwen3_next")
    expected = generate(local, padded_batch())
    with answered("gated_delta") as calls:
        assert_same_generation(generate(patch(served), padded_batch()), expected)
    assert [call.options["initial_state"] is None for call in calls] == [True] * 2 + [False] * 10

    with Cache(served.config) as cache, answered("gated_delta") as calls:
        assert_same_generation(generate(served, padded_batch(), cache=cache), expected)
        layers = {i: (layer.recurrent, layer.length) for i, layer in held(calls).items()}
        assert layers == {0: (True, 17), 1: (False, 17), 2: (True, 17)}


def test_layers_that_are_not_patched_keep_their_states_in_the_client():
    local, served = small_models("qwen3_next")
    with Cache(served.config) as cache, answered() as calls:
        result = generate(served, padded_batch(), cache=cache)
        assert list(held(calls)) == [1]
    assert_same_generation(result, generate(local, padded_batch()))


def test_patch_refuses_what_it_cannot_serve():
    with pytest.raises(attnd.InvalidArgument, match="LlamaForCausalLM has no gated delta"):
        patch(cached_models("llama")[1])
    local = patch(small_models("qwen3_next")[0])
    with torch.enable_grad(), pytest.raises(attnd.InvalidArgument, match="no_grad"):
        local(ids(4))
    with pytest.raises(attnd.InvalidArgument, match="one sequence a row"):
        local(ids(4), cu_seq_lens_q=torch.tensor([0, 2, 4]))


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
def test_another_attention_cannot_use_the_cache(implementation):
    model = cached_models("llama")[0]
    model.set_attn_implementation(implementation)
    with Cache(model.config) as cache, pytest.raises(attnd.InvalidArgument, match='="attnd"'):
        model(ids(4), cache=cache)


def test_misuse_is_named():
    served = cached_models("llama")[1]
    with pytest.raises(attnd.InvalidArgument, match=r"must be model\.config"):
        Cache(served)
    with pytest.raises(attnd.InvalidArgument, match="needs a LinearAttentionAndFullAttentionLayer"):
        Cache(small_config("falcon_h1"))
    with Cache(served.config) as cache:
        served(ids(4), cache=cache)
        with pytest.raises(attnd.InvalidArgument, match="0 or negative"):
            cache.crop(2)
        with pytest.raises(attnd.InvalidArgument, match="batch size is 2, but the cache holds 1"):
            served(ids(1, 1), cache=cache)
    with pytest.raises(attnd.NotFound, match="closed"):
        served(ids(1), cache=cache)


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_a_learned_prefix_goes_in_by_update(kind):
    with Twins(kind) as twins:
        for layer in (0, 0, 1, 1):
            k, v = torch.randn(2, 1, 2, 4, 16)
            for cache in (twins.usual, twins.cache):
                cache.update(k, v, layer)
            k.zero_()
        assert twins.cache.get_seq_length(1) == 8
        twins.both("batch_repeat_interleave", 2)
        twins.step(ids(3, 3))
        twins.step(ids(1, 1))
        assert [layer.length for layer in twins.held().values()] == [12, 12]


def test_a_prefix_that_is_being_trained_is_refused():
    k = torch.randn(1, 2, 4, 16, requires_grad=True)
    with torch.enable_grad(), pytest.raises(attnd.InvalidArgument, match="requires a gradient"):
        Cache(small_config("llama")).update(k, k, 0)


def test_keys_and_values_can_be_read_between_passes():
    with Twins("gemma2") as twins:
        twins.step(ids(50, 50))
        for ours, usual in zip(twins.cache.layers, twins.usual.layers, strict=True):
            assert_model_close(ours.keys.clone(), usual.keys)
            assert_model_close(ours.values[1], usual.values[1])
        keys = twins.cache.layers[0].keys
        twins.step(ids(1, 1))
        with pytest.raises(attnd.FailedPrecondition, match="has changed since"):
            keys.sum()


def test_a_dropped_cache_is_freed_with_no_help_from_the_cycle_collector(client):
    served = cached_models("qwen3_next")[1]
    before = cache_use(client)
    gc.disable()
    try:
        cache = Cache(served.config)
        for _ in range(2):
            served(ids(4, 4), cache=cache)
        eventually(lambda: cache_use(client)[0] == before[0] + 2)
        del cache
        eventually(lambda: cache_use(client) == before)
    finally:
        gc.enable()


def test_a_forked_child_goes_on_from_its_parents_cache(server):
    program = Path(__file__).with_name("forking_model.py")
    done = run(sys.executable, "-W", "ignore", program, ATTND_ADDRESS=server.address)
    assert done.returncode == 0, done.stdout
