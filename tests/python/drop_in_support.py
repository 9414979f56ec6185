"""Models and a record of the server's answers, for the tests of the drop-ins."""

import contextlib
import copy
import itertools
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from support import HAS_GPU

import attnd


@pytest.fixture
def registered(server):
    """The Transformers plug-in calls the shared server, with gradients off."""
    attnd.transformers.register(server.address)
    with torch.no_grad():
        yield


@contextlib.contextmanager
def answered(method="attention"):
    """Lists the calls of that Client method, each with the report that the server sent for it."""
    calls, real = [], getattr(attnd.Client, method)

    def record(client, *tensors, **options):
        *results, report = real(client, *tensors, **options, return_report=True)
        assert report.kernel
        calls.append(SimpleNamespace(address=client.address, tensors=tensors, options=options))
        return results[0] if len(results) == 1 else tuple(results)

    with mock.patch.object(attnd.Client, method, record):
        yield calls


@contextlib.contextmanager
def failing(module, failure=ZeroDivisionError, after=0):
    """The module raises `failure` once, at the end of the call that follows `after` good ones."""
    calls = itertools.count()

    def hook(*arguments):
        if next(calls) == after:
            raise failure

    with module.register_forward_hook(hook):
        yield


def import_transformers():
    return pytest.importorskip("transformers", minversion="5.27")


def download(kind, name, **options):
    try:
        return kind.from_pretrained(name, **options)
    except OSError as error:
        # GPU machines are often offline. Anywhere else, a failed download is a failure.
        if not HAS_GPU:
            raise
        pytest.skip(f"{name} cannot be downloaded: {error}")


_SMALL = {
    "vocab_size": 96,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
    # Ten times the usual, so that attention is far from uniform and a wrong mask shows.
    "initializer_range": 0.2,
}
_GROUPED = {"num_key_value_heads": 2, "head_dim": 16}
_LATENT = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 24,
    "qk_nope_head_dim": 12,
    "qk_rope_head_dim": 4,
    "v_head_dim": 10,
}
_PATCHED = ("deepseek_v3", "kimi_linear", "qwen3_next")
_CONFIGS = {
    "llama": _GROUPED,
    "mistral": _GROUPED | {"sliding_window": 5},
    "gemma2": _GROUPED
    | {"sliding_window": 5, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 4},
    "gpt_oss": _GROUPED | {"sliding_window": 5, "num_local_experts": 2, "num_experts_per_tok": 2},
    "llama4_text": _GROUPED
    | {"attention_chunk_size": 5, "num_local_experts": 1, "intermediate_size_mlp": 32},
    "deepseek_v3": _LATENT | {"q_lora_rank": 8, "first_k_dense_replace": 2},
    "kimi_linear": _LATENT
    | {
        "num_hidden_layers": 3,
        "layer_types": ["linear_attention", "full_attention", "linear_attention"],
        "mlp_layer_types": ["dense"] * 3,
        "linear_num_heads": 2,
        "linear_head_dim": 16,
    },
    "mamba": {"state_size": 4},
    "qwen3_next": _GROUPED
    | {
        "num_hidden_layers": 3,
        "layer_types": ["linear_attention", "full_attention", "linear_attention"],
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 8,
        "mlp_only_layers": [0, 1, 2],
    },
}


def small_config(kind, **changes):
    options = _SMALL | _CONFIGS.get(kind, {}) | changes
    return import_transformers().AutoConfig.for_model(kind, **options)


def small_models(kind, auto="AutoModelForCausalLM", **changes):
    """A model with random weights and eager attention, and its copy with attnd's."""
    torch.manual_seed(0)
    build = getattr(import_transformers(), auto).from_config
    local = build(small_config(kind, **changes), attn_implementation="eager").eval()
    for name, parameter in local.named_parameters():
        # As initialized, a recurrent state is forgotten within a token or two.
        if name.endswith("A_log"):
            parameter.data.fill_(-4)
    served = copy.deepcopy(local)
    served.set_attn_implementation("attnd")
    return local, served


def cached_models(kind, **changes):
    """As small_models, with the gated delta layers and latents served too."""
    local, served = small_models(kind, **changes)
    return local, attnd.transformers.patch(served) if kind in _PATCHED else served


def ids(*lengths):
    return padded_batch(lengths)["input_ids"]


class Twins:
    """A model with attnd's attention and cache, and one with eager's and a DynamicCache."""

    def __init__(self, kind, **changes):
        self.local, self.served = cached_models(kind, **changes)
        self.usual = import_transformers().DynamicCache(config=self.local.config)
        self.cache = attnd.transformers.Cache(self.served.config)

    def step(self, tokens):
        logits = self.served(tokens, cache=self.cache).logits
        assert_model_close(logits, self.local(tokens, cache=self.usual).logits)

    def both(self, method, *args, **kwargs):
        for cache in (self.usual, self.cache):
            getattr(cache, method)(*args, **kwargs)
        assert self.cache.get_seq_length() == self.usual.get_seq_length()

    def held(self):
        """The first row's layers, as the server describes them."""
        return self.cache._rows.state.caches[0].info().layers

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.cache.close()


def padded_batch(lengths=(12, 7, 3), side="left"):
    width = max(lengths)
    mask = torch.arange(width) < torch.tensor(lengths)[:, None]
    mask = (mask.flip(1) if side == "left" else mask).long()
    ids = torch.randint(1, 96, mask.shape, generator=torch.Generator().manual_seed(1))
    return {"input_ids": ids * mask, "attention_mask": mask}


def generate(model, batch, tokens=6, **options):
    return model.generate(
        **batch,
        max_new_tokens=tokens,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
        **options,
    )


def assert_model_close(result, expected):
    """Ten times float32's promise for one call, as errors pass through several layers."""
    assert result.shape == expected.shape
    assert (result - expected).norm() < 1e-4 * expected.norm()


def assert_same_generation(result, expected):
    assert result.sequences.tolist() == expected.sequences.tolist()
    assert_model_close(torch.stack(result.logits), torch.stack(expected.logits))
