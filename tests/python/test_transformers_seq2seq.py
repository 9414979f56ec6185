"""Encoder-decoders whose two caches are on the server."""

import copy

import pytest
import torch
from drop_in_support import (
    answered,
    assert_model_close,
    assert_same_generation,
    failing,
    generate,
    ids,
    import_transformers,
    padded_batch,
    small_config,
)

import attnd

transformers = import_transformers()
pytestmark = pytest.mark.usefixtures("leaves_no_cache", "registered")


def models(auto, config):
    torch.manual_seed(0)
    local = auto.from_config(config, attn_implementation="eager").eval()
    served = copy.deepcopy(local)
    served.set_attn_implementation("attnd")
    return local, served


def t5gemma():
    half = small_config("gemma2", bos_token_id=1).to_dict()
    del half["model_type"]
    config = transformers.T5GemmaConfig(encoder=half, decoder=dict(half), vocab_size=96)
    return models(transformers.AutoModelForSeq2SeqLM, config)


def pair(model):
    """Both are freed when it is dropped."""
    return transformers.EncoderDecoderCache(*(attnd.transformers.Cache(model.config) for _ in "ab"))


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}])
def test_t5gemma_generates_with_a_sliding_decoder(options):
    local, served = t5gemma()
    batch = padded_batch((60, 9), "right")
    with answered() as calls:
        result = generate(served, batch, 8, cache=pair(served), **options)
    assert_same_generation(result, generate(local, batch, 8, **options))
    assert sum(len(call.tensors) == 1 for call in calls) == 2 * 7
    calls.clear()


@pytest.mark.parametrize("cross", ["attnd", "dynamic"])
def test_the_cross_cache_has_no_window_and_a_failed_pass_leaves_nothing_in_it(cross):
    local, served = t5gemma()
    cache, source, target = pair(served), ids(60), ids(9)
    if cross == "dynamic":
        cache.cross_attention_cache = transformers.DynamicCache()
    with failing(served.model.decoder.layers[0]), pytest.raises(ZeroDivisionError):
        served(source.flip(1), decoder_input_ids=target, cache=cache)
    logits = [served(source, decoder_input_ids=x, cache=cache).logits for x in target.split(4, 1)]
    assert_model_close(torch.cat(logits, 1), local(source, decoder_input_ids=target).logits)


def test_a_generate_that_failed_is_not_repeated_on_top_of_itself():
    served = t5gemma()[1]
    cache = pair(served)
    with failing(served.lm_head, after=2), pytest.raises(ZeroDivisionError):
        generate(served, padded_batch(), cache=cache)
    with pytest.raises(attnd.FailedPrecondition, match="holds 2 tokens"):
        generate(served, padded_batch(), cache=cache)


def test_whisper_returns_its_cache_in_a_dict():
    config = transformers.WhisperConfig(
        **{f"{side}_layers": 2 for side in ("encoder", "decoder")},
        **{f"{side}_attention_heads": 2 for side in ("encoder", "decoder")},
        **{f"{side}_ffn_dim": 32 for side in ("encoder", "decoder")},
        **{f"{name}_token_id": 1 for name in ("pad", "bos", "eos", "decoder_start")},
        vocab_size=96,
        d_model=32,
        num_mel_bins=8,
        max_source_positions=20,
        begin_suppress_tokens=None,
        init_std=0.2,
    )
    local, served = models(transformers.AutoModelForSpeechSeq2Seq, config)
    batch = {"input_features": torch.randn(2, 8, 40)}
    with answered() as calls:
        result = generate(served, batch, cache=pair(served), min_new_tokens=6)
    expected = generate(local, batch, min_new_tokens=6)
    assert_same_generation(result, expected)
    assert sum(len(call.tensors) == 1 for call in calls) == 2 * 5
    calls.clear()
    for ours, usual in zip(result.cache, expected.cache, strict=True):
        for i in (0, 1, 3, 4):
            assert_model_close(ours[i], usual[i])
