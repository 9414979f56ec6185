"""Records what real models' attention layers are given and give back, into recordings/.

Needs torch and transformers. The models run in float32, except that q, k and v are rounded to
float16 just before each attention. So float16 holds the inputs exactly, and the recorded output is
the model's own answer to those very inputs.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from transformers.masking_utils import eager_mask
from transformers.models.bert import modeling_bert
from transformers.models.gpt2 import modeling_gpt2

RECORDINGS = Path(__file__).parent / "recordings"

# One sentence a layer, so that little data spans the model's depth. README.md has the sources.
GPT2_SENTENCES = {
    0: "Call me Ishmael.",
    2: "Happy families are all alike; every unhappy family is unhappy in its own way.",
    4: "It is a truth universally acknowledged, that a single man in possession of a good fortune, "
    "must be in want of a wife.",
    8: "Four score and seven years ago our fathers brought forth on this continent, a new nation, "
    "conceived in Liberty, and dedicated to the proposition that all men are created equal.",
    11: "It was the best of times, it was the worst of times, it was the age of wisdom, it was the "
    "age of foolishness, it was the epoch of belief, it was the epoch of incredulity, it was the "
    "season of Light, it was the season of Darkness, it was the spring of hope, it was the winter "
    "of despair, we had everything before us, we had nothing before us, we were all going direct "
    "to Heaven, we were all going direct the other way - in short, the period was so far like the "
    "present period, that some of its noisiest authorities insisted on its being received, for "
    "good or for evil, in the superlative degree of comparison only.",
}
MINILM_SENTENCES = [GPT2_SENTENCES[layer] for layer in (0, 2, 4)]


class RecordedModel:
    """A model whose own attention function is called through a recorder."""

    def __init__(self, name: str, attention: Callable[..., Any]) -> None:
        self._attention = attention
        self._layers: list[dict[str, Any]] = []
        transformers.AttentionInterface.register("recorded", self._record)
        transformers.AttentionMaskInterface.register("recorded", eager_mask)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        self._model = transformers.AutoModel.from_pretrained(
            name, attn_implementation="recorded", dtype=torch.float32
        )

    def run(self, tokens: Any) -> list[dict[str, Any]]:
        """For each layer: q, k, v and out as [B, H, L, D], and the additive mask."""
        self._layers = []
        with torch.no_grad():
            self._model(**tokens)
        return self._layers

    def _record(self, module: Any, q: Any, k: Any, v: Any, mask: Any, **options: Any) -> Any:
        q, k, v = q.half(), k.half(), v.half()
        out, weights = self._attention(module, q.float(), k.float(), v.float(), mask, **options)
        self._layers.append({"q": q, "k": k, "v": v, "out": out.transpose(1, 2), "mask": mask})
        return out, weights


def save(name: str, *, causal: bool, **tensors: Any) -> None:
    arrays = {
        key: tensor.contiguous().numpy() for key, tensor in tensors.items() if tensor is not None
    }
    np.savez_compressed(RECORDINGS / name, causal=causal, **arrays)


def record_gpt2() -> None:
    model = RecordedModel("openai-community/gpt2", modeling_gpt2.eager_attention_forward)
    for layer, sentence in GPT2_SENTENCES.items():
        recorded = model.run(model.tokenizer(sentence, return_tensors="pt"))[layer]
        # The model's mask is the causal triangle, which attnd takes as a flag.
        save(f"gpt2-layer{layer:02}", causal=True, **(recorded | {"mask": None}))


def record_minilm() -> None:
    model = RecordedModel(
        "sentence-transformers/all-MiniLM-L6-v2", modeling_bert.eager_attention_forward
    )
    tokens = model.tokenizer(MINILM_SENTENCES, padding=True, return_tensors="pt")
    layers = model.run(tokens)
    # The padding mask in both of its forms: the tokenizer's bools, and the floats made from them.
    padding = tokens["attention_mask"].bool()[:, None, None, :]
    save("minilm-layer00", causal=False, **(layers[0] | {"mask": padding}))
    save("minilm-layer05", causal=False, **layers[5])


if __name__ == "__main__":
    RECORDINGS.mkdir(exist_ok=True)
    record_gpt2()
    record_minilm()
