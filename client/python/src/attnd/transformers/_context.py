"""The part of a saved Cache that the client holds, as docs/context-format.md defines it."""

import json
import re
from collections.abc import Sequence
from typing import Any

import safetensors.torch
import torch
from torch import Tensor
from transformers import PreTrainedConfig

from attnd._caches._contexts import MAX_CLIENT_STATE_BYTES
from attnd._errors import FailedPrecondition, InvalidArgument
from attnd.transformers._layer import ServerLayer
from attnd.transformers._state_layer import StateLayer

_VERSION = 1
_HEADER = "attnd.transformers"
# The entries of a config that size what its layers cache.
_SIZES = re.compile("hidden_size|d_model|n_embd|head|conv|state|expand|groups|lora_rank")


def check_is_whole(config: PreTrainedConfig, action: str) -> None:
    if config.is_encoder_decoder or config.model_type == "recurrent_gemma":
        raise InvalidArgument(
            f"{config.model_type} holds a part of its context outside the cache, so the cache "
            f"cannot be {action}"
        )


def matches_only_whole(config: PreTrainedConfig, layers: Sequence[Any]) -> bool:
    """Whether what is cached for the first tokens depends on those that followed."""
    rope = str(getattr(config.get_text_config(decoder=True), "rope_parameters", ""))
    # These two choose their frequencies by the length of the whole text.
    rescaled = "'dynamic'" in rope or "'longrope'" in rope
    return rescaled or any(isinstance(layer, StateLayer) for layer in layers)


def encode(config: PreTrainedConfig, layers: Sequence[Any]) -> bytes:
    header = json.dumps({"version": _VERSION, "shape": shape(config, layers)}).encode()
    tensors = {_HEADER: torch.tensor(list(header), dtype=torch.uint8)}
    for number, layer in enumerate(layers):
        for name, x in layer.saved().items() if isinstance(layer, ServerLayer | StateLayer) else ():
            tensors[f"{number}.{name}"] = x.detach().to("cpu", copy=True).contiguous()
    encoded: bytes = safetensors.torch.save(tensors)
    if len(encoded) > MAX_CLIENT_STATE_BYTES:
        raise InvalidArgument(
            f"the states that {config.model_type} holds in the client take {len(encoded)} bytes, "
            f"but a context has room for {MAX_CLIENT_STATE_BYTES}; attnd.transformers.patch() "
            "moves those of gated delta layers to the server"
        )
    return encoded


def restore(config: PreTrainedConfig, layers: Sequence[Any], name: str, encoded: bytes) -> None:
    """Fills the layers of a new cache, if the context `name` is of this model's shape."""
    try:
        tensors = safetensors.torch.load(encoded)
        header = json.loads(tensors.pop(_HEADER).numpy().tobytes())
        if header["version"] != _VERSION:
            raise FailedPrecondition(
                f"context {name!r} has format version {header['version']!r}, but this client reads "
                f"version {_VERSION}; upgrade the attnd package"
            )
        check_shape(f"context {name!r}", header["shape"], shape(config, layers))
        by_layer: dict[int, dict[str, Tensor]] = {}
        for key, tensor in tensors.items():
            number, part = key.split(".", 1)
            by_layer.setdefault(int(number), {})[part] = tensor.clone()
        for index, saved in by_layer.items():
            layers[index].restore(saved)
    except InvalidArgument:
        raise
    except (
        safetensors.SafetensorError,
        AttributeError,
        LookupError,
        TypeError,
        ValueError,
    ) as error:
        raise InvalidArgument(
            f"context {name!r} was not saved by attnd.transformers.Cache; use client.open()"
        ) from error


def shape(config: PreTrainedConfig, layers: Sequence[Any]) -> dict[str, Any]:
    text = config.get_text_config(decoder=True)
    return {
        "model_type": text.model_type,
        "layers": len(layers),
        **{key: x for key, x in text.to_dict().items() if type(x) is int and _SIZES.search(key)},
        **{f"layer {number}": _kind(layer) for number, layer in enumerate(layers)},
    }


def _kind(layer: Any) -> str:
    if isinstance(layer, ServerLayer):
        return "attention" if layer.window is None else f"a window of {layer.window}"
    return "recurrent" if isinstance(layer, StateLayer) else "none"


def check_shape(what: str, saved: dict[str, Any], own: dict[str, Any]) -> None:
    # Another release of Transformers may have more entries, or fewer.
    for key, value in own.items():
        if saved.get(key, value) != value:
            raise InvalidArgument(
                f"{what} is of another model: its {key} is {saved[key]!r}, but this "
                f"config's is {value!r}"
            )
