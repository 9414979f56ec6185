"""attnd.transformers.Cache with 8-bit keys and values."""

import copy
from pydoc_data.topics import topics

import pytest
import torch
from drop_in_support import answered, cached_models, download, ids, import_transformers
from support import cache_use

import attnd

transformers = import_transformers()
pytestmark = pytest.mark.usefixtures("leaves_no_context", "registered")
Cache = attnd.transformers.Cache
BITS = {"key_bits": 8, "value_bits": 8}


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_published_models_predict_almost_as_with_exact_keys(name, client):
    tokenizer = download(transformers.AutoTokenizer, name)
    model = download(transformers.AutoModelForCausalLM, name, dtype=torch.float32)
    tokens = tokenizer(topics["execmodel"][:4000], return_tensors="pt").input_ids[:, :768]
    assert tokens.shape == (1, 768)
    exact = model(tokens).logits[0].log_softmax(-1)
    model.set_attn_implementation("attnd")
    before = cache_use(client)[1]
    with Cache(model.config, **BITS) as cache:
        coded = model(tokens, cache=cache).logits[0].log_softmax(-1)
        sixteen_bits = sum(2 * 2 * layer.keys.numel() for layer in cache.layers)
        assert cache_use(client)[1] - before <= 0.54 * sixteen_bits
    divergence = torch.kl_div(coded, exact, log_target=True).sum(-1).mean().item()
    print(f"{name}: mean KL divergence {divergence:.6f}")
    assert 0 < divergence < 0.0005


def bits_of(model, cache):
    with cache, answered() as calls:
        model(ids(3), cache=cache)
        info = calls[-1].options["caches"][0].info()
    return info.key_bits, info.value_bits


@pytest.mark.parametrize("kind", ["llama", "deepseek_v3"])
def test_the_bits_go_with_copies_and_contexts(kind):
    served = cached_models(kind)[1]
    config = served.config
    with Cache(config, key_bits=8) as cache:
        assert bits_of(served, copy.deepcopy(cache)) == (8, None)
        cache.reset()
        served(ids(9), cache=cache)
        cache.save("coded", model="m", tokens=ids(9))
        with Cache.open(config, "coded") as opened:
            assert torch.equal(*(served(ids(2), cache=x).logits for x in (cache, opened)))
    for model, expected in (("m", (8, None)), ("other", (None, 8))):
        opened = Cache.open_prefix(config, ids(12), model=model, value_bits=8)
        assert bits_of(served, opened) == expected
    with pytest.raises(attnd.InvalidArgument, match="key_bits is 4"):
        Cache(config, key_bits=4)


def test_exact_and_coded_caches_step_in_one_stack():
    served = cached_models("llama")[1]
    with Cache(served.config) as exact, Cache(served.config, **BITS) as coded:
        alone = [served(ids(9), cache=copy.deepcopy(x)).logits for x in (exact, coded)]
        together = served(ids(9).repeat(2, 1), cache=Cache.stack([exact, coded])).logits
    difference = (alone[0] - alone[1]).norm()
    assert (together - torch.cat(alone)).norm() < 0.1 * difference
