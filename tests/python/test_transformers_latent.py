"""patch() serves DeepSeek's latent attention in its absorbed form, and all of Kimi Linear."""

import copy

import pytest
import torch
from drop_in_support import (
    Twins,
    answered,
    assert_model_close,
    assert_same_generation,
    cached_models,
    failing,
    generate,
    ids,
    import_transformers,
    padded_batch,
    small_models,
)
from support import cache_use

import attnd

import_transformers()
pytestmark = pytest.mark.usefixtures("leaves_no_context", "registered")
Cache, patch = attnd.transformers.Cache, attnd.transformers.patch

REAL_SIZES = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128}
REAL_SIZES |= {"v_head_dim": 128, "initializer_range": 0.05}
YARN = {"rope_type": "yarn", "factor": 40.0, "mscale": 1.0, "mscale_all_dim": 1.0}


@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize("changes", [{}, REAL_SIZES | {"rope_parameters": YARN}])
def test_deepseek_gives_eager_attentions_logits_from_its_latents(changes, cached):
    local, served = cached_models("deepseek_v3", **changes)
    rank, rotary = served.config.kv_lora_rank, served.config.qk_rope_head_dim
    with Cache(served.config) as cache, answered() as calls:
        result = generate(served, padded_batch(), cache=cache if cached else None)
    assert_same_generation(result, generate(local, padded_batch()))
    assert {call.options["value_size"] for call in calls} == {rank}
    assert [x.shape for x in calls[-1].tensors] == [
        (3, 1, 4, rank + rotary),
        (3, 1 if cached else 17, 1, rank + rotary),
    ]


def test_a_token_of_deepseek_takes_1152_bytes_in_each_layer(client):
    served = cached_models("deepseek_v3", **REAL_SIZES)[1].to(torch.bfloat16)
    before = cache_use(client)[1]
    with Cache(served.config) as cache:
        served(ids(128), cache=cache)
        assert cache_use(client)[1] - before == 2 * 128 * 1152


def test_latents_go_back_and_can_be_read_and_saved():
    with Twins("deepseek_v3") as twins:
        twins.step(ids(20))
        with failing(twins.served.lm_head), pytest.raises(ZeroDivisionError):
            twins.served(ids(3) + 1, cache=twins.cache)
        twins.both("crop", -5)
        twins.cache.save("latent")
        with twins.cache:
            twins.cache = Cache.open(twins.served.config, "latent")
        for ours, usual in zip(twins.cache.layers, twins.usual.layers, strict=True):
            assert_model_close(ours.keys.clone(), usual.keys)
            assert_model_close(ours.values.clone(), usual.values)
        twins.step(ids(3))


def test_a_window_of_latents_gets_its_freed_keys_back():
    with Twins("deepseek_v3", sliding_window=5) as twins:
        twins.step(ids(70))
        twins.both("activate_past_recording")
        twins.step(ids(50))
        twins.both("crop", -48)
        assert twins.held()[0].first_kept == 72 - 4
        twins.step(ids(3))


def test_a_projection_that_is_more_than_its_weight_is_heeded():
    """As an adapter's or a quantized one is."""
    with Twins("deepseek_v3") as twins:
        for model in (twins.local, twins.served):
            projection = model.model.layers[0].self_attn.kv_b_proj
            projection.register_forward_hook(lambda module, inputs, out: out.flip(-1))
        twins.step(ids(9))
        twins.step(ids(1))


def test_a_patched_model_can_be_copied_and_go_back_to_eager_attention():
    local, served = cached_models("deepseek_v3")
    twin = patch(copy.deepcopy(served))
    served.model.layers[0].self_attn.kv_b_proj.weight.zero_()
    for implementation, count in (("attnd", 2), ("eager", 0)):
        twin.set_attn_implementation(implementation)
        with answered() as calls:
            assert_model_close(twin(ids(9)).logits, local(ids(9)).logits)
        assert len(calls) == count


def test_without_patch_the_refusal_names_it():
    served = small_models("deepseek_v3")[1]
    with Cache(served.config) as cache, pytest.raises(attnd.InvalidArgument, match=r"patch\(\)"):
        served(ids(4), cache=cache)


def test_kimi_linear_keeps_its_states_and_latents_on_the_server():
    local, served = cached_models("kimi_linear")
    batch = padded_batch((70, 33, 2))
    expected = generate(local, batch)
    assert_same_generation(generate(served, batch), expected)
    with Cache(served.config) as cache, answered("gated_delta") as calls:
        assert_same_generation(generate(served, batch, cache=cache), expected)
        layers = calls[-1].options["caches"][0].info().layers.values()
    held = [(x.recurrent, x.latent, x.length) for x in layers]
    assert held == [(True, False, 75), (False, True, 75), (True, False, 75)]
    # A gate for each channel.
    assert calls[0].tensors[3].shape == (3, 70, 2, 16)
