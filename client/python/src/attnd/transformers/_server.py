"""The server that the plug-in calls."""

from attnd import _drop_in
from attnd._client import Client

_address: str | None = None


def choose(address: str | None) -> None:
    global _address
    _drop_in.check_address(address)
    _address = address


def client() -> Client:
    return _drop_in.client(_address)
