"""attnd.transformers.Cache and patch(), against Transformers' own cache in small models."""

import copy

import pytest
import torch
from drop_in_support import (
    answered,
    assert_model_close,
    assert_same_generation,
    generate,
    import_transformers,
    padded_batch,
    small_config,
    small_models,
)
from support import cache_use

import attnd

transformers = import_transformers()
Cache, patch = attnd.transformers.Cache, attnd.transformers.patch


@pytest.fixture(autouse=True)
def _registered(server, leaves_no_cache):
    attnd.transformers.register(server.address)
    with torch.no_grad():
        yield


def models(kind):
    local, served = small_models(kind)
    return local, patch(served) if kind == "qwen3_next" else served


def ids(*lengths):
    return padded_batch(lengths)["input_ids"]


def held(calls):
    """The layers of the first row's cache, as the server describes them."""
    return calls[-1].options["caches"][0].info().layers


@pytest.mark.parametrize("kind", ["llama", "gemma2", "gpt_oss", "llama4_text"])
def test_a_step_sends_only_its_new_token(kind):
    local, served = models(kind)
    with Cache(served.config) as cache, answered() as calls:
        result = generate(served, padded_batch(), cache=cache)
        assert [layer.length for layer in held(calls).values()] == [17, 17]
    assert_same_generation(result, generate(local, padded_batch()))
    assert [call.tensors[1].shape[1] for call in calls] == [12] * 2 + [1] * 10


def test_a_sliding_layer_frees_the_keys_that_leave_its_window():
    served = models("gemma2")[1]
    with Cache(served.config) as cache, answered() as calls:
        generate(served, padded_batch(), cache=cache)
        assert [layer.first_kept for layer in held(calls).values()] == [17 - 5, 0]
        with pytest.raises(attnd.FailedPrecondition, match="layer 0 has freed keys"):
            cache.crop(-2)
        assert [layer.length for layer in held(calls).values()] == [17, 17]


@pytest.mark.parametrize("kind", ["llama", "gemma2", "qwen3_next"])
def test_beam_search(kind, client):
    local, served = models(kind)
    before = cache_use(client)[0]
    options = {"num_beams": 3, "num_return_sequences": 3}
    with Cache(served.config) as cache:
        result = generate(served, padded_batch(), cache=cache, **options)
        assert cache_use(client)[0] == before + 9
    assert_same_generation(result, generate(local, padded_batch(), **options))


@pytest.mark.parametrize("kind", ["llama", "gemma2", "qwen3_next"])
def test_assisted_decoding_crops_the_rejected_tokens(kind):
    local, served = models(kind)
    batch = {"input_ids": torch.arange(1, 96)[None].repeat(1, 2)[:, :100]}
    with Cache(served.config) as cache, answered() as calls:
        result = generate(served, batch, cache=cache, prompt_lookup_num_tokens=3)
        last = calls[-1].options["layer"]
        sent = sum(call.tensors[1].shape[1] for call in calls if call.options["layer"] == last)
        assert held(calls)[last].length == 105 < sent
    assert_same_generation(result, generate(local, batch))


@pytest.mark.parametrize("kind", ["llama", "qwen3_next"])
def test_a_copy_goes_on_by_itself(kind):
    local, served = models(kind)
    first, second = ids(12, 12).split(1)
    second[:, :8] = first[:, :8]
    with Cache(served.config) as cache:
        served(first[:, :8], cache=cache)
        with copy.deepcopy(cache) as fork:
            for tokens, each in ((first, cache), (second, fork)):
                logits = served(tokens[:, 8:], cache=each).logits
                assert_model_close(logits, local(tokens).logits[:, 8:])
                each.close()


@pytest.mark.parametrize("kind", ["llama", "qwen3_next"])
def test_rows_can_be_repeated_selected_and_reset(kind):
    local, served = models(kind)
    tokens = ids(9, 9)
    with Cache(served.config) as cache:
        served(tokens[:, :6], cache=cache)
        cache.batch_repeat_interleave(2)
        cache.batch_select_indices(torch.tensor([3, 0, 2]))
        chosen = tokens[[1, 0, 1]]
        assert_model_close(served(chosen[:, 6:], cache=cache).logits, local(chosen).logits[:, 6:])
        with pytest.raises(attnd.InvalidArgument, match="holds 3 rows"):
            cache.batch_select_indices(torch.tensor([3]))
        cache.reset()
        assert_model_close(served(tokens, cache=cache).logits, local(tokens).logits)


def test_qwen3_next_gives_the_same_logits_with_both_kinds_of_layer_served():
    local, served = models("qwen3_next")
    for side in ("left", "right"):
        batch = padded_batch((70, 33, 2), side)
        real = batch["attention_mask"].bool()
        with answered() as attention, answered("gated_delta") as delta:
            assert_model_close(served(**batch).logits[real], local(**batch).logits[real])
        # The counts also show that the other model of the class is not served.
        assert (len(attention), len(delta)) == (1, 2)


def test_qwen3_next_keeps_its_states_on_the_server_only_in_a_cache():
    local, served = models("qwen3_next")
    expected = generate(local, padded_batch())
    with answered("gated_delta") as calls:
        assert_same_generation(generate(patch(served), padded_batch()), expected)
    assert [call.options["initial_state"] is None for call in calls] == [True] * 2 + [False] * 10

    with Cache(served.config) as cache, answered("gated_delta") as calls:
        assert_same_generation(generate(served, padded_batch(), cache=cache), expected)
        layers = {i: (layer.recurrent, layer.length) for i, layer in held(calls).items()}
        assert layers == {0: (True, 17), 1: (False, 17), 2: (True, 17)}
        cache.activate_past_recording()
        with pytest.raises(attnd.FailedPrecondition, match="layer 0 has a recurrent state"):
            cache.crop(-1)


def test_layers_that_are_not_patched_keep_their_states_in_the_client():
    local, served = small_models("qwen3_next")
    with Cache(served.config) as cache, answered() as calls:
        result = generate(served, padded_batch(), cache=cache)
        assert list(held(calls)) == [1]
    assert_same_generation(result, generate(local, padded_batch()))


def test_patch_refuses_what_it_cannot_serve():
    with pytest.raises(attnd.InvalidArgument, match="LlamaForCausalLM has no GatedDeltaNet"):
        patch(models("llama")[1])
    local = patch(small_models("qwen3_next")[0])
    with torch.enable_grad(), pytest.raises(attnd.InvalidArgument, match="no_grad"):
        local(ids(4))
    with pytest.raises(attnd.InvalidArgument, match="one sequence a row"):
        local(ids(4), cu_seq_lens_q=torch.tensor([0, 2, 4]))


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
def test_another_attention_cannot_use_the_cache(implementation):
    model = models("llama")[0]
    model.set_attn_implementation(implementation)
    with Cache(model.config) as cache, pytest.raises(attnd.InvalidArgument, match='="attnd"'):
        model(ids(4), cache=cache)


def test_misuse_is_named():
    served = models("llama")[1]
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


def test_a_cache_is_refused_after_a_failed_step_until_it_is_reset():
    local, served = models("llama")
    with Cache(served.config) as cache:
        with answered() as calls:
            served(ids(4), cache=cache)
        calls[0].options["caches"][0].close()
        with pytest.raises(attnd.NotFound):
            served(ids(1), cache=cache)
        with pytest.raises(attnd.FailedPrecondition, match=r"a step failed with NotFound.*reset"):
            served(ids(1), cache=cache)
        cache.reset()
        assert_model_close(served(ids(4), cache=cache).logits, local(ids(4)).logits)
