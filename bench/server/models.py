"""Times a Transformers model of Llama 3.2 1B's shape, on attnd and with local caches.

The weights are random, in bfloat16. The server is a private one, on this host's GPU if it has one.
--gpu has the weights there too, and times a prefill and the tokens after it. --cpu has them on the
CPU, and fills the caches with random keys. Each counts only if the logits agree with local ones.
The contenders take turns, since a host's speed drifts.
"""

import argparse
import contextlib
import itertools
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import machine
import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel

import attnd.transformers

SHAPE: dict[str, Any] = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 1 << 18,
    "tie_word_embeddings": True,
}
# Rounding to bfloat16 in 16 layers leaves a few percent. Wrong keys leave far more.
MAX_DIFFERENCE = 0.1
ROUNDS = 4

# A time in seconds, and logits.
Result = tuple[float, torch.Tensor]


@contextlib.contextmanager
def empty_cache(name: str, model: Any, room: int) -> Iterator[Any]:
    if name == "attnd":
        with attnd.transformers.Cache(model.config) as cache:
            yield cache
    elif name == "StaticCache":
        yield transformers.StaticCache(model.config, max_cache_len=room)
    else:
        yield transformers.DynamicCache(config=model.config)


def timed_passes(name: str, model: Any, cache: Any, inputs: torch.Tensor) -> list[Result]:
    """Each lasts until its logits are on the CPU."""
    model.set_attn_implementation("attnd" if name == "attnd" else "sdpa")
    # PyTorch may prefer cuDNN, which plans anew for each length.
    flash = name.endswith("FlashAttention")
    results = []
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION) if flash else contextlib.nullcontext():
        for tokens in inputs:
            began = time.perf_counter()
            logits = model(tokens, cache=cache, logits_to_keep=1).logits.cpu()
            results.append((time.perf_counter() - began, logits))
    return results


def medians(passes: dict[str, list[Result]]) -> dict[str, Result]:
    """With each one's last logits."""
    return {
        name: (statistics.median(seconds for seconds, _ in results), results[-1][1].float())
        for name, results in passes.items()
    }


def decode(model: Any, caches: dict[str, Any], steps: int) -> dict[str, Result]:
    """Each of a contender's turns has `steps` tokens, after one that warms up."""
    passes: dict[str, list[Result]] = {name: [] for name in caches}
    for tokens in torch.arange(ROUNDS * (steps + 1), device=model.device).view(ROUNDS, -1, 1, 1):
        for name, cache in caches.items():
            passes[name] += timed_passes(name, model, cache, tokens)[1:]
    return medians(passes)


def compare(work: str, results: dict[str, Result]) -> float:
    """Prints the times, and gives the relative difference of the logits."""
    seconds, logits = results.pop("attnd")
    best, expected = min(results.values(), key=lambda result: result[0])
    difference = float((logits - expected).norm() / expected.norm())
    local = "; ".join(f"{name} {result[0] * 1e3:.1f} ms" for name, result in results.items())
    print(
        f"{work}: attnd {seconds * 1e3:.1f} ms, {seconds / best:.2f}x the best local time "
        f"({local}). Logits differ by {difference:.3f}",
        flush=True,
    )
    return difference


def weights_on_the_gpu(model: Any, length: int, steps: int) -> Iterator[float]:
    prompt = torch.randint(SHAPE["vocab_size"], (1, 1, length), device=model.device)
    names = "DynamicCache", "DynamicCache with FlashAttention", "attnd"
    passes: dict[str, list[Result]] = {name: [] for name in names}
    with contextlib.ExitStack() as stack:
        for _ in range(ROUNDS):
            stack.close()
            caches = {name: stack.enter_context(empty_cache(name, model, 0)) for name in names}
            for name, cache in caches.items():
                passes[name] += timed_passes(name, model, cache, prompt)
        # The first round warms up.
        prefills = medians({name: results[1:] for name, results in passes.items()})
        yield compare(f"weights on the GPU, a prefill of {length}", prefills)
        yield compare(f"weights on the GPU, a token at {length}", decode(model, caches, steps))


def weights_on_the_cpu(model: Any, length: int, steps: int) -> Iterator[float]:
    shape = (2, 1, SHAPE["num_key_value_heads"], length, model.config.head_dim)
    k, v = torch.randn(shape, dtype=model.dtype, device=fastest_device()).cpu()
    # So that their mean is not nearly 0, and the logits depend on it.
    v *= length**0.5 / 2
    room = length + ROUNDS * (steps + 1)
    with contextlib.ExitStack() as stack:
        names = "StaticCache", "attnd"
        caches = {name: stack.enter_context(empty_cache(name, model, room)) for name in names}
        for cache, layer in itertools.product(caches.values(), range(len(model.model.layers))):
            cache.update(k, v, layer)
        yield compare(f"weights on the CPU, a token at {length}", decode(model, caches, steps))


def fastest_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--server", required=True, help="the attnd program")
    parser.add_argument("--gpu", type=int, nargs="*", default=[32768], help="context lengths")
    parser.add_argument(
        "--cpu", type=int, nargs="*", default=[4096, 32768, 131072], help="likewise"
    )
    parser.add_argument("--gpu-steps", type=int, default=10, help="in each round")
    parser.add_argument("--cpu-steps", type=int, default=2, help="likewise")
    parser.add_argument("--layers", type=int, default=16)
    arguments = parser.parse_args()

    torch.manual_seed(0)
    config = transformers.LlamaConfig(**SHAPE, num_hidden_layers=arguments.layers)
    build: Callable[..., Any] = transformers.AutoModelForCausalLM.from_config
    with fastest_device():
        model = build(config, dtype=torch.bfloat16).eval()
    print(machine.describe(model.device), flush=True)
    differences: list[float] = []
    with (
        attnd.serve("--cache-memory", "6GiB", executable=arguments.server) as client,
        torch.no_grad(),
    ):
        attnd.transformers.register(client.address)
        for length in arguments.gpu:
            differences += weights_on_the_gpu(model, length, arguments.gpu_steps)
        for length in arguments.cpu:
            differences += weights_on_the_cpu(model.cpu(), length, arguments.cpu_steps)
    if not all(difference < MAX_DIFFERENCE for difference in differences):
        sys.exit("the logits differ")


if __name__ == "__main__":
    main()
