"""What a model supports. Transformers has no flags for this, so its code is inspected."""

import functools
import inspect
import sys
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from transformers import GenerationMixin, PreTrainedModel

from attnd._errors import InvalidArgument

_INTERFACE = "ALL_ATTENTION_FUNCTIONS"

_servable: weakref.WeakSet[PreTrainedModel] = weakref.WeakSet()


def check_can_be_served(model: PreTrainedModel) -> None:
    """Some models accept any attn_implementation, and then ignore it."""
    if model in _servable:
        return
    kinds = dict.fromkeys(type(module) for module in model.modules())
    layers = [kind for kind in kinds if kind.__name__.endswith("Attention")]
    if layers and not any(map(_calls_the_interface, kinds)):
        _refuse(layers[-1].__name__, type(model).__name__)
    _servable.add(model)


def check_can_switch(model: PreTrainedModel) -> None:
    check_can_be_served(model)
    if not model._can_set_attn_implementation() and model.config._attn_implementation != "attnd":
        raise InvalidArgument(
            f"Transformers cannot switch the attention of a {type(model).__name__} that is loaded; "
            'load it with attn_implementation="attnd"'
        )


def refuse_in_class_tables(model: type) -> None:
    """Some files look up a class for each implementation, and would fail with a bare KeyError."""
    for base in model.__mro__:
        for name, table in _members(base.__module__).items():
            if name.endswith("ATTENTION_CLASSES") and "eager" in table:
                refusal = functools.partial(_refuse, table["eager"].__name__, "its model")
                table.setdefault("attnd", refusal)


def check_takes_a_cache(model: Any) -> None:
    if issubclass(type(model), GenerationMixin) and not model._supports_default_dynamic_cache():
        raise InvalidArgument(
            f"{type(model).__name__} has a kind of cache of its own, so it cannot use "
            "attnd.transformers.Cache; use the model's own cache"
        )


def check_pass(config: object, held: int, new: int, padding: torch.Tensor | None) -> None:
    """Refuses what a model gets wrong with any attention, so that there is no result to match."""
    kind = getattr(config, "model_type", None)
    # A second generate() is such a pass too: it repeats the prompt, as layer 0 counts no tokens.
    if kind == "recurrent_gemma" and held and new > 1:
        raise InvalidArgument(
            f"{kind} restarts its convolution in a pass of several tokens, so it cannot add {new} "
            f"to the {held} in its cache; use a new cache, and pass the whole prompt at once"
        )
    if kind == "kolibri1_1" and padding is not None and (padding[:, 1:] < padding[:, :-1]).any():
        raise InvalidArgument(
            f"{kind} chooses the wrong keys where padding follows a real token; use padding on the "
            "left alone"
        )


@functools.cache
def takes_positions(forward: Callable[..., Any]) -> bool:
    return "position_ids" in inspect.signature(forward).parameters


def refuse_stack(model: str, reason: str) -> NoReturn:
    raise InvalidArgument(
        f"{model} {reason}, so its caches cannot step in a stack; step each cache alone"
    )


def reads_its_padding(config: object) -> bool:
    """A convolution or a pooling carries its results at padding tokens into real ones."""
    return getattr(config, "model_type", None) in ("recurrent_gemma", "blt_local_encoder")


def modules_with_states(model: PreTrainedModel) -> list[torch.nn.Module]:
    """Those that keep a recurrent state as an attribute, and not in the cache."""
    if model.config.model_type != "recurrent_gemma":
        return []
    return [x for x in model.modules() if {"conv1d_state", "recurrent_states"} & vars(x).keys()]


def layer_devices(model: PreTrainedModel) -> dict[int, torch.device]:
    """By layer number. Weights that are offloaded tell nothing."""
    return {
        number: weight.device
        for module in model.modules()
        if isinstance(number := getattr(module, "layer_idx", None), int)
        for weight in module.parameters()
        if not weight.is_meta
    }


def _refuse(layer: str, model: str, /, *args: Any, **kwargs: Any) -> NoReturn:
    raise InvalidArgument(
        f"{layer} computes attention itself, outside Transformers' AttentionInterface, so {model} "
        'cannot use attn_implementation="attnd"; use "eager". For a model of several parts, name '
        'those to serve, as in attn_implementation={"text_config": "attnd"}'
    )


def _calls_the_interface(kind: type) -> bool:
    own = [base for base in kind.__mro__ if not base.__module__.startswith("torch.")]
    methods = [x for base in own for x in vars(base).values()]
    # The base class of models names the interface too, to list its keys.
    return not issubclass(kind, PreTrainedModel) and any(
        _INTERFACE in names_used(method) for method in methods
    )


def names_used(method: Any) -> set[str]:
    """The globals and attributes in its code, under any decorators."""
    code = inspect.isfunction(method) and getattr(inspect.unwrap(method), "__code__", None)
    return set(code.co_names) if code else set()


def is_partial_of(function: Callable[..., Any], candidate: object) -> bool:
    return isinstance(candidate, functools.partial) and candidate.func is function


@functools.cache
def takes_bool_masks(config_module: str) -> bool:
    """A model that cannot use SDPA has only met masks that are added, and may compute with them.

    The mask interface gets only a config, so this inspects the matching modeling file.
    """
    name = config_module.replace(".configuration_", ".modeling_")
    members = _members(name) if name != config_module else {}
    return all(
        getattr(kind, "_supports_sdpa", True)
        for kind in members.values()
        if isinstance(kind, type) and issubclass(kind, torch.nn.Module) and kind.__module__ == name
    )


def _members(module: str) -> dict[str, Any]:
    return vars(sys.modules[module]) if module in sys.modules else {}
