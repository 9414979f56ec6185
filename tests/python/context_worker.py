"""A process of test_transformers_contexts.py, which saves prompts or goes on from them.

Arguments: save, open or open_prefix; a folder with prompts.json; and the models' names or paths.
It prints what it generated, and how many tokens each model's passes took in.
"""

import json
import sys
from pathlib import Path

import torch
import transformers

import attnd.transformers

action, folder, *paths = sys.argv[1:]
saved, asked = map(torch.tensor, json.loads(Path(folder, "prompts.json").read_text()))
Cache, results = attnd.transformers.Cache, {}
attnd.transformers.register()
torch.set_grad_enabled(False)
for path in paths:
    model = transformers.AutoModelForCausalLM.from_pretrained(
        path, attn_implementation="attnd", dtype=torch.float32
    )
    if model.config.model_type == "qwen3_next":
        attnd.transformers.patch(model)
    if action == "save":
        with Cache(model.config) as cache:
            model(saved, cache=cache, logits_to_keep=1)
            cache.save(path, model=path, tokens=saved)
        continue
    passes = []
    model.get_input_embeddings().register_forward_pre_hook(
        lambda _, inputs, passes=passes: passes.append(inputs[0].shape[1])
    )
    by_name = action == "open"
    with (
        Cache.open(model.config, path)
        if by_name
        else Cache.open_prefix(model.config, asked, model=path)
    ) as cache:
        mask = torch.ones_like(asked)
        out = model.generate(
            asked, attention_mask=mask, cache=cache, max_new_tokens=12, do_sample=False
        )
    results[path] = {"tokens": out[0, asked.shape[1] :].tolist(), "passes": passes}
print(json.dumps(results))
