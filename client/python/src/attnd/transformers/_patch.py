"""patch(), for the layers that Transformers' attention interface does not reach."""

from typing import TypeVar

import torch

from attnd._errors import InvalidArgument
from attnd.transformers import _gated_delta, _latent

Model = TypeVar("Model", bound=torch.nn.Module)


def patch(model: Model) -> Model:
    """Serves this model's gated delta layers and latent attention, and returns the model.

    Its gated delta rule, or Kimi's delta attention, then runs on the server. Its latent attention,
    like any other, needs attn_implementation="attnd", and then sends each token's latent in place
    of keys and values for every head. Other models, even of its class, are left as they are.
    """
    if not isinstance(model, torch.nn.Module):
        raise InvalidArgument(f"model is a {type(model).__name__}, but must be a torch.nn.Module")
    patched = [x for x in model.modules() if _gated_delta.patch(x) or _latent.patch(x)]
    if not patched:
        raise InvalidArgument(
            f"{type(model).__name__} has no gated delta layer or latent attention to patch; other "
            'attention needs only attnd.transformers.register() and attn_implementation="attnd"'
        )
    return model
