"""Runs a Transformers model's attention and gated delta layers on an attnd server."""

# First, as the imports below fail obscurely beside another release.
from attnd.transformers import _version  # noqa: F401

# isort: split

from transformers import AttentionInterface, AttentionMaskInterface

from attnd.transformers import _attention, _hooks, _masks, _server
from attnd.transformers._cache import Cache
from attnd.transformers._patch import patch

__all__ = ["Cache", "patch", "register"]

_hooks.install()


def register(address: str | None = None) -> None:
    """Makes attn_implementation="attnd" send a model's attention to the server.

    Args:
        address: The server's, for patched layers and new caches too. Calling again replaces it.
            Default: $ATTND_ADDRESS as it is at each layer's call, or else 127.0.0.1:50051.
    """
    _server.choose(address)
    AttentionInterface.register("attnd", _attention.attend)
    AttentionMaskInterface.register("attnd", _masks.build)
