"""What a model expects of its masks. A mask is asked for with a config, so its file has to tell."""

import functools
import sys
from typing import Any

import torch

from attnd._errors import InvalidArgument


@functools.cache
def check_uses_the_interface(config_module: str) -> None:
    """Some older models accept any attn_implementation, and then ignore it."""
    if "ALL_ATTENTION_FUNCTIONS" in _members(config_module):
        return
    for kind in _classes(config_module):
        if kind.__name__.endswith("Attention"):
            raise InvalidArgument(
                f"{kind.__name__} computes attention itself, outside Transformers' "
                'AttentionInterface, so it cannot use attn_implementation="attnd"'
            )


@functools.cache
def takes_bool_masks(config_module: str) -> bool:
    """A model that cannot use SDPA has only met masks that are added, and may compute with them."""
    return all(getattr(kind, "_supports_sdpa", True) for kind in _classes(config_module))


def _members(config_module: str) -> dict[str, Any]:
    """Those of the file of models that goes with a file of configs; none if there is no such."""
    name = config_module.replace(".configuration_", ".modeling_")
    return vars(sys.modules[name]) if name != config_module and name in sys.modules else {}


def _classes(config_module: str) -> list[type]:
    members = _members(config_module)
    return [
        kind
        for kind in members.values()
        if isinstance(kind, type)
        and issubclass(kind, torch.nn.Module)
        and kind.__module__ == members["__name__"]
    ]
