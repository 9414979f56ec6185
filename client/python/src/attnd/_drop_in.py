"""What the PyTorch and Transformers drop-ins share: their clients, and PyTorch's modes."""

import functools
import os
from collections.abc import Sequence

import torch

from attnd._client import Client
from attnd._errors import InvalidArgument
from attnd._tensors import _values
from attnd._transport import _settings
from attnd._transport._address import DEFAULT_ADDRESS, default_address


# A client that drops out of here stays open for the calls and caches that still hold it.
@functools.lru_cache(maxsize=16)
def _client_of(address: str, _variables: tuple[str | None, ...]) -> Client:
    """The client reads the variables itself. They are passed so that a change makes a new one."""
    return Client(address)


def client(address: str | None) -> Client:
    """The shared client of `address`, or of $ATTND_ADDRESS, for the environment as it is now."""
    check_address(address)
    return _client_of(address or default_address(), tuple(map(os.environ.get, _settings.VARIABLES)))


def check_address(address: object) -> None:
    if address is not None and not (isinstance(address, str) and address):
        raise _values.refusal(
            "address", address, f'a string such as "{DEFAULT_ADDRESS}" or client.address'
        )


def refuse_dropout(name: str, probability: float) -> None:
    if probability != 0:
        raise InvalidArgument(
            f"{name} is {probability}, but attnd has no dropout; call model.eval(), or pass 0"
        )


def refuse_gradients(**tensors: torch.Tensor | None) -> None:
    """A result without a graph would train the rest of a model wrongly, and say nothing."""
    for name, tensor in tensors.items() if torch.is_grad_enabled() else ():
        if tensor is not None and tensor.requires_grad:
            raise InvalidArgument(
                f"{name} requires a gradient, but attnd computes none; call it under "
                "torch.no_grad() or torch.inference_mode()"
            )


def autocast(*tensors: torch.Tensor) -> Sequence[torch.Tensor]:
    """Tensors of one device, as PyTorch's own attention would take them under torch.autocast."""
    device = tensors[0].device.type
    if not (torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)):
        return tensors
    dtype = torch.get_autocast_dtype(device)
    return [
        x.to(dtype) if x.is_floating_point() and x.dtype != torch.float64 else x for x in tensors
    ]


def stored(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor` with each expanded axis cut back to 1, so that work on it does not fill them in."""
    return tensor[tuple(slice(None if step else 1) for step in tensor.stride())]
