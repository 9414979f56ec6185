"""Cache.stack: caches of different lengths step in one pass, each as it would alone."""

import contextlib
import copy

import pytest
import torch
from drop_in_support import (
    answered,
    assert_model_close,
    cached_models,
    failing,
    generate,
    ids,
    import_transformers,
    small_config,
)

import attnd

import_transformers()
pytestmark = pytest.mark.usefixtures("leaves_no_cache", "registered")
Cache = attnd.transformers.Cache

TEXTS = ids(120, 120, 120)
HELD = [50, 0, 7]


@contextlib.contextmanager
def prefilled(model, lengths=HELD):
    with contextlib.ExitStack() as closing:
        caches = [closing.enter_context(Cache(model.config)) for _ in lengths]
        for text, length, cache in zip(TEXTS, lengths, caches, strict=False):
            if length:
                model(text[None, :length], cache=cache)
        yield caches


def padded(rows, side="left"):
    pad = torch.nn.utils.rnn.pad_sequence
    tokens = pad(rows, batch_first=True, padding_side=side)
    return {"input_ids": tokens, "attention_mask": (tokens != 0).long()}


def step(local, served, caches, counts, side="left"):
    """Each cache takes that many more tokens of its text."""
    spans = [
        (x.get_seq_length(), x.get_seq_length() + n) for x, n in zip(caches, counts, strict=True)
    ]
    batch = padded([text[a:b] for text, (a, b) in zip(TEXTS, spans, strict=True)], side)
    logits = served(**batch, cache=Cache.stack(caches)).logits
    for i, (start, stop) in enumerate(spans):
        assert caches[i].get_seq_length() == stop
        if start < stop:
            expected = local(TEXTS[i : i + 1, :stop]).logits[0, start:]
            assert_model_close(logits[i, batch["attention_mask"][i].bool()], expected)


@pytest.mark.parametrize("kind", ["llama", "gemma2", "gpt2"])
def test_rows_of_any_lengths_add_any_numbers_of_tokens(kind):
    local, served = cached_models(kind)
    with prefilled(served) as caches:
        step(local, served, caches, [2, 0, 1])
        step(local, served, caches, [3, 9, 40], "right")
        with answered() as calls:
            step(local, served, caches, [1, 1, 1])
        assert [len(call.options["caches"]) for call in calls] == [3, 3]
        # No padding was stored.
        assert [row.length(1) for row in calls[0].options["caches"]] == [56, 10, 49]
        logits = served(TEXTS[1:2, 10:14], cache=caches[1]).logits
        assert_model_close(logits, local(TEXTS[1:2, :14]).logits[:, 10:])


@pytest.mark.parametrize("patched", [False, True])
def test_recurrent_states_go_to_the_batch_and_back(patched):
    local, served = cached_models("qwen3_next")
    if not patched:
        served = copy.deepcopy(local)
        served.set_attn_implementation("attnd")
    with prefilled(served) as caches:
        for count in (1, 6, 1):
            step(local, served, caches, [count] * 3)
        with pytest.raises(attnd.InvalidArgument, match="must add as many tokens each"):
            step(local, served, caches, [1, 2, 1])
        logits = served(TEXTS[2:, 15:18], cache=caches[2]).logits
        assert_model_close(logits, local(TEXTS[2:, :18]).logits[:, 15:])


@pytest.mark.parametrize(
    ("kind", "prompts"),
    [("gemma2", [52, 9, 70]), ("llama", [60, 60, 60]), ("qwen3_next", [53, 3, 10])],
)
def test_generate_takes_the_whole_prompts(kind, prompts):
    local, served = cached_models(kind)
    prompts = [text[:length] for text, length in zip(TEXTS, prompts, strict=True)]
    with prefilled(served) as caches, answered() as calls:
        result = generate(served, padded(prompts), cache=Cache.stack(caches))
        assert [cache.get_seq_length() for cache in caches] == [len(x) + 5 for x in prompts]
    assert calls[0].tensors[0].shape[:-2].numel() == sum(map(len, prompts)) - sum(HELD)
    for i, prompt in enumerate(prompts):
        expected = generate(local, {"input_ids": prompt[None]})
        assert result.sequences[i, -6:].tolist() == expected.sequences[0, -6:].tolist()
        assert_model_close(torch.stack(result.logits)[:, i], torch.cat(expected.logits))


@pytest.mark.parametrize("kind", ["gemma2", "qwen3_next"])
def test_a_pass_that_fails_changes_no_cache(kind):
    local, served = cached_models(kind)
    with prefilled(served) as caches:
        stack = Cache.stack(caches)
        for count in (1, 40):
            with failing(served.lm_head), pytest.raises(ZeroDivisionError):
                served(TEXTS[:, -count:], cache=stack)
            step(local, served, caches, [count] * 3)
        served(TEXTS[:, :1], cache=stack)
        assert stack.get_seq_length() == 92


@pytest.mark.parametrize("kind", ["llama", "qwen3_next"])
def test_caches_may_lie_on_different_servers(kind, other_client):
    local, served = cached_models(kind)
    with prefilled(served) as caches:
        attnd.transformers.register(other_client.address)
        with answered() as calls:
            step(local, served, caches, [2, 2, 2])
        assert [len(call.options["caches"]) for call in calls[:2]] == [2, 1]


def test_a_compiled_model_takes_a_stack():
    torch.compiler.reset()
    local, served = cached_models("deepseek_v3")
    with prefilled(served) as caches:
        step(local, torch.compile(served, backend="eager"), caches, [2, 1, 2])


def test_misuse_is_named_and_changes_nothing():
    local, served = cached_models("llama")
    with prefilled(served) as caches, Cache(served.config) as wide:
        stack, token = Cache.stack(caches), TEXTS[:, :1]
        served(token, cache=wide)
        other = Cache(small_config("llama", num_hidden_layers=3))
        mistakes = {
            "one or more": lambda: Cache.stack([]),
            "one cache twice": lambda: Cache.stack([wide, wide]),
            r"caches\[1\] is of another model": lambda: Cache.stack([wide, other]),
            r"caches\[0\] holds 3 rows": lambda: served(token[:1], cache=Cache.stack([wide])),
            "the stack has 3 caches": lambda: served(token[:2], cache=stack),
            r"\[50, 50, 50\] tokens before": lambda: served(
                token, attention_mask=torch.ones(3, 51), cache=stack
            ),
            "every token": lambda: served(token, attention_mask=torch.zeros(3, 1), cache=stack),
            "no prefill_chunk_size": lambda: generate(
                served, padded(list(TEXTS)), cache=stack, prefill_chunk_size=8
            ),
            "use the caches themselves": lambda: stack.crop(-1),
        }
        for words, mistake in mistakes.items():
            with pytest.raises(attnd.InvalidArgument, match=words):
                mistake()
        with pytest.raises(attnd.FailedPrecondition, match=r"caches\[0\] holds 50 tokens"):
            generate(served, padded(list(TEXTS[:, :50])), cache=stack)
        step(local, served, caches, [1, 1, 1])
