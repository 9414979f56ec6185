"""Each causal architecture agrees with eager attention, or is refused by name with a way out.

A seeded sample runs by default, and all with ATTND_TEST_ARCHITECTURES=all.
"""

import contextlib
import os
import random
import re
from unittest import mock

import pytest
import torch
from architectures import KINDS, build, tiny_config, tiny_model
from drop_in_support import (
    answered,
    assert_model_close,
    assert_same_generation,
    failing,
    generate,
    padded_batch,
)

import attnd

pytestmark = pytest.mark.usefixtures("leaves_no_context", "registered")

# So that a model which is served today cannot pass by being refused.
_REFUSED = """
    big_bird bloom cpmant git gpt_neo gpt_neox_japanese inkling2_loop_text inkling2_text
    megatron-bert mpt mvp openai-gpt prophetnet reformer rembert roformer rwkv trocr xglm xlm xlnet
""".split()  # noqa: SIM905
_REFUSED_A_CACHE = """
    axk2 blt deepseek_v32 deepseek_v4 diffllama doge dots3_note dots3_note_text falcon_h1
    glm_moe_dsa hy_v4 inkling_text jetmoe kolibri1_1 minimax qwen4 qwen4_exp qwen4_exp_text
    qwen4_moe qwen4_moe_text qwen4_text xlstm zamba zamba2 zaya
""".split()  # noqa: SIM905
_REFUSED_A_SAVE = ["dory", "recurrent_gemma"]
_REFUSED_A_STACK = """
    bart bigbird_pegasus blenderbot blenderbot-small gemma4_unified llama4 llama4_text marian mbart
    moshi moss_transcribe_diarize pegasus plbart recurrent_gemma whisper
""".split()  # noqa: SIM905
# These need another model or library, or fail in Transformers itself.
_NOT_RUN = """
    gemma3n gemma4_assistant gemma4_unified_assistant musicgen musicgen_melody
""".split()  # noqa: SIM905
_FAILS_IN_TRANSFORMERS = {
    "beams": ["xlstm"],
    "lookup": ["blt", "minimax", "recurrent_gemma", "xlstm", "zamba", "zaya"],
    "again": ["xlstm"],
}
# Each of these has needed something of its own.
_SPECIAL = ["bloom", "blt", "deepseek_v3", "dory", "falcon_h1", "gemma4_text", "git", "jamba"]
_SPECIAL += ["kolibri1_1", "lfm2", "mamba2", "minimax", "mllama", "qwen3_5_text", "recurrent_gemma"]
_ALL = os.environ.get("ATTND_TEST_ARCHITECTURES") == "all"
_RUN = [kind for kind in KINDS if kind not in _NOT_RUN]
_CHOSEN = _RUN if _ALL else sorted({*_SPECIAL, *random.Random(0).sample(_RUN, 16)})

_DELTA = re.compile("GatedDeltaNet$|DeltaAttention$")

# Every token has been seen before, so each step has a draft to reject.
_REPEATING = torch.arange(3, 96).repeat(2)[None, :100]
_SEARCHES = {
    # Long enough for a sliding layer to free keys.
    "greedy": (padded_batch((50, 7, 3)), {}),
    "beams": (padded_batch((12, 7)), {"num_beams": 3}),
    "lookup": ({"input_ids": _REPEATING}, {"prompt_lookup_num_tokens": 3}),
}


class LocalAttention(torch.overrides.TorchFunctionMode):
    """Notes each softmax over [B, H, Lq, Lk] scores, by their shape."""

    def __init__(self, lengths):
        super().__init__()
        self.lengths, self.seen = lengths, []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func.__name__ == "scaled_dot_product_attention" or (
            func.__name__ == "softmax" and args[0].shape[-2:] == self.lengths and args[0].ndim > 2
        ):
            self.seen.append(args[0].shape)
        return func(*args, **(kwargs or {}))


def search(model, name, **options):
    batch, how = _SEARCHES[name]
    return generate(model, batch, 5, eos_token_id=None, **how, **options)


@contextlib.contextmanager
def failing_once(model, after):
    """generate() calls the model twice for one pass, of which the first fails when all has run."""
    failures = []

    def retry(self, *args, **kwargs):
        try:
            return call(self, *args, **kwargs)
        except ZeroDivisionError as failure:
            failures.append(str(failure))
            return call(self, *args, **kwargs)

    call = type(model).__call__
    with failing(model, after=after), mock.patch.object(type(model), "__call__", retry):
        yield failures


def assert_refused(local, action):
    with pytest.raises(attnd.InvalidArgument) as refusal:
        action()
    names = {type(module).__name__ for module in local.modules()} | {local.config.model_type}
    names |= {local.config.get_text_config().model_type}
    named = names & set(re.findall(r"[\w-]+", str(refusal.value)))
    assert any(not hasattr(torch.nn, name) for name in named)
    refusal.match("""use ("eager"|attn_implementation="eager"|the model's own cache)""")


def serve(config, local):
    served = build(config, "attnd")
    served.load_state_dict(local.state_dict())
    if any(hasattr(x, "expand_kv") or _DELTA.search(type(x).__name__) for x in served.modules()):
        attnd.transformers.patch(served)
    return served


def search_with_a_cache(model, name):
    with attnd.transformers.Cache(model.config) as cache:
        return search(model, name, cache=cache)


def two_turns(model, lengths, **options):
    """The second generate() of a conversation, whose second prompts have these lengths."""
    first, more = padded_batch((12, 7 if len(set(lengths)) > 1 else 12)), padded_batch(lengths)
    said = generate(model, first, 3, eos_token_id=None, **options)
    mask = torch.nn.functional.pad(first["attention_mask"], (0, 3), value=1)
    batch = {
        "input_ids": torch.cat([said.sequences, more["input_ids"]], 1),
        "attention_mask": torch.cat([mask, more["attention_mask"]], 1),
    }
    return generate(model, batch, 3, eos_token_id=None, cache=said.cache)


def check_second_turn(kind, local, served):
    options = {} if kind in _REFUSED_A_CACHE else {"cache": attnd.transformers.Cache(served.config)}
    # These take no padding between turns.
    lengths = (5, 5) if kind in ("falcon_mamba", "kolibri1_1", "mamba") else (5, 2)
    if kind == "recurrent_gemma":
        with pytest.raises(attnd.InvalidArgument, match=f"{kind} .* use a new cache"):
            two_turns(served, lengths, **options)
    else:
        assert_same_generation(two_turns(served, lengths, **options), two_turns(local, lengths))


def check_right_padding(kind, local, served):
    batch = padded_batch((20, 7), "right")
    expected, real = local(**batch).logits, batch["attention_mask"].bool()
    if kind == "kolibri1_1":
        # Once Transformers gets this right, the refusal can go.
        alone = local(batch["input_ids"][1:, :7]).logits
        assert (expected[1:, :7] - alone).norm() > 0.1 * alone.norm()
        with pytest.raises(attnd.InvalidArgument, match=f"{kind} .* use padding on the left"):
            served(**batch)
    else:
        assert_model_close(served(**batch).logits[real], expected[real])


def check_saved(kind, local, served):
    batch = padded_batch((50,))
    start = {"input_ids": batch["input_ids"][:, :45]}
    with attnd.transformers.Cache(served.config) as cache:
        generate(served, start, 1, eos_token_id=None, cache=cache)
        if kind in _REFUSED_A_SAVE:
            with pytest.raises(attnd.InvalidArgument, match=f"{kind} .* cannot be saved"):
                cache.save(kind)
            return
        cache.save(kind, model=kind, tokens=start["input_ids"])
    with attnd.transformers.Cache.open_prefix(
        served.config, batch["input_ids"], model=kind
    ) as cache:
        assert cache.get_seq_length() == 45
        result = generate(served, batch, 3, eos_token_id=None, cache=cache)
    usual = generate(local, start, 1, eos_token_id=None).cache
    assert_same_generation(result, generate(local, batch, 3, eos_token_id=None, cache=usual))


def check_stacked(kind, local, served):
    """Two contexts of different lengths go on together as each does alone."""
    texts, held, new = padded_batch((24, 24))["input_ids"], (20, 6), 3
    prompts = [text[None, : length + new] for text, length in zip(texts, held, strict=True)]
    tokens = torch.cat([torch.nn.functional.pad(x, (23 - x.shape[1], 0)) for x in prompts])
    batch = {"input_ids": tokens, "attention_mask": (tokens != 0).long()}
    with contextlib.ExitStack() as closing:
        caches = [closing.enter_context(attnd.transformers.Cache(served.config)) for _ in held]
        for prompt, cache in zip(prompts, caches, strict=True):
            generate(served, {"input_ids": prompt[:, :-new]}, 1, eos_token_id=None, cache=cache)

        def together():
            stack = attnd.transformers.Cache.stack(caches)
            return torch.stack(generate(served, batch, 2, eos_token_id=None, cache=stack).logits)

        if kind in _REFUSED_A_STACK:
            with pytest.raises(attnd.InvalidArgument, match=r"in a stack|cannot be stacked"):
                together()
            return
        logits = together()
    for row, prompt in enumerate(prompts):
        usual = generate(local, {"input_ids": prompt[:, :-new]}, 1, eos_token_id=None).cache
        alone = generate(local, {"input_ids": prompt}, 2, eos_token_id=None, cache=usual)
        assert_model_close(logits[:, row], torch.cat(alone.logits))


@pytest.mark.parametrize("kind", _CHOSEN)
def test_architecture(kind):
    config = tiny_config(kind)
    local = tiny_model(config)
    if kind in _REFUSED:
        assert_refused(local, lambda: search(serve(config, local), "greedy"))
        return

    served, expected = serve(config, local), search(local, "greedy")
    with LocalAttention((50, 50)) as here, answered() as calls:
        assert_same_generation(search(served, "greedy"), expected)
    assert not here.seen
    assert calls or not any("Attention" in type(x).__name__ for x in served.modules())

    if kind in _REFUSED_A_CACHE:
        assert_refused(local, lambda: search_with_a_cache(served, "greedy"))
    else:
        with failing_once(served, after=1) as failures:
            assert_same_generation(search_with_a_cache(served, "greedy"), expected)
        assert failures
        check_saved(kind, local, served)
        check_stacked(kind, local, served)

    for name in ("beams", "lookup"):
        if kind not in _FAILS_IN_TRANSFORMERS[name]:
            run = search if kind in _REFUSED_A_CACHE else search_with_a_cache
            assert_same_generation(run(served, name), search(local, name))

    check_right_padding(kind, local, served)
    if kind not in _FAILS_IN_TRANSFORMERS["again"]:
        check_second_turn(kind, local, served)
