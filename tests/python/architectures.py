"""Transformers' causal architectures, each cut down to a tiny model with random weights."""

import copy
import re

import torch
from drop_in_support import import_transformers

transformers = import_transformers()

KINDS = sorted(transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)

# A config's integer takes the value of the first pattern that its name matches, if that is less.
_SIZES = {
    r".*vocab.*": 96,
    r"sliding_window|sliding_window_size|(attention_|keep_)?window_size|attention_chunk_size": 5,
    r"local_attention": 10,
    r"index_topk": 6,
    r"(num_hidden|n|num|(num_)?(en|de)coder)_layers?|num_blocks": 4,
    r"(swa_)?num_key_value_heads|num_kv_heads|linear_num_key_heads": 2,
    r"mamba_(n|num)_heads|n_mamba_heads": 8,
    r".*heads|n_head": 4,
    r"mamba_(d_head|head_?dim)": 8,
    r"qk_(rope|nope)_head_dim|rotary_dim|.*_rank|.*state_size|mamba_d_state": 8,
    r".*head_(dim|size)|kv_channels|d_head|dim_head|(mamba_)?chunk_size": 16,
    r"hidden_size(_global)?|d_model|n_embd|emb_dim|lru_width": 64,
    r".*embedding_(dim|size)|.*embed(_proj)?_dim": 64,
    r".*intermediate_size.*|.*ffn_(dim|hidden_size)|dff|dim_ff|d_inner|feed_forward_size": 32,
    r"hidden_size_per_layer_input|router_hidden_size|hc_lowrank": 8,
    r".*experts|zero_expert_num": 4,
    r"num_experts_per_tok(en)?|moe_k|moe_top_?k": 2,
    r"n_groups?|topk_group|num_expert_group|first_k_dense_replace|n_shared_experts": 1,
    r"max_position_embeddings|n_positions|max_seq_len": 256,
}
_ALWAYS = {
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "decoder_start_token_id": 1,
    "is_decoder": True,
    "use_cache": True,
}
# What those rules get wrong.
_HEAD = {"head_dim": 16}
_MAMBA = {"mamba_d_head": 16}
_LFM = {"layer_types": ["conv", "full_attention"] * 2}
_ZAMBA = {"layers_block_type": ["linear_attention", "hybrid"] * 2, "attention_head_dim": 32}
_SHARED_KEYS = {"num_kv_shared_layers": 2}
_DOTS = {"head_dim": 16, "per_layer_config": {}, "qk_head_dim": 16}
_INDEXER = {f"indexer_{name}": 2 for name in ("n_heads", "compress_ratio")} | {
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
    "indexer_budget": 6,
}
_CHANGES = {
    "bamba": _MAMBA | {"attn_layer_indices": [1, 3]},
    "blenderbot": {"encoder_layers": 4},
    "blt": {"use_cache": False},
    "cohere_compass_text": {
        "rope_parameters": {
            "full_attention": {
                "rope_type": "default",
                "rope_theta": 1e4,
                "mrope_section": [2, 3, 3],
            }
        }
    },
    "dbrx": {
        "attn_config": {"rope_theta": 1e4, "kv_n_heads": 2, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 64},
    },
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "dots3_note_text": _DOTS,
    "gemma3n": _SHARED_KEYS,
    "gemma3n_text": _SHARED_KEYS | {"intermediate_size": 32},
    "gemma4_text": _SHARED_KEYS,
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": _MAMBA | {"layer_types": ["linear_attention", "full_attention"] * 2},
    "hunyuan_v1_dense": _HEAD,
    "hunyuan_v1_moe": _HEAD,
    "inkling2_loop_text": {
        "loop_layer_index_start": 1,
        "loop_layer_index_end": 3,
        "n_layers_per_attn_res_block": 1,
    },
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"index_num_heads": 2},
    "lfm2": _LFM,
    "lfm2_moe": _LFM,
    "longcat_flash": {"head_dim": 8},
    "mamba2": {"num_heads": 8},
    "ministral": _HEAD,
    "nemotron": {"num_key_value_heads": 2},
    "qwen4_exp": _INDEXER,
    "qwen4_exp_text": _INDEXER,
    "reformer": {"axial_pos_embds_dim": [32, 32], "attn_layers": ["local"] * 2},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128, "num_heads": 2, "qk_dim_factor": 1.0},
    "xmod": {"default_language": "en_XX"},
    "zamba": _ZAMBA | {"n_mamba_heads": 2},
    "zamba2": _ZAMBA | {"mamba_headdim": 16, "num_key_value_heads": 4},
}


def _shrunk(config, changes):
    """The arguments of a small config that is like this one."""
    options = {}
    for name, value in vars(config).items():
        if name in _ALWAYS:
            options[name] = _ALWAYS[name]
        elif isinstance(value, transformers.PreTrainedConfig):
            own = changes if name == "text_config" else {}
            options[name] = type(value)(**_shrunk(value, own))
        elif type(value) is int:
            sizes = (size for pattern, size in _SIZES.items() if re.fullmatch(pattern, name))
            if value > (size := next(sizes, value)):
                options[name] = size
    if layer_types := vars(config).get("layer_types"):
        kinds = list(dict.fromkeys(layer_types))
        options["layer_types"] = (kinds * 4)[: min(4, len(layer_types))]
    if "kv_lora_rank" in options:
        options |= {"num_key_value_heads": 4}
        options = {name: x for name, x in options.items() if not name.endswith("qk_head_dim")}
        options.pop("head_dim", None)
    if "text_config" in options:
        return options
    return options | changes


def tiny_config(kind):
    # Its language model is built from the text config alone.
    kind = "dots3_note_text" if kind == "dots3_note" else kind
    usual = transformers.AutoConfig.for_model(kind)
    return type(usual)(**_shrunk(usual, _CHANGES.get(kind, {})))


def build(config, implementation):
    return transformers.AutoModelForCausalLM.from_config(
        copy.deepcopy(config), attn_implementation=implementation, dtype=torch.float32
    ).eval()


def tiny_model(config):
    """With eager attention, and weights that are large enough for a wrong mask to show."""
    with torch.device("meta"):
        size = sum(parameter.numel() for parameter in build(config, "eager").parameters())
    if size > 40_000_000:
        raise ValueError(f"{size} parameters are too many")
    torch.manual_seed(0)
    model = build(config, "eager")
    for name, parameter in model.named_parameters():
        # As initialized, a recurrent state is forgotten within a token or two.
        if name.endswith("A_log"):
            parameter.data.fill_(-4)
        elif parameter.is_floating_point():
            parameter.data += 0.1 * torch.randn_like(parameter)
    return model
