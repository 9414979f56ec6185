"""Published models with padded batches give through the server what they give by themselves."""

import pytest
from drop_in_support import (
    answered,
    assert_model_close,
    assert_same_generation,
    download,
    generate,
    import_transformers,
)

import attnd

transformers = import_transformers()
pytestmark = pytest.mark.usefixtures("leaves_no_cache", "registered")


def load(kind, name, texts, side):
    """The tokenizer, a padded batch, and the model with eager attention and with attnd's."""
    tokenizer = download(transformers.AutoTokenizer, name, padding_side=side)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    batch = tokenizer(texts, padding=True, return_tensors="pt")
    assert not batch.attention_mask.all()
    models = (download(kind, name, attn_implementation=each) for each in ("eager", "attnd"))
    return tokenizer, batch, *models


def test_gpt2_writes_the_same_text_left_padded():
    texts = ["Four score and seven years ago our fathers", "Hello", "The capital of France is"]
    kind, name = transformers.AutoModelForCausalLM, "openai-community/gpt2"
    _, batch, local, served = load(kind, name, texts, "left")
    expected = generate(local, batch, 12)

    with answered() as calls:
        assert_same_generation(generate(served, batch, 12), expected)
    assert [call.tensors[1].shape[1] for call in calls] == [
        n for n in range(8, 20) for _ in range(12)
    ]

    with attnd.transformers.Cache(served.config) as cache, answered() as calls:
        assert_same_generation(generate(served, batch, 12, cache=cache), expected)
        for row in calls[-1].options["caches"]:
            assert [layer.length for layer in row.info().layers.values()] == [19] * 12
    assert [call.tensors[1].shape[1] for call in calls] == [8] * 12 + [1] * 11 * 12


def test_minilm_gives_the_same_embeddings():
    texts = ["A man is eating food.", "Two dogs run over a snowy field at dusk, barking.", "Yes"]
    name = "sentence-transformers/all-MiniLM-L6-v2"
    _, batch, local, served = load(transformers.AutoModel, name, texts, "right")
    with answered() as calls:
        result, expected = (model(**batch).last_hidden_state for model in (served, local))
    assert len(calls) == 6
    for row, real in enumerate(batch.attention_mask.bool()):
        assert_model_close(result[row, real], expected[row, real])
        assert_model_close(result[row, real].mean(0), expected[row, real].mean(0))


def test_t5_gives_the_same_translation():
    texts = ["The house is wonderful.", "I would like to drink a cup of coffee with my friends."]
    texts = [f"translate English to German: {text}" for text in texts]
    kind, name = transformers.AutoModelForSeq2SeqLM, "google-t5/t5-small"
    tokenizer, batch, local, served = load(kind, name, texts, "right")
    expected = generate(local, batch, 14)
    steps = len(expected.logits)

    with answered() as calls:
        result = generate(served, batch, 14)
    assert_same_generation(result, expected)
    assert tokenizer.decode(result.sequences[0], True) == "Das Haus ist wunderbar."
    # Six layers of the encoder, then at each step six of self-attention and six of cross-attention.
    assert len(calls) == 6 + 12 * steps

    for options in ({}, {"num_beams": 2}):
        with (
            attnd.transformers.Cache(served.config) as own,
            attnd.transformers.Cache(served.config) as cross,
            answered() as calls,
        ):
            cache = transformers.EncoderDecoderCache(own, cross)
            result = generate(served, batch, 14, cache=cache, **options)
        assert_same_generation(result, generate(local, batch, 14, **options))
        # The encoder's keys are sent at the first step alone.
        assert sum(len(call.tensors) == 1 for call in calls) == 6 * (len(result.logits) - 1)
