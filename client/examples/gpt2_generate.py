"""GPT-2 writes greedy text with its keys and values on the server at $ATTND_ADDRESS.

Needs torch and transformers, which downloads the model. It also generates locally, and fails if the
two texts differ.
"""

import argparse
import sys
from typing import Any

import torch
import transformers

import attnd


def generate_locally(model: Any, prompt: torch.Tensor, count: int) -> list[int]:
    tokens = model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        do_sample=False,
        max_new_tokens=count,
        pad_token_id=model.config.eos_token_id,
    )
    return list(tokens[0].tolist())


def generate_remotely(
    model: Any, prompt: torch.Tensor, count: int, cache: attnd.Cache
) -> list[int]:
    def attend(module: Any, q: Any, k: Any, v: Any, mask: None, **options: Any) -> Any:
        # q, k and v are those of the new tokens alone. The server has the earlier ones.
        out = cache.attention(
            q, k, v, layer=module.layer_idx, layout="bhld", causal=True, scale=options["scaling"]
        )
        return out.transpose(1, 2), None

    transformers.AttentionInterface.register("server_cache", attend)
    model.set_attn_implementation("server_cache")
    tokens, new = prompt, prompt
    for _ in range(count):
        positions = torch.arange(tokens.shape[1])[None, -new.shape[1] :]
        logits = model(new, position_ids=positions, use_cache=False).logits
        new = logits[:, -1:].argmax(-1)
        tokens = torch.cat([tokens, new], dim=1)
        if new.item() == model.config.eos_token_id:
            break
    return list(tokens[0].tolist())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="The lighthouse keeper opened the door and")
    parser.add_argument("--tokens", type=int, default=40, help="how many to generate")
    parser.add_argument("--model", default="openai-community/gpt2", help="a name or a folder")
    arguments = parser.parse_args()

    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    model = transformers.GPT2LMHeadModel.from_pretrained(arguments.model, dtype=torch.float32)
    prompt = tokenizer(arguments.prompt, return_tensors="pt").input_ids
    room = model.config.n_positions - prompt.shape[1]
    if not prompt.numel() or not 1 <= arguments.tokens <= room:
        parser.error(f"needs a prompt that is not empty, and --tokens from 1 to {room}")

    with torch.no_grad(), attnd.Client() as client, client.cache() as cache:
        local = generate_locally(model, prompt, arguments.tokens)
        remote = generate_remotely(model, prompt, arguments.tokens, cache)
        info = cache.info()
    print("local: ", repr(tokenizer.decode(local)))
    print("server:", repr(tokenizer.decode(remote)))
    print(f"{info.device} held {len(info.layers)} layers of {info.layers[0].length} tokens")
    if remote != local:
        sys.exit("the texts differ")


if __name__ == "__main__":
    main()
