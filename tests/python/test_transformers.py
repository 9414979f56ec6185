"""The Transformers plug-in's attention and masks, against eager attention in small models."""

import sys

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
from support import assert_close, qkv, run

import attnd

transformers = import_transformers()
pytestmark = pytest.mark.usefixtures("registered")


def compare(local, served, batch):
    """Checks the first output at the real tokens, and gives each layer's options."""
    real = batch["attention_mask"].bool()
    with answered() as calls:
        assert_model_close(served(**batch)[0][real], local(**batch)[0][real])
    assert len(calls) == served.config.num_hidden_layers
    return [call.options for call in calls]


def attend(module, *tensors, **options):
    return transformers.AttentionInterface()["attnd"](module, *tensors, **options)[0]


def test_a_causal_mask_travels_as_a_flag_and_padding_as_one_row_or_lengths():
    models = small_models("llama")
    none, left, right = (
        compare(*models, batch)[0]
        for batch in (padded_batch((9, 9)), padded_batch(), padded_batch(side="right"))
    )
    assert all(options["causal"] for options in (none, left, right))
    assert not {"mask", "kv_lens"} & none.keys()
    assert left["mask"].shape == (3, 1, 1, 12)
    assert (right["kv_lens"], right.get("mask")) == ([12, 7, 3], None)


@pytest.mark.parametrize("side", ["left", "right"])
def test_gemma2_passes_on_its_softcap_and_its_window(side):
    sliding, full = compare(*small_models("gemma2"), padded_batch(side=side))
    assert (sliding["window"], sliding["softcap"]) == ((4, 0), 1.0)
    assert "window" not in full


def test_gpt_oss_passes_on_its_sinks():
    assert compare(*small_models("gpt_oss"), padded_batch())[0]["sinks"].shape == (4,)


def test_modernbert_has_a_window_on_both_sides():
    ids = {"cls_token_id": 1, "sep_token_id": 2}
    models = small_models("modernbert", "AutoModel", local_attention=6, **ids)
    assert compare(*models, padded_batch(side="right"))[1]["window"] == (3, 3)


def test_chunks_are_not_taken_for_a_window():
    options = compare(*small_models("llama4_text"), padded_batch())[0]
    assert options["mask"].shape == (3, 1, 12, 12)


def test_a_model_may_compute_with_its_mask():
    options = compare(*small_models("doge", num_key_value_heads=2), padded_batch())[0]
    assert options["mask"].is_floating_point()


def test_a_model_that_knows_only_added_masks_gets_one():
    # DeepSeek V4 joins columns of 0 and -inf to its mask.
    sizes = {"head_dim": 16, "q_lora_rank": 8, "o_lora_rank": 8, "o_groups": 2, "sliding_window": 5}
    experts = {"n_routed_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    models = small_models("deepseek_v4", **sizes, **experts)
    assert compare(*models, padded_batch((140, 7)))[0]["mask"].is_floating_point()


def test_a_sparse_layer_is_served_through_its_mask():
    latents = {"kv_lora_rank": 8, "q_lora_rank": 8, "num_key_value_heads": 4}
    models = small_models("deepseek_v32", index_topk=4, index_n_heads=8, **latents)
    mask = compare(*models, padded_batch())[0]["mask"]
    assert (mask == 0).sum(-1).max() == 4


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_position_bias_combines_with_padding(side):
    models = small_models("t5", "AutoModelForTextEncoding", d_kv=8, d_ff=32)
    options = compare(*models, padded_batch(side=side))[0]
    assert options["mask"].shape == (3 if side == "left" else 1, 4, 12, 12)


def test_packed_sequences_stay_apart():
    local, served = small_models("mistral")
    ids = padded_batch((12,))["input_ids"]
    packed = served(ids, position_ids=torch.tensor([[*range(8), *range(4)]]), use_cache=False)
    assert_model_close(packed.logits, torch.cat([local(x).logits for x in ids.split(8, 1)], 1))


def test_the_callers_own_4d_mask_replaces_the_causal_one():
    local, served = small_models("llama")
    ids, mask = padded_batch((12,))["input_ids"], torch.randn(1, 1, 12, 12)
    assert_model_close(*(model(ids, attention_mask=mask).logits for model in (served, local)))


def test_a_mask_that_is_written_to_is_sent_as_it_then_is():
    config = small_models("llama")[1].config
    q, k, v = map(torch.from_numpy, qkv(1, 2, 4, 8))
    mask = transformers.masking_utils.create_causal_mask(config, q[:, 0], None, None)
    mask[..., 0, :] = True
    expected = torch.ones(4, 4, dtype=torch.bool).tril()
    expected[0] = True
    reference = torch.nn.functional.scaled_dot_product_attention(q, k, v, expected)
    assert_close(attend(torch.nn.Module(), q, k, v, mask), reference.transpose(1, 2))


def test_some_rows_of_a_mask_are_not_built_until_they_are_written_to():
    config = small_models("llama")[1].config
    q, k, v = map(torch.from_numpy, qkv(1, 2, 4, 8))
    mask = transformers.masking_utils.create_causal_mask(config, q[:, 0], None, None)
    expected, rows = torch.ones(4, 4, dtype=torch.bool).tril(), mask[:, :, 1:3, :]
    for written in (False, True):
        if written:
            mask[:, :, 2:, :].fill_(True)
            expected[2:] = True
        with answered() as calls:
            out = attend(torch.nn.Module(), q[:, :, 1:3], k, v, rows)
        assert ("mask" in calls[0].options) == written
        reference = torch.nn.functional.scaled_dot_product_attention(q, k, v, expected)
        assert_close(out, reference[:, :, 1:3].transpose(1, 2))


@pytest.mark.parametrize("causal", [False, True])
def test_without_a_mask_the_layer_says_what_is_hidden(causal):
    q, k, v = map(torch.from_numpy, qkv(1, 2, 9, 8))
    layer = torch.nn.Module()
    layer.is_causal = causal
    band = torch.ones(9, 9, dtype=torch.bool).triu(-2).tril(0 if causal else 2)
    reference = torch.nn.functional.scaled_dot_product_attention(q, k, v, band)
    assert_close(attend(layer, q, k, v, None, sliding_window=3), reference.transpose(1, 2))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_generation_with_transformers_own_caches(kind, cache):
    local, served = small_models(kind)
    with answered() as calls:
        result = generate(served, padded_batch(), cache_implementation=cache)
    assert_same_generation(result, generate(local, padded_batch()))
    assert len(calls) == 6 * 2
    assert all(call.options["causal"] for call in calls)


@pytest.mark.parametrize("kind", ["llama", "gpt_oss", "llama4_text", "doge"])
def test_the_empty_slots_of_a_static_cache_are_not_sent(kind):
    # Llama 4's chunks give a whole bool mask, and Doge makes a float one.
    chunks = {"attention_chunk_size": 4096} if kind == "llama4_text" else {}
    local, served = small_models(kind, num_key_value_heads=2, **chunks)
    cache = transformers.StaticCache(served.config, max_cache_len=2048)
    with answered() as calls:
        result = generate(served, padded_batch((12, 12)), cache=cache)
    assert_same_generation(result, generate(local, padded_batch((12, 12))))
    assert max(call.tensors[1].shape[1] for call in calls) <= 17


@pytest.mark.parametrize("cached", [False, True])
def test_a_compiled_model(cached):
    torch.compiler.reset()
    local, served = small_models("gpt2")
    graphs = []
    compiled = torch.compile(served, backend=lambda graph, _: graphs.append(graph) or graph)
    tokens, mask = padded_batch((12, 11)).values()
    expected = local(tokens, attention_mask=mask).logits
    with attnd.transformers.Cache(served.config) as ours, answered() as calls:
        cache = ours if cached else None
        for start, stop in ((0, 10), (10, 11), (11, 12)):
            out = compiled(tokens[:, start:stop], attention_mask=mask[:, :stop], cache=cache)
            assert_model_close(out.logits[:, -1], expected[:, stop - 1])
            cache = out.cache
    assert graphs
    assert [call.options["mask"].shape[2] for call in calls] == [1] * 6


def test_other_models_still_compile_whole():
    torch.compiler.reset()
    local, batch = small_models("llama")[0], padded_batch() | {"use_cache": False}
    compiled = torch.compile(local, backend="eager", fullgraph=True)
    assert_model_close(compiled(**batch).logits, local(**batch).logits)


def test_autocast():
    served = small_models("llama")[1]
    with answered() as calls, torch.autocast("cpu", torch.bfloat16):
        assert served(**padded_batch()).logits.isfinite().all()
    assert {x.dtype for call in calls for x in call.tensors} == {torch.bfloat16}


def test_with_no_address_the_environment_is_read_at_each_call(server, other_client, monkeypatch):
    attnd.transformers.register()
    served = small_models("llama")[1]
    for address in (server.address, other_client.address):
        monkeypatch.setenv("ATTND_ADDRESS", address)
        with answered() as calls:
            served(**padded_batch())
        assert {call.address for call in calls} == {address}


def test_training_is_refused():
    served = small_models("llama", attention_dropout=0.1)[1]
    with torch.enable_grad(), pytest.raises(attnd.InvalidArgument, match="no_grad"):
        served(**padded_batch())
    with pytest.raises(attnd.InvalidArgument, match=r"dropout is 0\.1.*model\.eval"):
        served.train()(**padded_batch())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"output_attentions": True}, "attention weights"),
        ({"block_indices": torch.zeros(1)}, "sparse attention"),
        ({"sinks": torch.zeros(1, 2, 4, 1)}, "a sink for each query"),
    ],
)
def test_what_cannot_be_served_is_refused(options, message):
    with pytest.raises(attnd.InvalidArgument, match=message):
        attend(torch.nn.Module(), *map(torch.from_numpy, qkv(1, 2, 4, 8)), None, **options)


def test_a_model_that_computes_attention_itself_is_refused():
    build = transformers.AutoModel.from_config
    model = build(small_config("bloom"), attn_implementation="attnd").eval()
    with pytest.raises(attnd.InvalidArgument, match="BloomAttention computes attention itself"):
        model(**padded_batch())
    with pytest.raises(attnd.InvalidArgument, match="BloomAttention computes attention itself"):
        model.forward(**padded_batch())
    with pytest.raises(attnd.InvalidArgument, match="BloomAttention computes attention itself"):
        build(small_config("bloom")).set_attn_implementation("attnd")


def test_a_model_that_cannot_be_built_with_attnd_is_named():
    config = small_config("gpt_neo", attention_types=[[["global", "local"], 1]])
    with pytest.raises(attnd.InvalidArgument, match=r'GPTNeoSelfAttention computes.*use "eager"'):
        transformers.AutoModel.from_config(config, attn_implementation="attnd")


def test_a_model_that_asks_for_no_mask_is_not_run_locally():
    config = transformers.CvtConfig(embed_dim=[8] * 3, num_heads=[1] * 3, depth=[1, 2, 3])
    model = transformers.AutoModel.from_config(config, attn_implementation="attnd").eval()
    with pytest.raises(attnd.InvalidArgument, match="CvtModel cannot use"):
        model(torch.zeros(1, 3, 32, 32))


@pytest.mark.parametrize(
    ("library", "version", "need"),
    [
        ("transformers", "4.57.6", "Transformers 5.27"),
        ("transformers", "5.20.2", "Transformers 5.27"),
        ("transformers", "6.0.0.dev0", "Transformers 5.27"),
        ("torch", "2.7.1+cu126", "PyTorch 2.8"),
    ],
)
def test_importing_beside_another_release_names_the_one_needed(library, version, need, tmp_path):
    # These have nothing but a version, so any import that came before the check would fail.
    for name, own in {"transformers": "5.27.0", "torch": "2.8.0", library: version}.items():
        (tmp_path / f"{name}.py").write_text(f"__version__ = {own!r}")
    program = f"import sys; sys.path.insert(0, {str(tmp_path)!r}); import attnd.transformers"
    last = run(sys.executable, "-c", program).stdout.splitlines()[-1]
    assert last.startswith(f"ImportError: attnd.transformers needs {need}")
    assert f"{version} is installed" in last
